"""Stand-ins for Slurm's programs, python and torchrun, which note what a job file would start.

Each is this file, run as `FILE PROGRAM ARGUMENTS`. It imports only the standard library, to start
quickly. Where Slurm has a choice, it does what Slurm 22.05 does with `select/cons_tres`.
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

NODES = {"practice07": "192.0.2.7", "practice08": "192.0.2.8"}  # Addresses kept for examples.
NODE_LIST = "practice[07-08]"
JOB_ID = 4821507
PEER_SECONDS = 4
# These do nothing. On a login node, the real ones would act on the learner's real jobs.
IDLE = "module ml conda mamba micromamba pip nvidia-smi sacct salloc sbatch scancel sinfo squeue"
REFUSED = "mpirun mpiexec ssh"
PROGRAMS = f"srun scontrol hostname getent python python3 torchrun {IDLE} {REFUSED}".split()

SHORT = {"N": "nodes", "n": "ntasks", "c": "cpus-per-task", "G": "gpus", "t": "time"}
SHORT |= {"w": "nodelist", "x": "exclude", "r": "relative"}
SHORT_SWITCHES = "EHIKOQWXZklsuv"
SWITCHES = """contiguous disable-status exact exclusive get-user-env hold ignore-pbs immediate
    kill-on-bad-exit label nice no-kill no-requeue overcommit overlap oversubscribe parsable
    preserve-env propagate pty quiet quit-on-interrupt reboot requeue spread-job unbuffered
    use-min-nodes verbose""".split()  # noqa: SIM905
# The options that shape a job, and real ones that could be taken for misspellings of them.
KNOWN = """nodes ntasks ntasks-per-node ntasks-per-gpu tasks-per-node cpus-per-task cpus-per-gpu
    gpus gpus-per-node gpus-per-task gres gpu-bind time nodelist exclude relative cpu-bind gpu-freq
    cpu-freq gpus-per-socket ntasks-per-core ntasks-per-socket sockets-per-node tres-per-task
    tres-bind mem-bind nodefile time-min gres-flags cpu_bind mem""".split()  # noqa: SIM905
GPU_GRES = re.compile(r"(?:^|,)gpu(?::[\w.-]*[A-Za-z][\w.-]*)?(?::(\d+))?(?:,|$)")


class Refused(Exception):
    """Slurm would not take these options."""


def full_name(typed: str) -> str:
    if typed in KNOWN or typed in SWITCHES:
        return "ntasks-per-node" if typed == "tasks-per-node" else typed
    longer = [name for name in KNOWN if name.startswith(typed)]
    if len(longer) == 1:  # Slurm takes any abbreviation that fits one option.
        return longer[0]
    if near := difflib.get_close_matches(typed, KNOWN, 1, cutoff=0.8):
        raise Refused(f"there is no option --{typed}. Did you mean --{near[0]}?")
    return typed


def read_options(words: list[str]) -> tuple[dict[str, str], list[str]]:
    """The leading options by their long names, and the words after them."""
    options, rest = {}, list(words)
    while rest and re.match(r"--?[A-Za-z]|--$", rest[0]):
        word = rest.pop(0)
        if word == "--":
            break
        if word.startswith("--"):
            typed, equals, value = word[2:].partition("=")
            name = full_name(typed)
            value_follows = not equals and name not in SWITCHES
        else:
            name, value = SHORT.get(word[1], word[1]), word[2:]
            value_follows = not value and word[1] not in SHORT_SWITCHES
        options[name] = rest.pop(0) if value_follows and rest else value
    return options, rest


def count(options: dict[str, str], name: str) -> int:
    """The option's number, or 0 without it. A GPU's type may come first, as in a100:2."""
    found = re.fullmatch(r"(?:[\w.-]+:)?(\d{1,4})(?:-\1)?", options.get(name, "0"))
    if not found:
        raise Refused(f"--{name} needs one number, and got {options[name]!r}.")
    return int(found[1])


def spread(tasks: int, nodes: int, evenly: bool) -> list[int]:
    """The tasks on each node. Unless told otherwise, Slurm fills the first node first."""
    if not evenly:
        return [tasks - nodes + 1] + [1] * (nodes - 1)
    each, left_over = divmod(tasks, nodes)
    return [each + 1 if node < left_over else each for node in range(nodes)]


@dataclass
class Allocation:
    tasks: list[int]  # On each node.
    gpus: int  # On each node.
    cores: int  # On the node that has fewest.


def allocate(options: dict[str, str]) -> Allocation:
    tasks, tasks_per_node = count(options, "ntasks"), count(options, "ntasks-per-node")
    nodes = count(options, "nodes")
    if not nodes and tasks_per_node:
        nodes = math.ceil(tasks / tasks_per_node)
    if tasks:
        nodes = min(nodes, tasks)
    nodes = max(1, nodes)
    gpus = count(options, "gpus-per-node") or count(options, "gpus") // nodes
    if gres := GPU_GRES.search(options.get("gres", "")):
        gpus = int(gres[1] or 1)
    tasks_per_node = tasks_per_node or gpus * count(options, "ntasks-per-gpu")
    gpus_per_task = count(options, "gpus-per-task")
    evenly = bool(tasks_per_node or gpus_per_task)
    layout = spread(tasks or nodes * (tasks_per_node or 1), nodes, evenly)
    gpus = gpus or gpus_per_task * layout[0]
    cores = gpus * count(options, "cpus-per-gpu")
    cores = cores or min(layout) * (count(options, "cpus-per-task") or 1)
    return Allocation(layout, gpus, 64 if "exclusive" in options else cores)


def job_variables(options: dict[str, str]) -> dict[str, str]:
    """What Slurm tells the job file itself. Some variables exist only if their option was given."""
    job, first = allocate(options), next(iter(NODES))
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
    return variables | {"SLURMD_NODENAME": first, "HOSTNAME": first}


def run_job_file(folder: Path) -> None:
    """Become the shell that runs `folder`/job.sbatch, with the stand-ins in place."""
    (folder / "bin").mkdir()
    # Functions outrank whatever the file puts on PATH. An environment is never really activated.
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
    variables |= {"STAND_INS": str(folder), "BASH_ENV": str(folder / "functions")}
    variables |= {"HOME": str(folder), "PATH": f"{folder}/bin:{os.environ['PATH']}"}
    variables["SLURM_CONF"] = os.devnull  # A real client, called by its path, finds no cluster.
    os.execvpe("bash", ["bash", "job.sbatch"], variables)


def step_tasks(request: dict[str, str], own: dict[str, str]) -> list[dict[str, str]]:
    """The variables of each task that srun starts, given the job's options and srun's own."""
    job, options = allocate(request), request | own
    named = own.get("nodelist", NODE_LIST).replace(NODE_LIST, ",".join(NODES)).split(",")
    hosts = [host for host in NODES if host in named and host != own.get("exclude")]
    hosts = hosts[count(own, "relative") :]
    if nodes := count(own, "nodes"):
        hosts = hosts[:nodes]
    if not hosts:
        raise Refused("those nodes are not this job's.")
    total = count(own, "ntasks") or int(os.environ.get("SLURM_NTASKS", 0))
    total = total or len(hosts) * (count(own, "ntasks-per-node") or 1)
    if total > job.cores * len(hosts):
        raise Refused("that is more tasks than the job has cores.")
    hosts = hosts[:total]
    as_allocated = (total, len(hosts)) == (sum(job.tasks), len(job.tasks))
    layout = job.tasks if as_allocated else spread(total, len(hosts), evenly=True)
    own_gpus = count(options, "gpus-per-task") or count(options, "ntasks-per-gpu")
    tasks: list[dict[str, str]] = []
    for node, host in enumerate(hosts):
        for local in range(layout[node]):
            gpus = range(job.gpus)
            if own_gpus and options.get("gpu-bind") != "none":
                gpus = gpus[local * own_gpus : (local + 1) * own_gpus]
            numbers = {"PROCID": len(tasks), "LOCALID": local, "NODEID": node}
            numbers |= {"NTASKS": total, "NPROCS": total, "NNODES": len(hosts)}
            task = {f"SLURM_{name}": str(number) for name, number in numbers.items()}
            task |= {"SLURMD_NODENAME": host, "CUDA_VISIBLE_DEVICES": ",".join(map(str, gpus))}
            tasks.append(task)
    return tasks


def srun(folder: Path, words: list[str]) -> int:
    own, command = read_options(words)
    if not command:
        raise Refused("there is no command to run. Is a \\ missing at the end of the line?")
    if Path(command[0]).name in PROGRAMS:
        command[0] = Path(command[0]).name
    shared = {**os.environ, "PATH": f"{folder}/bin:{os.environ['PATH']}"}
    shared["SLURM_LAUNCH_NODE_IPADDR"] = NODES[os.environ["SLURMD_NODENAME"]]
    shared["SLURM_STEP_NODELIST"] = NODE_LIST
    tasks = step_tasks(json.loads((folder / "request.json").read_text()), own)
    try:
        processes = [subprocess.Popen(command, env=shared | task) for task in tasks]
    except OSError as error:
        raise Refused(f"cannot start {command[0]!r}: {error.strerror}.") from None
    return max(abs(process.wait()) for process in processes)


def note_start(folder: Path, program: str, words: list[str]) -> int:
    """Record a training process. Like a real one, it cannot end before its peers have begun."""
    node = os.environ["SLURMD_NODENAME"]
    (folder / f"{node}.started").touch()
    in_one_step = "SLURM_STEP_NODELIST" in os.environ and os.environ["SLURM_NNODES"] != "1"
    deadline = time.monotonic() + PEER_SECONDS
    while True:
        met = in_one_step or len(list(folder.glob("*.started"))) == len(NODES)
        if met or time.monotonic() > deadline:
            break
        time.sleep(0.02)
    start = {"program": program, "words": words, "node": node, "met": met, "folder": os.getcwd()}
    partial = folder / f"{os.getpid()}.partial"
    partial.write_text(json.dumps(start | {"variables": dict(os.environ)}))
    partial.rename(partial.with_suffix(".start"))
    return 1 if (folder / "training fails").exists() else 0


def python(folder: Path, words: list[str]) -> int:
    while words and re.fullmatch(r"-[uBOs]+", words[0]):
        words = words[1:]
    if words[:2] == ["-m", "torch.distributed.run"]:
        return note_start(folder, "torchrun", words[2:])
    if words and words[0] in ("-c", "-"):  # The file may need what it prints, such as a port.
        return subprocess.call([sys.executable, *words])
    if any("train_ddp" in word for word in words):
        return note_start(folder, "python", words)
    return 0


def main(program: str, words: list[str]) -> int:
    if program == "job":
        run_job_file(Path(words[0]))
    folder, node = Path(os.environ["STAND_INS"]), os.environ["SLURMD_NODENAME"]
    if program == "srun":
        return srun(folder, words)
    if program == "torchrun":
        return note_start(folder, program, words)
    if program in ("python", "python3"):
        return python(folder, words)
    if program == "hostname":
        wants_address = any(word in ("-i", "-I") or "ip-address" in word for word in words)
        print(NODES[node] if wants_address else node)
    elif program == "getent" and len(words) > 1 and words[1] in NODES:
        print(NODES[words[1]], words[1])
    elif program == "scontrol" and len(words) > 1 and words[1].startswith("hostname"):
        node_list = words[2] if len(words) > 2 else NODE_LIST
        names = node_list.replace(NODE_LIST, " ".join(NODES)).split()
        print("\n".join(names))
    elif program in REFUSED.split():
        raise Refused("this cluster starts processes on other nodes with srun only.")
    return 0


if __name__ == "__main__":
    try:
        sys.exit(main(sys.argv[1], sys.argv[2:]))
    except Refused as refusal:
        sys.exit(f"{sys.argv[1]}: {refusal}")
