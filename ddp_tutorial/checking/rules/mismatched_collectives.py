"""The job hangs, because the ranks do not all make the same collective calls."""

import os
from collections import defaultdict

from ddp_tutorial.checking.divergence import Divergence
from ddp_tutorial.checking.events import Collective, Stalled
from ddp_tutorial.checking.job import StopReason
from ddp_tutorial.checking.run import Run
from ddp_tutorial.checking.verdicts import FAULT, Finding, NotChecked, Passed, Verdict
from ddp_tutorial.instrumenting.wording import Location, format_ranks

LESSON = "12"
FIX = (
    "Every rank must make the same collective calls in the same order. Move the call out of the "
    "branch that only some ranks take. To run the model on one rank alone, use model.module."
)


def check(run: Run) -> Verdict:
    if run.divergence and run.all_ranks_succeeded:
        return NotChecked("the ranks made different collective calls, but all of them finished")
    if run.divergence:
        evidence = (
            f"The ranks make different calls at collective number {run.divergence.index + 1}:"
        )
        lines = [evidence, *describe_divergence(run.divergence)]
        return Finding(FAULT, rarest_call_location(run.divergence), "\n".join(lines), FIX)
    if run.stop_reason is StopReason.HUNG and not run.has_dead_rank:
        return describe_hang(run)
    if not any(rank.events_of(Collective) for rank in run.ranks):
        return NotChecked("the script made no collective call")
    if not run.all_ranks_succeeded:
        return NotChecked("the script did not run to completion")
    return Passed()


def check_duplicate_ranks(run: Run) -> Finding | None:
    """Detect a hang at start-up because two processes use one rank and another rank is missing."""
    group_inits = [log.group_init for log in run.logs.initialized()]
    all_initialized = run.plan.process_count > 1 and len(group_inits) == run.plan.world_size
    if not (
        all_initialized and run.stop_reason is StopReason.HUNG and run.world_size < len(group_inits)
    ):
        return None
    if any(group_init.world_size != len(group_inits) for group_init in group_inits):
        return None
    evidence = (
        f"The job hangs in init_process_group: it waits for {len(group_inits)} ranks, but its "
        f"processes join only as {format_ranks({init.rank for init in group_inits})}."
    )
    fix = (
        "Pass the global rank, not the local rank. If the script is meant for one node, check it "
        "with --nodes 1."
    )
    return Finding(FAULT, group_inits[0].location, evidence, fix)


def format_stack(stack: tuple[Location, ...]) -> str:
    return ", from ".join(f"{os.path.basename(file)}:{line}" for file, line in stack)


def describe_divergence(divergence: Divergence) -> list[str]:
    groups = defaultdict(list)
    for rank, call in divergence.calls.items():
        if call is None:
            groups["the end of the script"].append(rank)
        else:
            contents = f" of {call.contents}" if call.contents else ""
            groups[f"{call.name}{contents} at {format_stack(call.stack)}"].append(rank)
    return [f"  {format_ranks(ranks)}: {text}" for text, ranks in groups.items()]


def rarest_call_location(divergence: Divergence) -> Location:
    """Locate the call that the fewest ranks made. In a tie, prefer the script's call to DDP's."""
    calls = [call for call in divergence.calls.values() if call]

    def frequency(call: Collective) -> tuple[int, bool]:
        return sum(other.stack == call.stack for other in calls), call.name.startswith("DDP")

    return min(calls, key=frequency).stack[0]


def describe_hang(run: Run) -> Finding:
    groups, locations = defaultdict(list), []
    for rank in run.ranks:
        stall = rank.last_event(Stalled)
        if rank.succeeded or stall is None:
            groups["the end of the script"].append(rank.rank)
        else:
            groups[format_stack(stall.stack)].append(rank.rank)
            locations.append(stall.stack[0])
    lines = [f"  {format_ranks(ranks)}: {text}" for text, ranks in groups.items()]
    evidence = "\n".join(["The job deadlocks, with each rank waiting for another:", *lines])
    return Finding(FAULT, min(locations, key=locations.count), evidence, FIX)
