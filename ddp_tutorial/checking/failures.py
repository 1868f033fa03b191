"""Explains why a script could not be checked, or could only be checked in part."""

import os
import re
import signal
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from ddp_tutorial.checking.cuda import SAME_ON_A_GPU
from ddp_tutorial.checking.events import Incompatible, ScriptEnded, Stalled, Step
from ddp_tutorial.checking.job import StopReason
from ddp_tutorial.checking.run import Run
from ddp_tutorial.instrumenting.wording import format_location, pluralize

PEER_ERROR = re.compile(r"gloo|Connection (closed|reset)|ProcessRaised|ProcessExited|CalledProcess")
GPU_ERROR = re.compile(
    r"cuda|nccl|cudnn|gpu|nvidia|nvml|triton|flash.?att|apex|deepspeed|accelerator|device|\bCPU\b"
    r"|'(Half|BFloat16)'|gloo|kernels",
    re.IGNORECASE,
)
LAUNCHER_ADVICE = {
    "torchrun": (
        "If the script spawns its own processes, use --launcher python. "
        "If srun starts them, use --launcher slurm."
    ),
    "python": (
        "If the script is started once on each node, pass '${node_rank}' as the node's number. "
        "If torchrun starts the script, omit --launcher. If srun does, use --launcher slurm."
    ),
    "slurm": "If srun starts torchrun, omit --launcher.",
}


@dataclass
class Failure:
    summary: str
    details: str = ""
    is_crash: bool = False


def incompatibility(run: Run) -> Failure | None:
    for log in run.logs.by_pid.values():
        if event := log.last_event(Incompatible):
            return Failure(
                f"the checker does not work with {event.package}",
                f"It relies on that package's internals: {event.problem}.\n"
                "Your script is not the cause. "
                "Update ddp-tutorial, or use another version of that package.",
            )
    return None


def startup_failure(run: Run) -> Failure | None:
    """Return a failure if the hooks do not fit torch, or no group of two or more ranks formed."""
    if failure := incompatibility(run):
        return failure
    initialized, advice = run.logs.initialized(), LAUNCHER_ADVICE[run.plan.launcher]
    processes_per_rank = Counter(log.rank for log in initialized)
    if run.plan.launcher == "python":  # A script may spawn its ranks several times on one node.
        placements = {(log.rank, log.group_init.node) for log in initialized}
        processes_per_rank = Counter(rank for rank, _ in placements)
    if max(processes_per_rank.values(), default=0) > 1:
        rank, count = processes_per_rank.most_common(1)[0]
        location = format_location(initialized[0].group_init.location)
        return Failure(
            f"{count} processes joined as rank {rank}",
            f"They called init_process_group at {location}. A script that uses its local rank as "
            "its rank works on one node only: use RANK instead, or check it with --nodes 1. "
            f"{advice}",
        )
    world_size = initialized[0].group_init.world_size if initialized else 0
    if run.world_size == world_size > 1:
        return None
    if failure := run_failure(run):
        return failure
    if not initialized:
        return Failure("the script never called init_process_group", with_output_tail(run, advice))
    if world_size == 1:
        return Failure("the script ran with a world size of 1", advice)
    return Failure(
        f"the script expects {world_size} ranks, but only {run.world_size} joined",
        "Read the world size from the launcher's variables, or set --nodes and --nproc-per-node "
        f"to match. {advice}",
    )


def run_failure(run: Run) -> Failure | None:
    """Return a failure if the script crashed, or ran out of time or memory before training."""
    has_steps = bool(run.ranks) and all(rank.events_of(Step) for rank in run.ranks)
    # gloo occasionally aborts a process at exit, after the script has finished.
    if run.stop_reason is StopReason.FAILED and not (
        run.all_ranks_succeeded and has_only_peer_errors(run)
    ):
        return describe_crash(run)
    if run.stop_reason is StopReason.HUNG and run.has_dead_rank:
        return describe_crash(run)
    if run.stop_reason is StopReason.OUT_OF_MEMORY and not has_steps:
        advice = "Pass a smaller batch size or model after --, or use --nproc-per-node 1."
        return Failure("this machine ran out of memory", advice)
    if run.stop_reason is StopReason.TIMEOUT and not has_steps:
        stalls = [log.last_event(Stalled) for log in run.logs.by_pid.values()]
        where = ""
        if stalls and stalls[0]:
            where = f"The script was last running {format_location(stalls[0].stack[0])}. "
        advice = f"{where}Pass a smaller batch size or dataset after --, or raise --timeout."
        return Failure(
            f"no step was taken in {run.plan.timeout:g} s", with_output_tail(run, advice)
        )
    return None


def timeout_failure(run: Run) -> Failure | None:
    """Return a failure if any run of the check, this one or an experiment, ran out of time."""
    if not run.plan.history.timed_out:
        return None
    return Failure(
        f"the check was stopped by --timeout after {run.plan.timeout:g} s",
        "Pass a smaller batch size or model after --, or raise --timeout.",
    )


