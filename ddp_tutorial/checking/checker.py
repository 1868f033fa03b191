"""`check_script`: run the script, apply the rules to what was recorded, and build the report."""

import os
import shlex
import sys
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from ddp_tutorial.checking import failures
from ddp_tutorial.checking.coverage import describe_coverage
from ddp_tutorial.checking.experiments import record_run
from ddp_tutorial.checking.job import StopReason
from ddp_tutorial.checking.plan import DEFAULT_TIMEOUT, LAUNCHERS, Plan, Truncation
from ddp_tutorial.checking.report import Report
from ddp_tutorial.checking.rules import RULE_NAMES, check_all
from ddp_tutorial.checking.rules.mismatched_collectives import check_duplicate_ranks
from ddp_tutorial.checking.run import Run
from ddp_tutorial.checking.verdicts import Finding, NotChecked, Verdict
from ddp_tutorial.errors import UsageError
from ddp_tutorial.instrumenting.invocation import find_script, require_valid_timeout
from ddp_tutorial.instrumenting.wording import pluralize

MAX_RANKS = 64
STOP_MESSAGES = {
    StopReason.STEP_LIMIT: (
        "The run was stopped, because its training loop is inside a library and could not be "
        "shortened."
    ),
    StopReason.OUT_OF_MEMORY: "The run was stopped, because this machine ran out of memory.",
}


def check_script(
    script: str | os.PathLike[str],
    args: Sequence[object] = (),
    *,
    nodes: int = 2,
    nproc_per_node: int = 2,
    launcher: str = "torchrun",
    module: bool = False,
    timeout: float = DEFAULT_TIMEOUT,
    resume_args: str | Sequence[object] | None = None,
) -> Report:
    """Run a DDP script, unchanged, on CPU ranks, and report bugs that raise no error.

    This executes the script's code and is not a sandbox. With `module=True`, `script` is the name
    of a module, as for `python -m`. The result is a dict with the keys `findings`, `passed` and
    `not_checked`. Printing it shows a readable report.

    `resume_args`, a list or a string, is added to `args` to make the script resume after a save.
    """
    plan = make_plan(script, args, nodes, nproc_per_node, launcher, module, timeout)
    plan = replace(plan, resume_args=split_resume_args(resume_args))
    with record_run(plan) as run:
        report = build_report(run)
        failure = failures.run_failure(run)
        changes = failures.changes_to_loops(run)
        if not (failure and failure.is_crash and changes) or run.divergence:
            return report
    with record_run(replace(plan, truncation=Truncation.RELAXED)) as run:
        second_report = build_report(run)
    explanation = (
        "The script was run a second time, with longer loops and no branch run early, because the "
        f"checker may have caused a crash in the first run: {changes}."
    )
    if incompleteness(report) < incompleteness(second_report):
        report.add_note(f"{explanation} That run checked less, so this report is of the first.")
        return report
    second_report.add_note(f"{explanation} This report is of the second run.")
    return second_report


def incompleteness(report: Report) -> tuple[bool, int]:
    """A sort key under which the report that checked the most comes first."""
    return report.exit_code == 2, len(report["not_checked"])


def make_plan(
    script: str | os.PathLike[str],
    args: Sequence[object],
    nodes: int,
    nproc_per_node: int,
    launcher: str,
    module: bool,
    timeout: float,
) -> Plan:
    if sys.platform == "win32":
        raise UsageError("The checker needs Linux or macOS. On Windows, run it in WSL.")
    if launcher not in LAUNCHERS:
        raise UsageError(f"Unknown launcher {launcher!r}. Use one of {', '.join(LAUNCHERS)}.")
    are_positive_integers = all(
        isinstance(count, int) and count >= 1 for count in (nodes, nproc_per_node)
    )
    if not are_positive_integers or not 2 <= nodes * nproc_per_node <= MAX_RANKS:
        raise UsageError(
            f"Cannot check nodes={nodes!r} with nproc_per_node={nproc_per_node!r}. Use positive "
            f"integers that give 2 to {MAX_RANKS} ranks in total."
        )
    require_valid_timeout(timeout)
    invocation = find_script(script, args, module)
    return Plan(
        **vars(invocation),
        nodes=nodes,
        nproc_per_node=nproc_per_node,
        launcher=launcher,
        timeout=timeout,
    )


def split_resume_args(resume_args: str | Sequence[object] | None) -> tuple[str, ...] | None:
    if not isinstance(resume_args, str):
        return None if resume_args is None else tuple(map(str, resume_args))
    try:
        return tuple(shlex.split(resume_args))
    except ValueError as error:
        raise UsageError(f"Cannot split --resume-args {resume_args!r}: {error}.") from None


def describe_layout(run: Run) -> str:
    nodes, ranks_per_node = run.plan.simulated_nodes, run.plan.gpus_per_node
    # A script that spawns its own ranks decides how many there are.
    if run.plan.launcher == "python" and run.ranks:
        placements = {(log.group_init.node, log.rank) for log in run.logs.initialized()}
        counts = Counter(node for node, _ in placements)
        nodes, ranks_per_node = len(counts), max(counts.values())
        if nodes * ranks_per_node != len(placements):
            return f"{len(placements)} ranks on {nodes} nodes"
    return f"{pluralize(nodes, 'node')} of {pluralize(ranks_per_node, 'rank')}"


def build_report(run: Run) -> Report:
    plan = run.plan
    subject = f"{plan.name}, as {describe_layout(run)}"

    if failure := failures.startup_failure(run):
        unchecked: dict[str, Verdict] = dict.fromkeys(RULE_NAMES, NotChecked(failure.summary))
        if hang := check_duplicate_ranks(run):
            unchecked["mismatched-collectives"] = hang
        return Report(subject, unchecked, None if hang else failure, summarize_run(run))
    verdicts = check_all(run)
    hangs = any(
        isinstance(verdicts[name], Finding) for name in ("mismatched-collectives", "uneven-steps")
    )
    failure = failures.run_failure(run) or failures.no_steps_failure(run)
    hang_is_explained = hangs and failures.has_only_peer_errors(run)
    missing_steps_are_explained = any(
        isinstance(verdicts[name], Finding) for name in ("zero-gradient", "replicas-differ")
    )
    if hang_is_explained or (missing_steps_are_explained and not run.steps):
        failure = None
    failure = failure or failures.timeout_failure(run)
    return Report(subject, verdicts, failure, summarize_run(run), describe_coverage(run))


def summarize_run(run: Run) -> str:
    parts = [f"{pluralize(len(run.steps), 'step')} compared."]
    if run.noted("truncated"):
        parts.append("The script's loops were shortened.")
    if run.stop_reason in STOP_MESSAGES:
        parts.append(STOP_MESSAGES[run.stop_reason])
    if purposes := list(dict.fromkeys(run.plan.history.purposes)):
        parts.append(f"The script was run again {', and '.join(purposes)}.")
    for log in run.logs.by_pid.values():
        if skipped := log.note("skipped a command"):
            parts.append(
                f"The shell command at line {skipped.location.line} was skipped, because it could "
                "change files."
            )
            break
    return " ".join(parts)
