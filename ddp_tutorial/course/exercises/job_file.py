"""The judge of lesson 08's hand-written job file: what it asks for, and what it would start."""

import argparse
import json
import os
import re
import shlex
import shutil
import sys
import tempfile
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path
from typing import Any, NoReturn
from unittest.mock import patch

from ddp_tutorial.course.exercises import mock_slurm
from ddp_tutorial.course.exercises.grading import NotYet, Wrong, grader, require
from ddp_tutorial.course.exercises.mock_slurm import NODE_LIST, NODES
from ddp_tutorial.launching.shell import CommandError, Job

GPUS, CORES = 2, 8  # On each node.
MINUTES = 20
EPOCHS = "3"
PATIENCE = 20  # Seconds. A right file needs less than one.


@dataclass
class Start:
    """One torchrun or python that the file started."""

    program: str
    words: list[str]
    node: str
    met: bool
    folder: str
    variables: dict[str, str]

    @property
    def gpus(self) -> list[str]:
        return re.findall(r"\d+", self.variables.get("CUDA_VISIBLE_DEVICES", "0,1"))


@grader
def gpu_job_file(answer: Any) -> str:
    require(isinstance(answer, str), "Give the text of the file, as one string.")
    request = read_request(answer)
    if sys.platform == "win32" or not shutil.which("bash"):
        raise NotYet("The #SBATCH lines are right. Checking the rest needs bash: try WSL.")
    with tempfile.TemporaryDirectory() as folder:
        starts, exit_code, output = run_file(answer, request, Path(folder))
        last_words = f" Its last output:\n{output}" if output else ""
        require(starts, f"The file ends without starting train_ddp.py.{last_words}")
        try:
            check_starts(starts, Path(folder))
        except Wrong as wrong:
            raise Wrong(f"{wrong}{last_words if exit_code else ''}") from None
    require(exit_code == 0, f"Training would succeed, but then the file fails.{last_words}")
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "training fails").touch()
        _, exit_code, _ = run_file(answer, request, Path(folder))
    require(
        exit_code != 0,
        "If training crashed, the job would still be COMPLETED: a file's exit code is that of its "
        'last command. Put `set -e` before it, and follow an `srun ... &` with `wait "$!"`.',
    )
    return "Two nodes, four ranks with a GPU each, and one place to meet. It is ready for sbatch."


def read_request(text: str) -> dict[str, str]:
    """The #SBATCH options, read as sbatch reads them, if they ask for the right job."""
    require(
        text.startswith("#!"),
        "sbatch refuses a file that does not begin with #!/bin/bash. Leave no blank line or space "
        "before it.",
    )
    require("\r" not in text, "sbatch refuses a file with Windows line endings.")
    words, ignored = [], []
    in_header = True
    try:
        for line in text.splitlines():
            if in_header and line.startswith("#SBATCH"):
                words += shlex.split(line.removeprefix("#SBATCH"), comments=True)
            elif re.match(r"\s*#\s*SBATCH\s+-", line, re.IGNORECASE):
                ignored.append(line)
            elif line.strip() and not line.strip().startswith("#"):
                in_header = False
        request, rest = mock_slurm.read_options(words)
        job = mock_slurm.allocate(request)
        if rest:
            raise mock_slurm.Refused(f"{rest[0]!r} is not an option.")
    except (mock_slurm.Refused, ValueError) as refusal:
        raise Wrong(f"sbatch would refuse the #SBATCH lines: {refusal}") from None
    try:
        check_request(request, job)
    except Wrong as wrong:
        if not ignored:
            raise
        raise Wrong(
            f"{wrong} Slurm does not read {ignored[0]!r}: a request starts its line with exactly "
            "#SBATCH, and comes before the first command."
        ) from None
    return request


def check_request(request: dict[str, str], job: mock_slurm.Allocation) -> None:
    nodes = len(job.tasks)
    hint = " Slurm gives no more nodes than --ntasks." if "ntasks" in request else ""
    require(nodes == len(NODES), f"The job would get {nodes} node(s), not 2.{hint}")
    require(job.gpus, "The job asks for no GPU, so it would get none, and train on CPUs.")
    hint = " --gpus counts for the whole job." if "gpus" in request else ""
    require(job.gpus == GPUS, f"Each node would have {job.gpus} GPU(s), not {GPUS}.{hint}")
    require(
        len(set(job.tasks)) == 1,
        f"Slurm may spread these tasks over the nodes as {job.tasks}. Use --ntasks-per-node.",
    )
    require(max(job.tasks) <= GPUS, f"That is {job.tasks[0]} tasks on a node with {GPUS} GPUs.")
    require(
        job.cores >= CORES,
        f"A node's {GPUS} ranks would share {job.cores} core(s), and need {CORES}. "
        "--cpus-per-task counts for a task, with all that the task starts.",
    )
    require("time" in request, "There is no --time, so the cluster's default limit would apply.")
    minutes = minutes_in(request["time"])
    require(
        minutes == MINUTES,
        f"Slurm reads --time={request['time']} as {minutes:.4g} minutes, not {MINUTES}. Its forms "
        "are MINUTES, MINUTES:SECONDS and HOURS:MINUTES:SECONDS.",
    )
    require(
        re.fullmatch(r"\d+([KMGT]B?)?", request.get("mem", "0"), re.IGNORECASE),
        "sbatch would refuse that --mem. Write a whole number and one letter, such as 16G.",
    )


