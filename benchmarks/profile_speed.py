"""How much profiling slows a step, and how close its predicted gains are to the real ones.

python benchmarks/profile_speed.py [ROUNDS]

Every figure for a step comes from the script's own clock. The file runs itself as that script.
"""

import os
import socket
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, nullcontext
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, TensorDataset

WARM_UP = 10
STEPS_PER_TURN = {"cnn": 3, "images": 3, "tiny": 60}
LABELS = {"cnn": "CNN, batch 32", "images": "The same, from JPEG files", "tiny": "MLP, batch 32"}
GAIN_STEPS = 20
RULES = ("input-bound", "straggler", "communication-bound", "between-steps")


# ----- The scripts that are profiled


def make_cnn():
    return nn.Sequential(
        *(nn.Conv2d(3, 32, 3), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(32, 64, 3), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(64 * 6 * 6, 10)),
    )


def random_data(*shape, count=2048):
    return TensorDataset(torch.randn(count, *shape), torch.randint(10, (count,)))


def batches_of(loader):
    while True:
        yield from loader


def steps_of_workload(name, folder):
    """Take an optimizer step each time that this generator is advanced."""
    model, dataset = make_cnn(), random_data(3, 32, 32)
    if name == "tiny":
        model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
        dataset = random_data(64)
    if name == "images":
        from torchvision import datasets, transforms

        resize = transforms.Compose([transforms.Resize(32), transforms.ToTensor()])
        dataset = datasets.ImageFolder(folder, resize)
    model = DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    for inputs, labels in batches_of(DataLoader(dataset, batch_size=32)):
        loss = nn.functional.cross_entropy(model(inputs), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        yield


class SlowStorage(TensorDataset):
    def __getitem__(self, index):
        time.sleep(0.001)
        return super().__getitem__(index)


def steps_with_bottleneck(rule, is_fixed):
    model, dataset = make_cnn(), random_data(3, 32, 32)
    batch_size, micro_steps, workers = 32, 1, 0
    if rule == "input-bound":
        dataset, workers = SlowStorage(*dataset.tensors), 4 if is_fixed else 0
    if rule == "straggler" and dist.get_rank() == 1 and not is_fixed:
        batch_size *= 3
    if rule == "communication-bound":
        model = nn.Sequential(nn.Linear(1024, 2048), nn.ReLU(), nn.Linear(2048, 10))
        dataset, batch_size, micro_steps = random_data(1024), 8, 4
    model = DistributedDataParallel(model, gradient_as_bucket_view=True)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    batches = batches_of(DataLoader(dataset, batch_size, num_workers=workers))
    history = torch.randn(1_000_000)
    while True:
        for micro_step in range(micro_steps):
            inputs, labels = next(batches)
            with model.no_sync() if is_fixed and micro_step < micro_steps - 1 else nullcontext():
                loss = nn.functional.cross_entropy(model(inputs), labels)
                loss.backward()
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)
        if rule == "between-steps" and not is_fixed:
            history.quantile(0.9)
        yield


def seconds_per_step(steps, count):
    start = time.perf_counter()
    for _ in range(count):
        next(steps)
    return (time.perf_counter() - start) / count


def script(mode, name, *args):
    dist.init_process_group("gloo")
    if mode == "bottleneck":
        for _ in steps_with_bottleneck(name, is_fixed=False):
            pass
    # The profiler keeps a script from writing files, so its turns are arranged over a socket.
    folder, port = args
    steps = steps_of_workload(name, folder)
    seconds_per_step(steps, WARM_UP)
    with socket.create_connection(("127.0.0.1", int(port))) as link:
        link.sendall(mode.encode())
        while count := link.recv(16):
            link.sendall(f"{seconds_per_step(steps, int(count))}".encode())
    dist.destroy_process_group()


# ----- The measurements


def write_images(folder):
    from PIL import Image

    (folder / "class").mkdir()
    for number in range(256):
        pixels = torch.randint(256, (64, 64, 3), dtype=torch.uint8).numpy()
        Image.fromarray(pixels).save(folder / f"class/{number}.jpg")


def take_turns(server, steps_per_turn, turns):
    """Return the seconds for a step in each turn, by contender. Closing a link ends its script."""
    with ExitStack() as stack:
        links = [stack.enter_context(server.accept()[0]) for _ in range(2)]
        links = {link.recv(16).decode(): link for link in links}
        times = {name: [] for name in links}
        for turn in range(turns):
            for name in sorted(links, reverse=turn % 2 == 1):
                links[name].sendall(str(steps_per_turn).encode())
                times[name].append(float(links[name].recv(64)))
    return times


def measure_overhead(name, folder, turns):
    from ddp_tutorial import launch, profile_script

    with socket.create_server(("127.0.0.1", 0)) as server, ThreadPoolExecutor() as pool:
        server.settimeout(30)
        args = [name, str(folder), str(server.getsockname()[1])]
        times = pool.submit(take_turns, server, STEPS_PER_TURN[name], turns)
        plain = pool.submit(launch, script, "plain", *args, nprocs=1, timeout=120)
        # It asks for more steps than the script takes, so all of them are recorded.
        profile_script(__file__, ["--script", "profiled", *args], nproc_per_node=1, steps=10_000)
        plain.result()
        return times.result()


def measure_gain(rule, turns):
    """Alternate between the slow and the fixed loop in the same ranks, without the profiler."""
    if sys.platform == "linux":  # Undo launch's SCHED_BATCH, which profiled ranks do not have.
        os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))
    dist.init_process_group("gloo")
    loops = [steps_with_bottleneck(rule, is_fixed) for is_fixed in (False, True)]
    gains = []
    for _ in range(turns):
        times = []
        for loop in loops:
            # The workers load ahead while the other loop runs. Use those batches up first.
            seconds_per_step(loop, WARM_UP if rule == "input-bound" else 2)
            times.append(seconds_per_step(loop, GAIN_STEPS // 2))
        gains.append(1 - times[1] / times[0])
    dist.destroy_process_group()
    return statistics.median(gains)


def main(rounds=3):
    from ddp_tutorial import launch, profile_script

    os.environ.update(OMP_NUM_THREADS="1", CUDA_VISIBLE_DEVICES="")
    # Keep freed memory, so that page faults do not favour one process over the other.
    os.environ.update(MALLOC_TRIM_THRESHOLD_=str(2**30), MALLOC_MMAP_THRESHOLD_=str(2**25))
    print("| Step | Without the profiler | Slower by | Quartiles |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        write_images(Path(folder))
        for name, label in LABELS.items():
            times = measure_overhead(name, folder, 16 * rounds)
            ratios = [ours / plain for ours, plain in zip(times["profiled"], times["plain"])]
            low, median, high = (ratio - 1 for ratio in statistics.quantiles(ratios))
            step = f"{statistics.median(times['plain']) * 1000:.1f} ms"
            print(f"| {label} | {step} | {median:.1%} | {low:.1%} to {high:.1%} |", flush=True)

    print("\n| Finding | Predicted gain | Measured gain | Ratio |\n|---|---|---|---|")
    for rule in RULES:
        args = ["--script", "bottleneck", rule]
        report = profile_script(__file__, args, nproc_per_node=2, steps=GAIN_STEPS)
        first = report["findings"][0]
        assert first["rule"] == rule, report
        measured = launch(measure_gain, rule, rounds, nprocs=2, quiet=True)[0]
        ratio = first["gain"] / measured
        print(f"| `{rule}` | {first['gain']:.0%} | {measured:.0%} | {ratio:.2f} |", flush=True)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--script"]:
        script(*sys.argv[2:])
    else:
        main(*map(int, sys.argv[1:]))
