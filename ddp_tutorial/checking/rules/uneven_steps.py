"""Some ranks have more steps in an epoch than others, and hang in the extra steps."""

from collections import defaultdict
from itertools import pairwise

from ddp_tutorial.checking.divergence import Divergence
from ddp_tutorial.checking.event_logs import EventLog
from ddp_tutorial.checking.events import Collective, Effect, LoopEnded, LoopRun
from ddp_tutorial.checking.rules.later_decisions import UntakenBranch, untaken_branches
from ddp_tutorial.checking.rules.mismatched_collectives import describe_divergence
from ddp_tutorial.checking.run import Run
from ddp_tutorial.checking.verdicts import FAULT, Finding, NotChecked, Passed, Verdict
from ddp_tutorial.instrumenting.wording import format_location, format_ranks

LESSON = "12"
FIX = (
    "Give all ranks the same number of batches, as DistributedSampler does, and do not skip any. "
    "Or all-reduce the minimum batch count and stop there, or run the loop inside `with "
    "model.join():`."
)


def check(run: Run) -> Verdict:
    if run.noted("Join"):
        return (
            Passed()
            if run.all_ranks_succeeded
            else NotChecked("the script did not run to completion")
        )
    if run.divergence and (finding := check_observed_hang(run, run.divergence)):
        return finding
    predicted = check_truncated_loops(run)
    if isinstance(predicted, Finding):
        return predicted
    if not run.steps:
        return NotChecked("no step was taken")
    if not run.all_ranks_succeeded:
        return NotChecked("the script did not run to completion")
    return predicted


def format_counts(counts: list[int]) -> str:
    groups = defaultdict(list)
    for rank, count in enumerate(counts):
        groups[count].append(rank)
    return ", and ".join(f"{count:,} on {format_ranks(ranks)}" for count, ranks in groups.items())


def iterations_with_collectives(calls: list[Collective]) -> dict[LoopRun, set[int]]:
    """For each loop, return the iterations in which a collective was called."""
    iterations = defaultdict(set)
    for call in calls:
        for loop_run, iteration in call.iterations.items():
            iterations[loop_run].add(iteration)
    return iterations


def check_observed_hang(run: Run, divergence: Divergence) -> Finding | None:
    calls = [rank.events_of(Collective)[: divergence.index + 1] for rank in run.ranks]
    iterations = [iterations_with_collectives(rank_calls) for rank_calls in calls]
    for loop_run in iterations[0]:
        counts = [len(by_loop.get(loop_run, ())) for by_loop in iterations]
        if min(counts) in (0, max(counts)):
            continue
        for rank, rank_calls, count in zip(run.ranks, calls, counts):
            has_finished = rank.succeeded and len(rank_calls) <= divergence.index
            has_left = loop_run not in rank_calls[-1].iterations or has_finished
            if count == min(counts) and has_left:
                evidence = (
                    f"The number of steps in this loop was {format_counts(counts)}, so the job "
                    "hangs:"
                )
                return Finding(
                    FAULT,
                    loop_run.location,
                    "\n".join([evidence, *describe_divergence(divergence)]),
                    FIX,
                )
    return None


def innermost_loops(rank: EventLog) -> dict[LoopRun, LoopEnded]:
    return {loop.loop_run: loop for loop in rank.events_of(LoopEnded) if loop.is_innermost}


def check_truncated_loops(run: Run) -> Verdict:
    """Predict whether the truncated loops would have hung if they had run in full."""
    by_rank = [innermost_loops(rank) for rank in run.ranks]
    iterations = iterations_with_collectives(run.ranks[0].events_of(Collective))
    verdict: Verdict = Passed()
    for loop_run, first in by_rank[0].items():
        loops = [rank_loops[loop_run] for rank_loops in by_rank if loop_run in rank_loops]
        if len(loops) < run.world_size or not any(loop.was_truncated for loop in loops):
            continue
        lengths = [loop.length for loop in loops if loop.length is not None]
        if len(lengths) < run.world_size:
            verdict = NotChecked(
                f"the loop at {format_location(loop_run.location)} was shortened, and its full "
                "length is unknown"
            )
        elif len(set(lengths)) > 1:
            syncs_every_iteration = len(iterations.get(loop_run, ())) >= first.iterations
            if (
                may_end_before(run, first, max(lengths))
                or run.noted("all-reduced a minimum")
                or not syncs_every_iteration
            ):
                verdict = NotChecked(
                    "the ranks have different numbers of batches, but the script may stop them "
                    "together"
                )
                continue
            evidence = (
                f"The number of batches per epoch is {format_counts(lengths)}. At the end of an "
                "epoch, a rank with extra batches would hang in "
                f"{describe_blocking_call(run.ranks[0], loop_run)}."
            )
            return Finding(FAULT, loop_run.location, evidence, FIX)
    lengths_read = {loader_pass.length for epoch in run.epochs[:1] for loader_pass in epoch}
    lengths_read.discard(None)
    is_in_library = not by_rank[0]
    # The user's innermost loop may be over epochs, with the loop over batches in a library.
    is_unexplained = len(lengths_read) > 1 and not any(
        loop.length in lengths_read or loop.may_end_early for loop in by_rank[0].values()
    )
    if run.noted("truncated") and (is_unexplained or (is_in_library and len(lengths_read) != 1)):
        return NotChecked(
            "the epochs were shortened, and their full lengths are unknown or unequal"
        )
    return verdict


def may_end_before(run: Run, loop: LoopEnded, length: int) -> bool:
    """Whether something other than its data may end the loop within `length` iterations."""
    if not (loop.may_end_early and loop.exits_are_recorded):
        return loop.may_end_early
    exits = [
        branch
        for branch in untaken_branches(run)
        if branch.effects & Effect.EXIT and branch.first.loop == loop.loop_run.location
    ]
    return not all(is_distant_limit(branch, length) for branch in exits)


def is_distant_limit(branch: UntakenBranch, length: int) -> bool:
    """Recognize `if step >= max_steps`, where the count cannot get there in the first epoch."""
    condition = max(branch.most_held)
    pairs = [test.operands_of(condition) for test in branch.tests[0]]
    if branch.is_else or len(pairs) < 2 or any(len(pair) != 2 for pair in pairs):
        return False
    gaps = [abs(left - right) for left, right in pairs]
    return gaps[0] > length and all(earlier - later == 1 for earlier, later in pairwise(gaps))


def describe_blocking_call(rank: EventLog, loop_run: LoopRun) -> str:
    call = next(call for call in rank.events_of(Collective) if loop_run in call.iterations)
    return f"{call.name} at {format_location(call.stack[0])}"
