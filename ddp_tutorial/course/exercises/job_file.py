"""The grader of lesson 08's job file. It checks the resource request, and then runs the file
against a mock Slurm to see what it would start."""

import argparse
import json
import os
import re
import shlex
import shutil
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn
from unittest.mock import patch

from ddp_tutorial.course.exercises import mock_slurm
from ddp_tutorial.course.exercises.grading import NotYet, Wrong, grader, require
from ddp_tutorial.course.exercises.mock_slurm import NODE_LIST, NODES
from ddp_tutorial.course.kernel_templates import read_template
from ddp_tutorial.launching.shell import CommandError, Job

GPUS_PER_NODE = 2
CORES_PER_NODE = 8
MINUTES = 20
EPOCHS = "3"
TIMEOUT = 20  # In seconds. A right file takes less than one.
PEER_TIMEOUT = 4  # Seconds that a mock training process waits for the other node to start.


@dataclass
class Process:
    """A torchrun or python process that the job file started, as the mock recorded it."""

    program: str
    args: list[str]
    node: str
    found_peer: bool
    cwd: str
    env: dict[str, str]

    @property
    def gpus(self) -> list[str]:
        return re.findall(r"\d+", self.env.get("CUDA_VISIBLE_DEVICES", "0,1"))


@grader
def gpu_job_file(answer: Any) -> str:
    require(isinstance(answer, str), "Give the text of the file, as one string.")
    request = read_request(answer)
    if sys.platform == "win32" or not shutil.which("bash"):
        raise NotYet("The #SBATCH lines are right. Checking the rest needs bash: try WSL.")
    with tempfile.TemporaryDirectory() as folder:
        processes, exit_code, output = run_file(answer, request, Path(folder))
        last_output = f" Its output ended with:\n{output}" if output else ""
        require(processes, f"The file ends without starting train_ddp.py.{last_output}")
        try:
            check_processes(processes, Path(folder))
        except Wrong as wrong:
            raise Wrong(f"{wrong}{last_output if exit_code else ''}") from None
    require(exit_code == 0, f"Training would succeed, but a later command fails.{last_output}")
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "training_fails").touch()
        _, exit_code, _ = run_file(answer, request, Path(folder))
    require(
        exit_code != 0,
        "If training crashed, Slurm would still report the job as COMPLETED, because a script's "
        "exit code is that of its last command. Put `set -e` near the top, and follow any "
        '`srun ... &` with `wait "$!"`.',
    )
    return (
        "The file starts four ranks on two nodes, with one GPU each and a common rendezvous "
        "endpoint. It is ready for sbatch."
    )


def read_request(text: str) -> dict[str, str]:
    """Parse the #SBATCH lines as sbatch does, and raise Wrong unless they request the right job."""
    require(
        text.startswith("#!"),
        "sbatch rejects a file that does not begin with #!/bin/bash. Leave no blank line or space "
        "before it.",
    )
    require("\r" not in text, "sbatch rejects a file with Windows line endings.")
    args = []
    ignored = []
    in_header = True
    try:
        for line in text.splitlines():
            if in_header and line.startswith("#SBATCH"):
                args += shlex.split(line.removeprefix("#SBATCH"), comments=True)
            elif re.match(r"\s*#\s*SBATCH\s+-", line, re.IGNORECASE):
                ignored.append(line)
            elif line.strip() and not line.strip().startswith("#"):
                in_header = False
        request, rest = mock_slurm.read_options(args)
        job = mock_slurm.allocate(request)
        if rest:
            raise mock_slurm.SlurmError(f"{rest[0]!r} is not an option.")
    except (mock_slurm.SlurmError, ValueError) as error:
        raise Wrong(f"sbatch would reject the #SBATCH lines: {error}") from None
    try:
        check_request(request, job)
    except Wrong as wrong:
        if not ignored:
            raise
        raise Wrong(
            f"{wrong} Slurm ignores {ignored[0]!r}: a directive must start its line with exactly "
            "#SBATCH, and come before the first command."
        ) from None
    return request


