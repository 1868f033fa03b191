"""Mocks of Slurm's commands, python and torchrun, which record what a job file would start.

Every mock is this file, run as `mock_slurm.py PROGRAM ARGUMENTS`. It imports only the standard
library, so that it starts quickly. Where Slurm's behaviour depends on its version or configuration,
the mocks follow Slurm 22.05 with `select/cons_tres`.
"""

import difflib
import json
import math
import os
import re
import shlex
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

NODES = {"practice07": "192.0.2.7", "practice08": "192.0.2.8"}  # Reserved for documentation.
NODE_LIST = "practice[07-08]"
JOB_ID = 4821507
# These mocks do nothing. On a login node, the real commands would act on the learner's real jobs.
NO_OPS = "module ml conda mamba micromamba pip nvidia-smi sacct salloc sbatch scancel sinfo squeue"
UNAVAILABLE = "mpirun mpiexec ssh"
PROGRAMS = f"srun scontrol hostname getent python python3 torchrun {NO_OPS} {UNAVAILABLE}".split()

SHORT_OPTIONS = {"N": "nodes", "n": "ntasks", "c": "cpus-per-task", "G": "gpus", "t": "time"}
SHORT_OPTIONS |= {"w": "nodelist", "x": "exclude", "r": "relative"}
SHORT_SWITCHES = "EHIKOQWXZklsuv"
SWITCHES = """contiguous disable-status exact exclusive get-user-env hold ignore-pbs immediate
    kill-on-bad-exit label nice no-kill no-requeue overcommit overlap oversubscribe parsable
    preserve-env propagate pty quiet quit-on-interrupt reboot requeue spread-job unbuffered
    use-min-nodes verbose""".split()  # noqa: SIM905
# The options that affect the allocation, and other real ones that look like misspellings of them.
KNOWN_OPTIONS = """
    nodes ntasks ntasks-per-node ntasks-per-gpu tasks-per-node cpus-per-task cpus-per-gpu
    gpus gpus-per-node gpus-per-task gres gpu-bind time nodelist exclude relative cpu-bind gpu-freq
    cpu-freq gpus-per-socket ntasks-per-core ntasks-per-socket sockets-per-node tres-per-task
    tres-bind mem-bind nodefile time-min gres-flags cpu_bind mem""".split()  # noqa: SIM905
GPU_GRES = re.compile(r"(?:^|,)gpu(?::[\w.-]*[A-Za-z][\w.-]*)?(?::(\d+))?(?:,|$)")
# The torch that `python -c` imports. A job file may check its GPUs, which the real one cannot see.
MOCK_TORCH = """\
import os, re, sys
from unittest.mock import MagicMock

gpus = len(re.findall("[0-9]+", os.environ.get("CUDA_VISIBLE_DEVICES", "0,1")))
torch = MagicMock(__version__="mock")
torch.cuda.device_count.return_value = gpus
torch.cuda.is_available.return_value = gpus > 0
sys.modules |= {"torch": torch, "torch.cuda": torch.cuda, "torch.distributed": torch.distributed}
"""


class SlurmError(Exception):
    """Slurm would reject this command or these options."""


def full_name(typed: str) -> str:
    if typed in KNOWN_OPTIONS or typed in SWITCHES:
        return "ntasks-per-node" if typed == "tasks-per-node" else typed
    longer = [name for name in KNOWN_OPTIONS if name.startswith(typed)]
    if len(longer) == 1:  # Slurm accepts any unambiguous abbreviation.
        return longer[0]
    if near := difflib.get_close_matches(typed, KNOWN_OPTIONS, 1, cutoff=0.8):
        raise SlurmError(f"there is no option --{typed}. Did you mean --{near[0]}?")
    return typed