def minutes_in(time: str) -> float:
    found = re.fullmatch(r"(?:(\d{1,6})-)?(\d{1,6}(?::\d{1,6}){0,2})", time)
    if not found:
        raise Wrong(f"sbatch would refuse --time={time}. Give minutes, with no unit.")
    days, clock = found.groups()
    parts = [int(part) for part in clock.split(":")]
    starts_with_hours = days or len(parts) == 3
    units = (60, 1, 1 / 60) if starts_with_hours else (1, 1 / 60)
    return int(days or 0) * 24 * 60 + sum(part * unit for part, unit in zip(parts, units))


def run_file(text: str, request: dict[str, str], folder: Path) -> tuple[list[Start], int, str]:
    """Returns what the file started, its exit code, and the end of its output."""
    (folder / "job.sbatch").write_text(text, encoding="utf-8", errors="replace")
    (folder / "request.json").write_text(json.dumps(request))
    (folder / "train_ddp.py").touch()
    command = shlex.join(["python", "-I", "-S", mock_slurm.__file__, "job", str(folder)])
    with Job(only="(?!)", echo=False) as job:  # Shows no line, and leaves no process.
        shell = job.start(command)
        try:
            job.finish(PATIENCE)
        except CommandError:
            require(
                shell.poll() is not None,
                f"The file was still running after {PATIENCE} s, though training takes no time "
                "here. Does it sleep, or loop?",
            )
    starts = [Start(**json.loads(path.read_text())) for path in folder.glob("*.start")]
    starts.sort(key=lambda start: start.node)
    return starts, shell.returncode, "\n".join(job.lines[-4:])[-600:]


def check_starts(starts: list[Start], folder: Path) -> None:
    require(
        {start.node for start in starts} == set(NODES),
        "Training starts on one node only. The file runs once, on the first node: it is srun that "
        "starts a command on all of them.",
    )
    require(
        all(start.met for start in starts),
        "The nodes start one after the other, so the first waits for ever. One srun starts both.",
    )
    programs = {start.program for start in starts}
    require(len(programs) == 1, "Training starts twice: under torchrun, and under plain python.")
    if programs == {"torchrun"}:
        check_agents(starts, folder)
    else:
        check_ranks(starts, folder)


def check_script(start: Start, script: str, arguments: list[str], folder: Path) -> None:
    require(
        Path(start.folder, script).resolve() == (folder / "train_ddp.py").resolve(),
        f"The script would be {script!r}, which is not the train_ddp.py in the folder from which "
        "the job is submitted.",
    )
    words = [part for word in arguments for part in word.split("=", 1)]
    flags = dict(zip_longest(words[::2], words[1::2], fillvalue=""))
    for flag in flags:
        require(
            flag in ("--epochs", "--batch-size", "--lr", "--seed", "--out"),
            f"train_ddp.py would refuse {flag!r}. torchrun's own options go before the script.",
        )
    require(flags.get("--epochs") == EPOCHS, f"The script does not get --epochs {EPOCHS}.")


def torchrun_options(start: Start) -> argparse.Namespace:
    from torch.distributed.run import get_args_parser  # Slow, and only this judge needs it.

    def refuse(message: str) -> NoReturn:
        raise Wrong(f"`torchrun {shlex.join(start.words)}` would fail: {message}")

    require(not {"-h", "--help"} & set(start.words), "torchrun would only print its help.")
    defaults = {name: text for name, text in start.variables.items() if name.startswith("PET_")}
    with patch.dict(os.environ, defaults):
        parser = get_args_parser()  # It takes its defaults from those variables.
    with patch.object(parser, "error", refuse):
        return parser.parse_args(start.words)


