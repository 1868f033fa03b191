"""How long it takes to start two ranks, take one real DDP step, and return.

python benchmarks/launch_speed.py [ROUNDS]
"""

import inspect
import json
import os
import socket
import statistics
import subprocess
import sys
import time
import timeit
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.nn  # Imported after a group exists, it can abort a process at exit.
from torch.nn.parallel import DistributedDataParallel

SPAWN = "torch.multiprocessing.spawn"
ACCELERATE = {
    "notebook_launcher": {},
    "notebook_launcher(monitor_interval=0.01)": {"monitor_interval": 0.01},
}
CALLS_PER_ROUND = {"launch": 5, **dict.fromkeys(ACCELERATE, 5), SPAWN: 1}
READING_SECONDS = 20


def ddp_step() -> None:
    dist.init_process_group("gloo")
    model = DistributedDataParallel(torch.nn.Linear(784, 10))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    model(torch.randn(32, 784)).square().mean().backward()
    optimizer.step()
    bias = model.module.bias.detach()
    total = bias.clone()
    dist.all_reduce(total)
    assert dist.get_world_size() == 2 and torch.equal(total, 2 * bias)
    dist.destroy_process_group()


def spawned_step(rank: int, port: int) -> None:
    os.environ.update(
        RANK=str(rank), WORLD_SIZE="2", MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port)
    )
    ddp_step()


def time_one_call(contender: str) -> float:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    if contender == "launch":
        from ddp_tutorial import launch

        start = time.perf_counter()
        launch(ddp_step)
    elif contender in ACCELERATE:
        # Its warmest: it forks this process, so do every import here first.
        import torch._dynamo as _  # noqa: F401
        from accelerate import notebook_launcher

        start = time.perf_counter()
        notebook_launcher(ddp_step, num_processes=2, use_port=str(port), **ACCELERATE[contender])
    else:
        start = time.perf_counter()
        torch.multiprocessing.spawn(spawned_step, args=(port,), nprocs=2)
    return time.perf_counter() - start


def main(rounds: int) -> None:
    """Each contender lives in a process of its own, as in a kernel, and they take turns."""
    kernels = {
        name: subprocess.Popen(
            [sys.executable, __file__, "--serve", name],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"},
        )
        for name in CALLS_PER_ROUND
    }

    def call(name: str) -> float:
        time.sleep(0.2)  # No contender pays for what the call before it left to tidy up.
        print(file=kernels[name].stdin, flush=True)
        return json.loads(next(line for line in kernels[name].stdout if line.startswith("[")))[0]

    seconds = {name: [] for name in kernels}
    first = {name: call(name) for name in kernels}
    for _ in range(rounds):
        for name, calls in CALLS_PER_ROUND.items():
            seconds[name] += [call(name) for _ in range(calls)]
    for kernel in kernels.values():
        kernel.communicate()
    ours = statistics.median(seconds["launch"])
    print("| Launcher | First call | Warm median | Range | `launch` is faster by |")
    print("|---|---|---|---|---|")
    for name, times in seconds.items():
        median = statistics.median(times)
        versus = f"{median / ours:.1f} times"
        spread = f"{min(times):.3f} to {max(times):.3f} s"
        print(f"| `{name}` | {first[name]:.2f} s | {median:.3f} s | {spread} | {versus} |")
    print(f"\nOf each call, {time_inside_function():.3f} s pass inside the function itself.")
    first, later = time_in_notebook()
    print(f"In a notebook, {READING_SECONDS} s after its imports, the first launch takes", end=" ")
    print(f"{first:.3f} s and the next {later:.3f} s.")


def time_in_notebook() -> list[float]:
    from nbformat.v4 import new_code_cell, new_notebook

    from ddp_tutorial.course.run import execute

    imports = """
import time, timeit, torch, torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from ddp_tutorial import launch"""
    timed = "print(timeit.timeit(lambda: launch(ddp_step), number=1)); time.sleep(0.2)"
    cells = [imports, inspect.getsource(ddp_step), f"time.sleep({READING_SECONDS})", timed, timed]
    notebook = new_notebook(cells=[new_code_cell(cell) for cell in cells])
    if problem := execute(notebook, Path.cwd()):
        sys.exit(problem)
    return [float(cell.outputs[-1].text) for cell in notebook.cells[-2:]]


def time_inside_function() -> float:
    from ddp_tutorial import launch

    return statistics.median(
        max(launch(timeit.timeit, ddp_step, "", time.time, 1)) for _ in range(9)
    )


if __name__ == "__main__":
    if sys.argv[1:2] == ["--serve"]:
        for _ in sys.stdin:
            print(json.dumps([time_one_call(sys.argv[2])]), flush=True)
    else:
        main(int(sys.argv[1]) if sys.argv[1:] else 7)
