"""The #SBATCH directives of a job: the generated ones, and those that the user adds."""

import math
import re
import shlex
from dataclasses import replace

from ddp_tutorial.cluster.description import Description
from ddp_tutorial.cluster.gpus import choose_cores
from ddp_tutorial.cluster.messages import note, warn
from ddp_tutorial.cluster.options import Option, read_options
from ddp_tutorial.errors import UsageError

SIGNAL_SECONDS = 120  # How long before the time limit Slurm sends SIGUSR1.
DIRECTIVE = re.compile(r"\s*#SBATCH\s")
LONG_NAMES = {
    "-A": "--account",
    "-c": "--cpus-per-task",
    "-G": "--gpus",
    "-J": "--job-name",
    "-m": "--distribution",
    "-N": "--nodes",
    "-n": "--ntasks",
    "-o": "--output",
    "-p": "--partition",
    "-q": "--qos",
    "-t": "--time",
    "--tasks-per-node": "--ntasks-per-node",
}
# For each generated option, the others that ask for the same thing. Slurm refuses the two together,
# always or when their numbers differ. The patterns match NAME=VALUE.
ALTERNATIVES = {
    "--cpus-per-task": r"--cpus-per-gpu=|--tres-per-task=(.*,)?cpu[=:]",
    "--mem": r"--mem-per-(cpu|gpu)=",
    "--gpus-per-node": (
        r"--gpus(-per-task|-per-socket)?=|--(gres|tres-per-task)=(.*,)?(gres[/:])?gpu([=:,]|$)"
    ),
    "--requeue": r"--no-requeue=",
}


def format_time(seconds: int) -> str:
    return f"{seconds // 3600}:{seconds // 60 % 60:02d}:{seconds % 60:02d}"


def format_memory(mebibytes: int) -> str:
    return f"{mebibytes // 1024}G" if mebibytes % 1024 == 0 else f"{mebibytes}M"


def long_name(option: Option) -> str:
    return LONG_NAMES.get(option.name, option.name)


def setup_lines(job: Description) -> list[str]:
    return [line for entry in job.setup for line in entry.split("\n")]


def options_in_setup(job: Description) -> list[Option]:
    """Find #SBATCH lines in `setup`. They must move up, as sbatch stops at the first command."""
    options = []
    for line in filter(DIRECTIVE.match, setup_lines(job)):
        try:
            words = shlex.split(DIRECTIVE.sub("", line, count=1), comments=True)
            for word in words:
                name, _, value = word.partition("=")
                if word.startswith("--") and value:
                    options.append(Option(name, value))
                elif word.startswith("-") or not options:
                    options += read_options([word])
                else:
                    options.append(Option(options.pop().name, word, " "))
        except ValueError:
            raise UsageError(
                "Cannot read an #SBATCH line in setup. Write #SBATCH --name=value."
            ) from None
    return options


def added_options(job: Description) -> list[Option]:
    return options_in_setup(job) + job.sbatch


def replacement(name: str, options: list[Option]) -> Option | None:
    """Find the last of `options` that takes the place of the generated option `name`."""
    for option in reversed(options):
        text = f"{long_name(option)}={option.value}"
        if long_name(option) == name or re.match(ALTERNATIVES.get(name, f"{name}="), text):
            return option
    return None


def gpus_on_each_node(job: Description) -> int:
    """Count the GPUs that the job asks for, with `gpus_per_node` or with an option of sbatch."""
    option = replacement("--gpus-per-node", added_options(job))
    if option is None:
        return job.gpus_per_node
    entries = (option.value or "").split(",")
    if long_name(option) in ("--gres", "--tres-per-task"):
        entries = [entry for entry in entries if re.match(r"(gres[/:])?gpu([=:]|$)", entry)]
    counts = [re.split("[=:]", entry)[-1] for entry in entries]
    total = sum(int(count) if count.isdecimal() else 1 for count in counts)  # gpu:a100 is one.
    return total // job.nodes if long_name(option) == "--gpus" else total


