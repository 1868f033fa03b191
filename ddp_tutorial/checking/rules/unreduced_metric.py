"""An evaluation is split over the ranks, and its results are never combined."""

from collections import defaultdict
from collections.abc import Hashable
from itertools import takewhile
from typing import Any

import numpy as np

from ddp_tutorial.checking.evaluations import (
    SplitEvaluation,
    Start,
    events_after,
    has_unrecorded_communication,
    may_combine,
    metrics_of,
    other_means,
    samples_of,
    split_evaluations,
    until_next_step,
)
from ddp_tutorial.checking.event_logs import EventLog
from ddp_tutorial.checking.events import (
    Collective,
    LoaderPass,
    MetricComputed,
    MetricsCounted,
    ReducedValues,
)
from ddp_tutorial.checking.run import Run
from ddp_tutorial.checking.verdicts import WARNING, Finding, NotChecked, Passed, Verdict
from ddp_tutorial.instrumenting.wording import format_location

LESSON = "04"
FIX = (
    "All-reduce the metric's sum and the sample count after the loop, and then divide. In "
    "Lightning, log with sync_dist=True. In Accelerate, use gather_for_metrics."
)


def check(run: Run) -> Verdict:
    by_data: dict[Hashable, list[SplitEvaluation]] = defaultdict(list)
    for evaluation in split_evaluations(run):
        by_data[evaluation.data].append(evaluation)
    verdicts = [check_repeated(run, evaluations) for evaluations in by_data.values()]
    verdicts.sort(key=lambda verdict: [Finding, NotChecked, Passed].index(type(verdict)))
    if not verdicts:
        return NotChecked("no evaluation was seen to be split across the ranks")
    return verdicts[0]


def check_repeated(run: Run, evaluations: list[SplitEvaluation]) -> Verdict:
    """A finding rests on the last evaluation, after which the fewest unrelated calls follow."""
    rank, first, last = run.ranks[0], evaluations[0].starts[0], evaluations[-1].starts[0]
    for evaluation in evaluations:
        at_once = until_next_step(events_after(rank, evaluation.starts[0]))
        if any(not call.in_forward for call in combining_calls(rank, first, at_once)):
            return check_coverage(run, evaluation, at_once)
    if combining_calls(rank, first, events_after(rank, last)) or has_unrecorded_communication(run):
        return NotChecked("the ranks communicate in ways that may combine their evaluations")
    if means := other_means(run, evaluations[-1]):
        return NotChecked(f"the ranks' evaluations may be combined through {means}")
    if not run.all_ranks_succeeded:
        return NotChecked("the script did not reach its end, where it may combine its evaluations")
    if not metrics_of(rank, last):
        return NotChecked("the ranks run the model on their own samples, but no metric was seen")
    if isinstance(last, LoaderPass) and is_trained_on(run, last):
        return NotChecked("the ranks evaluate their training samples, perhaps for their own use")
    evidence = (
        f"Each of the {run.world_size} ranks evaluates its own share of the dataset, and no "
        "all-reduce or gather follows. So each rank's metric covers only that share, and it "
        "changes with the number of GPUs."
    )
    return Finding(WARNING, last.location, evidence, FIX)


def check_coverage(run: Run, evaluation: SplitEvaluation, events: list[Any]) -> Verdict:
    """Too few values prove no mistake: the script may add its metrics up, or discard one."""
    if any(not call.contents for call in filter(may_combine, events)):
        return Passed()  # A gather may hold any number of results.
    by_batch: list[list[float]] = [[]]  # The script may all-reduce after every batch.
    computed, unseen, has_reduced = 0, 0, False
    for event in events:
        if isinstance(event, MetricComputed) and event.loader_pass is not None:
            by_batch.append([])
        elif isinstance(event, MetricsCounted) and not (has_reduced and event.loader_pass is None):
            computed = max(computed, event.count)
        elif isinstance(event, ReducedValues):
            by_batch[-1] += event.values
            unseen -= 1
        elif may_combine(event):
            has_reduced = True
            unseen += 1
    samples = count_samples(run, evaluation)  # It is often all-reduced too, and is no metric.
    reduced = max(len(values) - (samples in values) for values in by_batch)
    if unseen > 0 or reduced >= computed:  # A large tensor's values are not recorded.
        return Passed()
    return NotChecked(
        f"the evaluation at {format_location(evaluation.starts[0].location)} computes {computed} "
        f"numbers from a batch but all-reduces only {reduced}, so a metric may be left out"
    )


def count_samples(run: Run, evaluation: SplitEvaluation) -> int | None:
    pairs = zip(run.ranks, evaluation.starts)
    shares = [samples_of(rank, start) for rank, start in pairs if isinstance(start, LoaderPass)]
    return sum(map(len, shares)) or None


def is_trained_on(run: Run, evaluation: LoaderPass) -> bool:
    """Look at rank 0 alone: the others hold its test samples if each made its own random split."""
    if evaluation.indices is None:
        return False
    return any(
        each.fingerprint == evaluation.fingerprint
        and each.indices is not None
        and np.isin(evaluation.indices, each.indices).any()
        for each in (passes[0] for passes in run.epochs)
    )


def combining_calls(rank: EventLog, first: Start, events: list[Any]) -> list[Collective]:
    """Leave out the calls that training made before any evaluation, such as to log its loss."""
    earlier = takewhile(lambda event: event is not first, rank.events)
    usual = {(call.stack, call.contents) for call in filter(may_combine, earlier) if call.contents}
    return [
        call
        for call in filter(may_combine, events)
        # Inside a library, one line of the user's code makes all the calls.
        if (call.stack, call.contents) not in usual or call.stack[0] == first.location
    ]