def check_agents(starts: list[Start], folder: Path) -> None:
    require(
        len(starts) == len(NODES),
        f"{len(starts)} torchruns start on 2 nodes, and each starts ranks of its own. Use one "
        "task a node with torchrun, or one task a rank without it.",
    )
    agents = [torchrun_options(start) for start in starts]
    for start, agent in zip(starts, agents):
        script = f"{agent.training_script}.py" if agent.module else agent.training_script
        check_script(start, script, agent.training_script_args, folder)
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
            ranks in (str(GPUS), "gpu", "auto"),
            f"torchrun gets --nproc-per-node={ranks}, on a node with {GPUS} GPUs. Start one rank "
            "for each.",
        )
        require(
            len(start.gpus) == GPUS,
            f"torchrun's task sees {len(start.gpus)} GPU(s), and its ranks need {GPUS}.",
        )
        require(agent.rdzv_backend in ("c10d", "static"), "Use the rendezvous c10d, or static.")
    host = meeting_node([endpoint_of(agent) for agent in agents])
    backends = {agent.rdzv_backend for agent in agents}
    require(len(backends) == 1, "The nodes' --rdzv-backend differs.")
    if agents[0].rdzv_backend == "c10d":
        require(agents[0].rdzv_id == agents[1].rdzv_id, "The nodes' --rdzv-id differs.")
        return
    numbers = {start.node: agent.node_rank for start, agent in zip(starts, agents)}
    require(
        sorted(numbers.values()) == [0, 1],
        f"A static rendezvous needs the node ranks 0 and 1, and gets {list(numbers.values())}. "
        "The shell fills in $SLURM_NODEID once, before srun runs, unless it is inside "
        "bash -c '...'. Or use --rdzv-backend=c10d, which needs no node rank.",
    )
    require(numbers[host] == 0, "Node rank 0 hosts the store, but the address is the other node's.")


def endpoint_of(agent: argparse.Namespace) -> tuple[str, str]:
    if agent.rdzv_endpoint:
        host, colon, port = agent.rdzv_endpoint.partition(":")
        require(colon or agent.rdzv_backend == "c10d", "A static endpoint needs a port.")
        return host, port if colon else "29400"
    require(agent.rdzv_backend == "static", "c10d needs --rdzv-endpoint. It ignores --master-addr.")
    return agent.master_addr, str(agent.master_port or 29500)


def meeting_node(endpoints: list[tuple[str, str]]) -> str:
    """The node that these hosts and ports all name."""
    names = {name: name for name in NODES} | {address: name for name, address in NODES.items()}
    for host, port in endpoints:
        require(
            host and port and "$" not in host + port,
            f"The meeting place would be '{host}:{port}'. Check your variables' names. Inside "
            "single quotes, only bash -c fills them in, and only those that you export.",
        )
        require(
            host not in ("localhost", "127.0.0.1", "0.0.0.0"),
            f"Each node would look for the store at {host}, which is itself. Name the first node.",
        )
        require(
            host != NODE_LIST and not set(NODES) <= set(host.split()),
            "The address is the list of all the job's nodes. Take the first line that "
            "`scontrol show hostnames` makes of it.",
        )
        require(
            host in names,
            f"{host!r} is not one of this job's nodes. You learn their names only when it starts.",
        )
        require(
            port.isdecimal() and 1024 <= int(port) <= 65535,
            f"The port would be {port}. Users' ports are 1024 to 65535, and job numbers are large.",
        )
    places = {(names[host], port) for host, port in endpoints}
    require(
        len(places) == 1, "The nodes choose different places to meet. Choose once, before srun."
    )
    return places.pop()[0]


def check_ranks(starts: list[Start], folder: Path) -> None:
    size = len(NODES) * GPUS
    for start in starts:
        script, *arguments = start.words
        if script == "-m":
            script = arguments.pop(0) + ".py"
        check_script(start, script, arguments, folder)
        require(
            "WORLD_SIZE" in start.variables,
            "Each task would train a model of its own, as rank 0 of 1. Start torchrun, or give "
            "each task RANK, WORLD_SIZE, LOCAL_RANK, MASTER_ADDR and MASTER_PORT.",
        )
        for name in ("RANK", "MASTER_ADDR", "MASTER_PORT"):
            require(name in start.variables, f"The tasks have no {name}. Did you export it?")
    require(
        len(starts) == size,
        f"{len(starts)} processes start, for {size} GPUs. Without torchrun, each rank is a task.",
    )
    ranks = sorted(start.variables["RANK"] for start in starts)
    require(
        ranks == [str(rank) for rank in range(size)],
        f"The tasks' ranks are {ranks}. Each must read its own SLURM_PROCID, in bash -c '...'.",
    )
    sizes = {start.variables["WORLD_SIZE"] for start in starts}
    require(sizes == {str(size)}, f"WORLD_SIZE is {min(sizes)!r}, but there are {size} ranks.")
    endpoints = [
        (start.variables["MASTER_ADDR"], start.variables["MASTER_PORT"]) for start in starts
    ]
    host = meeting_node(endpoints)
    first = next(start for start in starts if start.variables["RANK"] == "0")
    require(first.node == host, "Rank 0 hosts the store, but MASTER_ADDR is the other node.")
    taken = set()
    for start in starts:  # As train_ddp.py chooses.
        local_rank = start.variables.get("LOCAL_RANK", "0")
        require(local_rank.isdecimal(), f"LOCAL_RANK is {local_rank!r}, which is not a number.")
        require(start.gpus, "CUDA_VISIBLE_DEVICES hides every GPU. Leave it to Slurm.")
        taken.add((start.node, start.gpus[int(local_rank) % len(start.gpus)]))
    require(len(taken) == size, "Two ranks would take the same GPU. LOCAL_RANK chooses it.")