def generated_options(job: Description, cores: float) -> list[Option]:
    if job.gpu_type and not job.gpus_per_node:
        raise UsageError(f"The type {job.gpu_type} needs a number of GPUs. Add --gpus-per-node.")
    gpus = f"{job.gpu_type}:{job.gpus_per_node}" if job.gpu_type else job.gpus_per_node
    values = {
        "--job-name": job.name,
        "--partition": job.partition,
        "--account": job.account,
        "--nodes": job.nodes,
        "--ntasks-per-node": 1,
        "--cpus-per-task": math.ceil(cores),
        "--gpus-per-node": gpus,
        "--mem": format_memory(job.memory) if job.memory else None,
        "--time": format_time(job.time) if job.time else None,
        "--output": "%x-%j.log",  # No subfolder, because Slurm before 23.02 would not create it.
    }
    options = [Option(name, str(value)) for name, value in values.items() if value]
    if job.is_requeued:
        seconds = min(SIGNAL_SECONDS, (job.time or 3600) // 4)
        options += [Option("--requeue"), Option("--open-mode", "append")]
        options.append(Option("--signal", f"B:USR1@{seconds}"))
    return options


def check_task_layout(job: Description, program: str, options: list[Option]) -> None:
    """Reject options that change the task layout. Without one task per node, the job hangs."""
    needed = {"--nodes": job.nodes, "--ntasks": job.nodes, "--ntasks-per-node": 1}
    for option in options:
        name = long_name(option)
        is_arbitrary = name == "--distribution" and "arbitrary" in (option.value or "")
        differs = name in needed and option.value != str(needed[name])
        if name == "--ntasks-per-gpu" or is_arbitrary or differs:
            raise UsageError(
                f"{program}'s {' '.join(option.words)} conflicts with one torchrun per node. "
                "Use --nodes and --procs-per-node."
            )


def all_options(job: Description) -> dict[str, Option]:
    """Return all sbatch options by long name. As in sbatch, the last value of an option wins."""
    added = added_options(job)
    check_task_layout(job, "sbatch", added)
    gpus = gpus_on_each_node(job)
    if job.gpus_per_node and gpus < job.procs_per_node:
        raise UsageError(
            f"{job.procs_per_node} ranks on each node, but the sbatch options ask for {gpus} "
            "GPU(s) there. Give them the same number as --gpus-per-node."
        )
    if gpus > 1 and not job.gpus_per_node and job.procs_per_node == 1:
        warn("the job requests GPUs but starts only one rank per node. See --procs-per-node.")
    cores = job.cpu or job.procs_per_node
    if gpus and not job.cpu and not replacement("--cpus-per-task", added):
        cores = choose_cores(replace(job, gpus_per_node=gpus))
    options = {option.name: option for option in generated_options(job, cores)}
    for name, ours in list(options.items()):
        theirs = replacement(name, added)
        if theirs is None or long_name(theirs) == name:
            continue
        if long_name(theirs) == "--gpus" and theirs.value == str(job.nodes * job.gpus_per_node):
            continue  # The two agree, and only ours spreads the GPUs evenly over the nodes.
        del options[name]
        if name != "--cpus-per-task" or job.cpu:
            note(f"sbatch's {theirs.name} takes the place of {' '.join(ours.words)}.")
    return options | {long_name(option): option for option in added}


def shutdown_seconds(options: dict[str, Option]) -> int:
    """Return how long before the time limit Slurm sends its signal."""
    if "--signal" not in options:
        return SIGNAL_SECONDS
    seconds = re.search(r"@(\d+)$", options["--signal"].value or "")
    return int(seconds[1]) if seconds else 60  # Slurm's default.


def directive(option: Option) -> str:
    if option.value is None:
        return f"#SBATCH {option.name}"
    value = option.value
    # sbatch interprets quotes, backslashes and comments, but does not expand $.
    if not re.fullmatch(r"[^\s#'\"\\]+", value):
        value = '"' + re.sub(r'(["\\])', r"\\\1", value) + '"'
    return f"#SBATCH {option.name}{option.separator}{value}"