def read_options(args: list[str]) -> tuple[dict[str, str], list[str]]:
    """Return the leading options, keyed by their long names, and the arguments that follow."""
    options = {}
    rest = list(args)
    while rest and re.match(r"--?[A-Za-z]|--$", rest[0]):
        arg = rest.pop(0)
        if arg == "--":
            break
        if arg.startswith("--"):
            typed, equals, value = arg[2:].partition("=")
            name = full_name(typed)
            value_follows = not equals and name not in SWITCHES
        else:
            name = SHORT_OPTIONS.get(arg[1], arg[1])
            value = arg[2:]
            value_follows = not value and arg[1] not in SHORT_SWITCHES
        options[name] = rest.pop(0) if value_follows and rest else value
    return options, rest


def int_option(options: dict[str, str], name: str) -> int:
    """The option's value, or 0 if it is not given. A GPU type may come first, as in a100:2."""
    found = re.fullmatch(r"(?:[\w.-]+:)?(\d{1,4})(?:-\1)?", options.get(name, "0"))
    if not found:
        raise SlurmError(f"--{name} needs one number, and got {options[name]!r}.")
    return int(found[1])


def spread(tasks: int, nodes: int, evenly: bool) -> list[int]:
    """The number of tasks on each node. By default, Slurm fills the first node first."""
    if not evenly:
        return [tasks - nodes + 1] + [1] * (nodes - 1)
    each, left_over = divmod(tasks, nodes)
    return [each + 1 if node < left_over else each for node in range(nodes)]


@dataclass
class Allocation:
    tasks: list[int]  # The number of tasks on each node.
    gpus: int  # Per node.
    cores: int  # On the node that has the fewest.


def allocate(options: dict[str, str]) -> Allocation:
    tasks = int_option(options, "ntasks")
    tasks_per_node = int_option(options, "ntasks-per-node")
    nodes = int_option(options, "nodes")
    if not nodes and tasks_per_node:
        nodes = math.ceil(tasks / tasks_per_node)
    if tasks:
        nodes = min(nodes, tasks)
    nodes = max(1, nodes)
    gpus = int_option(options, "gpus-per-node") or int_option(options, "gpus") // nodes
    if gres := GPU_GRES.search(options.get("gres", "")):
        gpus = int(gres[1] or 1)
    tasks_per_node = tasks_per_node or gpus * int_option(options, "ntasks-per-gpu")
    gpus_per_task = int_option(options, "gpus-per-task")
    evenly = bool(tasks_per_node or gpus_per_task)
    layout = spread(tasks or nodes * (tasks_per_node or 1), nodes, evenly)
    gpus = gpus or gpus_per_task * layout[0]
    cores = gpus * int_option(options, "cpus-per-gpu")
    cores = cores or min(layout) * (int_option(options, "cpus-per-task") or 1)
    return Allocation(layout, gpus, 64 if "exclusive" in options else cores)


def job_variables(options: dict[str, str]) -> dict[str, str]:
    """The job file's own environment. Some variables exist only if their option was given."""
    job = allocate(options)
    first_node = next(iter(NODES))
    values: dict[str, object] = {"JOB_ID": JOB_ID, "JOBID": JOB_ID, "JOB_NAME": "practice"}
    values |= {"JOB_NODELIST": NODE_LIST, "NODELIST": NODE_LIST, "SUBMIT_DIR": Path.cwd()}
    values |= {"JOB_NUM_NODES": len(job.tasks), "NNODES": len(job.tasks)}
    values |= {"GPUS_ON_NODE": job.gpus, "CPUS_ON_NODE": job.cores}
    values |= {"PROCID": 0, "LOCALID": 0, "NODEID": 0}
    if options.keys() & {"ntasks", "ntasks-per-node", "ntasks-per-gpu", "gpus-per-task"}:
        values |= {"NTASKS": sum(job.tasks), "NPROCS": sum(job.tasks)}
    for name, value in options.items():
        if name == "gpus" or "-per-" in name:
            values[name.upper().replace("-", "_")] = value
    variables = {f"SLURM_{name}": str(value) for name, value in values.items()}
    gpus = ",".join(map(str, range(job.gpus)))
    variables |= {"SLURM_JOB_GPUS": gpus, "CUDA_VISIBLE_DEVICES": gpus}
    return variables | {"SLURMD_NODENAME": first_node, "HOSTNAME": first_node}