def check_request(request: dict[str, str], job: mock_slurm.Allocation) -> None:
    nodes = len(job.tasks)
    hint = " Slurm allocates no more nodes than --ntasks." if "ntasks" in request else ""
    require(nodes == len(NODES), f"The job would get {nodes} node(s), not 2.{hint}")
    require(job.gpus, "The job requests no GPU, so it would get none and train on CPUs.")
    hint = " --gpus is the total for the whole job." if "gpus" in request else ""
    require(
        job.gpus == GPUS_PER_NODE,
        f"Each node would have {job.gpus} GPU(s), not {GPUS_PER_NODE}.{hint}",
    )
    require(
        len(set(job.tasks)) == 1,
        f"Slurm may spread these tasks over the nodes as {job.tasks}. Use --ntasks-per-node.",
    )
    require(
        max(job.tasks) <= GPUS_PER_NODE,
        f"That is {job.tasks[0]} tasks on a node with {GPUS_PER_NODE} GPUs.",
    )
    require(
        job.cores >= CORES_PER_NODE,
        f"A node's {GPUS_PER_NODE} ranks would share {job.cores} core(s), but need "
        f"{CORES_PER_NODE}. --cpus-per-task covers a task and every process that it starts.",
    )
    require("time" in request, "There is no --time, so the cluster's default limit would apply.")
    minutes = minutes_in(request["time"])
    require(
        minutes == MINUTES,
        f"Slurm reads --time={request['time']} as {minutes:.4g} minutes, not {MINUTES}. Its "
        "formats are MINUTES, MINUTES:SECONDS and HOURS:MINUTES:SECONDS.",
    )
    require(
        re.fullmatch(r"\d+([KMGT]B?)?", request.get("mem", "0"), re.IGNORECASE),
        "sbatch would reject that --mem. Write a whole number and one letter, such as 16G.",
    )


def minutes_in(time: str) -> float:
    found = re.fullmatch(r"(?:(\d{1,6})-)?(\d{1,6}(?::\d{1,6}){0,2})", time)
    if not found:
        raise Wrong(f"sbatch would reject --time={time}. Give minutes, with no unit.")
    days, clock = found.groups()
    parts = [int(part) for part in clock.split(":")]
    starts_with_hours = days or len(parts) == 3
    units = (60, 1, 1 / 60) if starts_with_hours else (1, 1 / 60)
    return int(days or 0) * 24 * 60 + sum(part * unit for part, unit in zip(parts, units))


def run_file(text: str, request: dict[str, str], folder: Path) -> tuple[list[Process], int, str]:
    """Run the job file. Return the processes that it started, its exit code and its last output."""
    (folder / "job.sbatch").write_text(text, encoding="utf-8", errors="replace")
    (folder / "request.json").write_text(json.dumps(request))
    (folder / "train_ddp.py").touch()
    command = shlex.join(
        ["python", "-I", "-S", mock_slurm.__file__, "job", str(folder), str(PEER_TIMEOUT)]
    )
    # The pattern matches no line, so nothing is printed. Job kills whatever is left at the end.
    with Job(only="(?!)", echo=False) as job:
        shell = job.start(command)
        try:
            job.finish(TIMEOUT)
        except CommandError:
            require(
                shell.poll() is not None,
                f"The file was still running after {TIMEOUT} s, although the mock training takes "
                "no time. Does it sleep, or loop for ever?",
            )
    processes = [Process(**json.loads(path.read_text())) for path in folder.glob("*.process")]
    processes.sort(key=lambda process: process.node)
    return processes, shell.returncode, "\n".join(job.lines[-4:])[-600:]


def check_processes(processes: list[Process], folder: Path) -> None:
    require(
        {process.node for process in processes} == set(NODES),
        "Training starts on one node only. The job file runs once, on the first node. Use srun "
        "to start a command on all of them.",
    )
    require(
        all(process.found_peer for process in processes),
        "The nodes start one after the other, so the first would wait for the second for ever. "
        "Start both with one srun.",
    )
    programs = {process.program for process in processes}
    require(len(programs) == 1, "Training starts twice: under torchrun, and under plain python.")
    if programs == {"torchrun"}:
        check_agents(processes, folder)
    else:
        check_ranks(processes, folder)