def no_steps_failure(run: Run) -> Failure | None:
    if run.steps:
        return None
    advice = (
        "The script may need an argument in order to train, or it may have resumed a run that "
        "was already complete."
    )
    return Failure("the script took no training step", with_output_tail(run, advice))


def with_output_tail(run: Run, advice: str) -> str:
    lines = [f"  {line}" for line in dict.fromkeys(run.output_tail)]
    return "\n".join(["The last lines of its output:", *lines, advice]) if lines else advice


def script_errors(run: Run) -> list[tuple[ScriptEnded, str]]:
    """Return the errors in time order, but with those caused by a failed peer last."""
    errors = []
    for log in run.logs.by_pid.values():
        who = f"rank {log.rank}" if log in run.logs.initialized() else "the script"
        errors += [(end, who) for end in log.events_of(ScriptEnded) if end.error]
    return sorted(
        errors, key=lambda entry: (bool(PEER_ERROR.search(entry[0].error)), entry[0].time)
    )


def has_only_peer_errors(run: Run) -> bool:
    return all(PEER_ERROR.search(end.error) for end, _ in script_errors(run))


def describe_crash(run: Run) -> Failure:
    signals = [signal.Signals(-code).name for code in run.exit_codes if code < 0]
    if not script_errors(run) or (signals and has_only_peer_errors(run)):
        how = f"was killed by {signals[0]}" if signals else "exited without a Python exception"
        advice = (
            "The checker's CUDA stand-in may be the cause, if the script uses compiled GPU code."
        )
        if "SIGKILL" in signals:
            advice = "This machine may have run out of memory. Pass a smaller batch size after --."
        return Failure(f"a process {how}", with_output_tail(run, advice), is_crash=True)

    end, who = script_errors(run)[0]
    if end.error.startswith("SystemExit"):
        status = end.error.removeprefix("SystemExit: ")
        advice = f"Put the script's own arguments after --. {LAUNCHER_ADVICE[run.plan.launcher]}"
        if status.isdecimal():
            how = f"with code {status}"
        else:
            how = f"with the message: {status.rstrip('.')}"
        if changes := changes_to_loops(run):
            advice = f"The checker may be the cause: {changes}."
        return Failure(f"{who} exited {how}", with_output_tail(run, advice), is_crash=True)
    return Failure(f"{who} crashed", f"{end.traceback}\n\n{likely_cause(run, end)}", is_crash=True)


def likely_cause(run: Run, end: ScriptEnded) -> str:
    if end.in_checker:
        return "This is a bug in the checker, not in your script. Please report it."
    if SAME_ON_A_GPU in end.error:
        return "The checker's CUDA stand-in is not the cause."
    if "SyntaxError: " in end.error:
        return "Check the Python file that your launcher would run, saved as UTF-8."
    if re.match(r"KeyError: '(SLURM_|LOCAL_RANK|RANK|WORLD_SIZE)", end.error):
        return f"The checker's CUDA stand-in is not the cause. {LAUNCHER_ADVICE[run.plan.launcher]}"
    if re.search(r"Permission denied|readonly database|unable to open|cannot be opened", end.error):
        return (
            "The checker's file protection may be the cause: compiled code and other programs "
            "cannot write to your files, and cannot see the files that the script has created."
        )
    if names_a_file_in_the_overlay(run, end.error):
        return (
            "The checker's file protection may be the cause: the script's new files are in a "
            "temporary overlay, where compiled code and other programs cannot see them."
        )
    changes = changes_to_loops(run)
    if GPU_ERROR.search("\n".join([*end.traceback.splitlines()[-4:], end.error])):
        verdict = (
            "The checker's CUDA stand-in may be the cause: tensors stay on the CPU, and no CUDA "
            "kernel runs."
        )
        return f"{verdict} Also, {changes}." if changes else verdict
    if changes:
        return f"The checker may be the cause: {changes}."
    return "The checker's CUDA stand-in is probably not the cause."


def names_a_file_in_the_overlay(run: Run, error: str) -> bool:
    if module := re.search(r"No module named '(?:[\w.]+\.)?(\w+)'", error):
        return any(path.stem == module[1] for path in run.scratch.overlay.rglob("*"))
    if not re.search(r"No such file|not found|not exist|os error 2\b", error, re.IGNORECASE):
        return False
    paths = [Path(word.rstrip(".")) for word in re.findall(r"[\w.~-]*[/.][\w./~-]+", error)]
    if "os error 2" in error and not paths:  # Rust's errors do not name the file.
        return any(run.scratch.overlay.iterdir())
    return any(
        os.path.exists(run.overlay_path(each)) and not os.path.exists(each)
        for path in paths
        for each in (path, path.parent)
    )


def changes_to_loops(run: Run) -> str:
    """Say how the checker has changed the course of the script, if it has."""
    changes = []
    if run.noted("truncated"):
        steps = pluralize(len(run.ranks[0].events_of(Step)), "step")
        changes.append(f"shortened the script's loops, to {steps} so far")
    if forced := next(filter(None, (rank.note("forced a branch") for rank in run.ranks)), None):
        changes.append(f"made the periodic branch at {format_location(forced.location)} run early")
    return f"it {', and '.join(changes)}" if changes else ""