def run_job_file(folder: Path, peer_timeout: str) -> None:
    """Replace this process with a shell that runs `folder`/job.sbatch against the mocks."""
    (folder / "lib").mkdir()
    (folder / "lib" / "torch.py").write_text(MOCK_TORCH)
    (folder / "bin").mkdir()
    # Shell functions take priority over anything that the job file puts on PATH. `source` does
    # nothing, so that no real environment is activated.
    functions = ["source() { :; }", ".() { :; }"]
    for program in PROGRAMS:
        command = shlex.join([sys.executable, "-I", "-S", __file__, program])
        (folder / "bin" / program).write_text(f'#!/bin/sh\nexec {command} "$@"\n')
        (folder / "bin" / program).chmod(0o755)
        functions.append(f'{program}() {{ {command} "$@"; }}')
    (folder / "functions").write_text("\n".join(functions))
    os.chdir(folder)
    variables = {name: text for name, text in os.environ.items() if not name.startswith("SLURM")}
    variables |= job_variables(json.loads(Path("request.json").read_text()))
    variables |= {"MOCK_SLURM_FOLDER": str(folder), "MOCK_SLURM_PEER_TIMEOUT": peer_timeout}
    variables["BASH_ENV"] = str(folder / "functions")
    variables |= {"HOME": str(folder), "PATH": f"{folder}/bin:{os.environ['PATH']}"}
    variables["SLURM_CONF"] = os.devnull  # A real srun, called by its path, finds no cluster.
    os.execvpe("bash", ["bash", "job.sbatch"], variables)


def step_tasks(request: dict[str, str], srun_options: dict[str, str]) -> list[dict[str, str]]:
    """The environment of each task that srun starts, given the options of the job and of srun."""
    job = allocate(request)
    options = request | srun_options
    named = srun_options.get("nodelist", NODE_LIST).replace(NODE_LIST, ",".join(NODES)).split(",")
    hosts = [host for host in NODES if host in named and host != srun_options.get("exclude")]
    hosts = hosts[int_option(srun_options, "relative") :]
    if nodes := int_option(srun_options, "nodes"):
        hosts = hosts[:nodes]
    if not hosts:
        raise SlurmError("those nodes are not allocated to this job.")
    total = int_option(srun_options, "ntasks") or int(os.environ.get("SLURM_NTASKS", 0))
    total = total or len(hosts) * (int_option(srun_options, "ntasks-per-node") or 1)
    if total > job.cores * len(hosts):
        raise SlurmError("that is more tasks than the job has cores.")
    hosts = hosts[:total]
    as_allocated = (total, len(hosts)) == (sum(job.tasks), len(job.tasks))
    layout = job.tasks if as_allocated else spread(total, len(hosts), evenly=True)
    gpus_per_task = int_option(options, "gpus-per-task") or int_option(options, "ntasks-per-gpu")
    tasks: list[dict[str, str]] = []
    for node, host in enumerate(hosts):
        for local in range(layout[node]):
            gpus = range(job.gpus)
            if gpus_per_task and options.get("gpu-bind") != "none":
                gpus = gpus[local * gpus_per_task : (local + 1) * gpus_per_task]
            numbers = {"PROCID": len(tasks), "LOCALID": local, "NODEID": node}
            numbers |= {"NTASKS": total, "NPROCS": total, "NNODES": len(hosts)}
            task = {f"SLURM_{name}": str(number) for name, number in numbers.items()}
            task |= {"SLURMD_NODENAME": host, "CUDA_VISIBLE_DEVICES": ",".join(map(str, gpus))}
            tasks.append(task)
    return tasks