def check_script(process: Process, script: str, arguments: list[str], folder: Path) -> None:
    require(
        Path(process.cwd, script).resolve() == (folder / "train_ddp.py").resolve(),
        f"The script would be {script!r}, which is not the train_ddp.py in the folder from which "
        "the job is submitted.",
    )
    flags = script_flags(arguments)
    require(flags.epochs == EPOCHS, f"The script does not get --epochs {EPOCHS}.")
    require(flags.device != "cpu", "With --device cpu, the job's GPUs would be idle.")


def script_flags(arguments: list[str]) -> argparse.Namespace:
    """Parse the arguments with the template's own flags."""

    def reject(message: str) -> NoReturn:
        raise Wrong(
            f"train_ddp.py would reject its flags: {message}. torchrun's own options go before "
            "the script."
        )

    parser = argparse.ArgumentParser(add_help=False)
    for flag in re.findall(r'add_argument\(\s*"(--[\w-]+)"', read_template("train_ddp.py")):
        parser.add_argument(flag)
    with patch.object(parser, "error", reject):
        return parser.parse_args(arguments)


def torchrun_options(process: Process) -> argparse.Namespace:
    from torch.distributed.run import get_args_parser  # Slow to import, and needed only here.

    def reject(message: str) -> NoReturn:
        raise Wrong(f"`torchrun {shlex.join(process.args)}` would fail: {message}")

    require(not {"-h", "--help"} & set(process.args), "torchrun would only print its help.")
    defaults = {name: text for name, text in process.env.items() if name.startswith("PET_")}
    with patch.dict(os.environ, defaults):
        parser = get_args_parser()  # It reads its defaults from the PET_ variables.
    with patch.object(parser, "error", reject):
        return parser.parse_args(process.args)


def check_agents(processes: list[Process], folder: Path) -> None:
    require(
        len(processes) == len(NODES),
        f"{len(processes)} copies of torchrun start on 2 nodes, and each starts its own ranks. "
        "Use one task per node with torchrun, or one task per rank without it.",
    )
    agents = [torchrun_options(process) for process in processes]
    for process, agent in zip(processes, agents):
        script = f"{agent.training_script}.py" if agent.module else agent.training_script
        check_script(process, script, agent.training_script_args, folder)
        require(
            not agent.standalone and agent.nnodes not in ("1", "1:1"),
            "Each node would train a model of its own. torchrun needs --nnodes=2, and no "
            "--standalone.",
        )
        require(
            re.fullmatch(r"2|[12]:[2-9]", agent.nnodes),
            f"torchrun gets --nnodes={agent.nnodes}, but the job has 2 nodes.",
        )
        ranks = agent.nproc_per_node
        require(
            ranks in (str(GPUS_PER_NODE), "gpu", "auto"),
            f"torchrun gets --nproc-per-node={ranks}, on a node with {GPUS_PER_NODE} GPUs. "
            "Start one rank per GPU.",
        )
        require(
            len(process.gpus) == GPUS_PER_NODE,
            f"torchrun's task sees {len(process.gpus)} GPU(s), and its ranks need {GPUS_PER_NODE}.",
        )
        require(agent.rdzv_backend in ("c10d", "static"), "Use --rdzv-backend=c10d or static.")
    host = rendezvous_host([endpoint_of(agent) for agent in agents])
    backends = {agent.rdzv_backend for agent in agents}
    require(len(backends) == 1, "The nodes have different values of --rdzv-backend.")
    if agents[0].rdzv_backend == "c10d":
        require(
            agents[0].rdzv_id == agents[1].rdzv_id, "The nodes have different values of --rdzv-id."
        )
        return
    node_ranks = {process.node: agent.node_rank for process, agent in zip(processes, agents)}
    require(
        sorted(node_ranks.values()) == [0, 1],
        f"A static rendezvous needs the node ranks 0 and 1, but gets {list(node_ranks.values())}. "
        "The shell expands $SLURM_NODEID once, before srun runs, unless it is inside "
        "bash -c '...'. Or use --rdzv-backend=c10d, which needs no node rank.",
    )
    require(
        node_ranks[host] == 0, "Node rank 0 hosts the store, but the endpoint is on the other node."
    )


