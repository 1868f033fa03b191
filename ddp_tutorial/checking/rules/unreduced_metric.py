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
    split_evaluations,
    until_next_step,
)
from ddp_tutorial.checking.event_logs import EventLog
from ddp_tutorial.checking.events import Collective, LoaderPass
from ddp_tutorial.checking.run import Run
from ddp_tutorial.checking.verdicts import WARNING, Finding, NotChecked, Passed, Verdict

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
            return Passed()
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


def is_trained_on(run: Run, evaluation: LoaderPass) -> bool:
    if not run.epochs or evaluation.indices is None:
        return False
    return any(
        each.fingerprint == evaluation.fingerprint
        and each.indices is not None
        and np.isin(evaluation.indices, each.indices).any()
        for each in run.epochs[0]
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