def srun(folder: Path, args: list[str]) -> int:
    srun_options, command = read_options(args)
    if not command:
        raise SlurmError("there is no command to run. Is a \\ missing at the end of the line?")
    if Path(command[0]).name in PROGRAMS:
        command[0] = Path(command[0]).name
    env = {**os.environ, "PATH": f"{folder}/bin:{os.environ['PATH']}"}
    env["SLURM_LAUNCH_NODE_IPADDR"] = NODES[os.environ["SLURMD_NODENAME"]]
    env["SLURM_STEP_NODELIST"] = NODE_LIST
    tasks = step_tasks(json.loads((folder / "request.json").read_text()), srun_options)
    try:
        processes = [subprocess.Popen(command, env=env | task) for task in tasks]
    except OSError as error:
        raise SlurmError(f"cannot start {command[0]!r}: {error.strerror}.") from None
    return max(abs(process.wait()) for process in processes)


def record_process(folder: Path, program: str, args: list[str]) -> int:
    """Record a training process. Like a real one, it waits for the other node to start."""
    node = os.environ["SLURMD_NODENAME"]
    (folder / f"{node}.started").touch()
    in_one_step = "SLURM_STEP_NODELIST" in os.environ and os.environ["SLURM_NNODES"] != "1"
    deadline = time.monotonic() + float(os.environ["MOCK_SLURM_PEER_TIMEOUT"])
    while True:
        found_peer = in_one_step or len(list(folder.glob("*.started"))) == len(NODES)
        if found_peer or time.monotonic() > deadline:
            break
        time.sleep(0.02)
    record = {
        "program": program,
        "args": args,
        "node": node,
        "found_peer": found_peer,
        "cwd": os.getcwd(),
        "env": dict(os.environ),
    }
    partial = folder / f"{os.getpid()}.partial"
    partial.write_text(json.dumps(record))
    partial.rename(partial.with_suffix(".process"))
    return 1 if (folder / "training_fails").exists() else 0


def python(folder: Path, args: list[str]) -> int:
    while args and re.fullmatch(r"-[uBOs]+", args[0]):
        args = args[1:]
    if args[:2] == ["-m", "torch.distributed.run"]:
        return record_process(folder, "torchrun", args[2:])
    if args and args[0] in ("-c", "-"):  # The job file may need the output, such as a port.
        env = {**os.environ, "PYTHONPATH": str(folder / "lib")}
        return subprocess.call([sys.executable, *args], env=env)
    if any("train_ddp" in arg for arg in args):
        return record_process(folder, "python", args)
    return 0


def main(program: str, args: list[str]) -> int:
    if program == "job":
        run_job_file(Path(args[0]), peer_timeout=args[1])
    folder = Path(os.environ["MOCK_SLURM_FOLDER"])
    node = os.environ["SLURMD_NODENAME"]
    if program == "srun":
        return srun(folder, args)
    if program == "torchrun":
        return record_process(folder, program, args)
    if program in ("python", "python3"):
        return python(folder, args)
    if program == "hostname":
        wants_address = any(arg in ("-i", "-I") or "ip-address" in arg for arg in args)
        print(NODES[node] if wants_address else node)
    elif program == "getent" and len(args) > 1 and args[1] in NODES:
        print(NODES[args[1]], args[1])
    elif program == "scontrol" and len(args) > 1 and args[1].startswith("hostname"):
        node_list = args[2] if len(args) > 2 else NODE_LIST
        names = node_list.replace(NODE_LIST, " ".join(NODES)).split()
        print("\n".join(names))
    elif program in UNAVAILABLE.split():
        raise SlurmError("this cluster starts processes on other nodes with srun only.")
    return 0


if __name__ == "__main__":
    try:
        sys.exit(main(sys.argv[1], sys.argv[2:]))
    except SlurmError as error:
        sys.exit(f"{sys.argv[1]}: {error}")