def endpoint_of(agent: argparse.Namespace) -> tuple[str, str]:
    if agent.rdzv_endpoint:
        host, colon, port = agent.rdzv_endpoint.partition(":")
        require(colon or agent.rdzv_backend == "c10d", "A static endpoint needs a port.")
        return host, port if colon else "29400"
    require(agent.rdzv_backend == "static", "c10d needs --rdzv-endpoint. It ignores --master-addr.")
    return agent.master_addr, str(agent.master_port or 29500)


def rendezvous_host(endpoints: list[tuple[str, str]]) -> str:
    """Check that all the (host, port) pairs are the same valid endpoint, and return its node."""
    names = {name: name for name in NODES} | {address: name for name, address in NODES.items()}
    for host, port in endpoints:
        require(
            host and port and "$" not in host + port,
            f"The rendezvous endpoint would be '{host}:{port}'. Check the names of your variables. "
            "Inside single quotes they are expanded only by bash -c, and only if you export them.",
        )
        require(
            host not in ("localhost", "127.0.0.1", "0.0.0.0"),
            f"Each node would look for the store at {host}, which is itself. Name the first node.",
        )
        require(
            host != NODE_LIST and not set(NODES) <= set(host.split()),
            "The address is the list of all the job's nodes. Expand it with "
            "`scontrol show hostnames`, and take the first line.",
        )
        require(
            host in names,
            f"{host!r} is not one of this job's nodes. Their names are known only once the job "
            "starts, so read them from $SLURM_JOB_NODELIST.",
        )
        require(
            port.isdecimal() and 1024 <= int(port) <= 65535,
            f"The port would be {port}. An ordinary user can only use ports 1024 to 65535, "
            "and job IDs can be much larger.",
        )
    distinct = {(names[host], port) for host, port in endpoints}
    require(
        len(distinct) == 1,
        "The nodes use different rendezvous endpoints. Choose the endpoint once, before srun.",
    )
    return distinct.pop()[0]


def check_ranks(processes: list[Process], folder: Path) -> None:
    world_size = len(NODES) * GPUS_PER_NODE
    for process in processes:
        script, *arguments = process.args
        if script == "-m":
            script = arguments.pop(0) + ".py"
        check_script(process, script, arguments, folder)
        require(
            "WORLD_SIZE" in process.env,
            "Each task would train a model of its own, as rank 0 of 1. Start torchrun, or give "
            "each task RANK, WORLD_SIZE, LOCAL_RANK, MASTER_ADDR and MASTER_PORT.",
        )
        for name in ("RANK", "MASTER_ADDR", "MASTER_PORT"):
            require(name in process.env, f"The tasks have no {name}. Did you export it?")
    require(
        len(processes) == world_size,
        f"{len(processes)} processes start, for {world_size} GPUs. "
        "Without torchrun, each rank must be a task of its own.",
    )
    ranks = sorted(process.env["RANK"] for process in processes)
    require(
        ranks == [str(rank) for rank in range(world_size)],
        f"The tasks' ranks are {ranks}. Each must read its own SLURM_PROCID, in bash -c '...'.",
    )
    sizes = {process.env["WORLD_SIZE"] for process in processes}
    require(
        sizes == {str(world_size)},
        f"WORLD_SIZE is {min(sizes)!r}, but there are {world_size} ranks.",
    )
    endpoints = [(process.env["MASTER_ADDR"], process.env["MASTER_PORT"]) for process in processes]
    host = rendezvous_host(endpoints)
    first = next(process for process in processes if process.env["RANK"] == "0")
    require(first.node == host, "Rank 0 hosts the store, but MASTER_ADDR is the other node.")
    used_gpus = set()
    for process in processes:  # Choose each rank's GPU in the way that train_ddp.py does.
        local_rank = process.env.get("LOCAL_RANK", "0")
        require(local_rank.isdecimal(), f"LOCAL_RANK is {local_rank!r}, which is not a number.")
        require(process.gpus, "CUDA_VISIBLE_DEVICES hides every GPU. Leave it to Slurm.")
        used_gpus.add((process.node, process.gpus[int(local_rank) % len(process.gpus)]))
    require(
        len(used_gpus) == world_size,
        "Two ranks would use the same GPU. Set LOCAL_RANK, which selects the GPU.",
    )
