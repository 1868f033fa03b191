"""An evaluation is split over the ranks, and its results are never combined."""

from itertools import takewhile
from typing import Any

from ddp_tutorial.checking.evaluations import (
    events_after,
    has_unrecorded_communication,
    is_split,
    may_combine,
    until_next_step,
)
from ddp_tutorial.checking.event_logs import EventLog
from ddp_tutorial.checking.events import (
    CheckpointSaved,
    Collective,
    DataShared,
    LoaderPass,
    MetricComputed,
)
from ddp_tutorial.checking.run import Run
from ddp_tutorial.checking.verdicts import WARNING, Finding, NotChecked, Passed, Verdict

LESSON = "04"
FIX = (
    "All-reduce the metric's sum and the sample count after the loop, and then divide. In "
    "Lightning, log with sync_dist=True. In Accelerate, use gather_for_metrics."
)


def check(run: Run) -> Verdict:
    by_loader: dict[object, list[tuple[LoaderPass, ...]]] = {}
    for passes in run.evaluations:
        key = passes[0].location, passes[0].created_at, passes[0].fingerprint
        by_loader.setdefault(key, []).append(passes)
    verdicts = [
        check_loader(run, evaluations)
        for evaluations in by_loader.values()
        if is_split(run, evaluations[-1])
    ]
    verdicts.sort(key=lambda verdict: [Finding, NotChecked, Passed].index(type(verdict)))
    if not verdicts:
        return NotChecked("no evaluation was split across the ranks by a DataLoader")
    return verdicts[0]


def check_loader(run: Run, evaluations: list[tuple[LoaderPass, ...]]) -> Verdict:
    """Judge the last evaluation, after which the fewest unrelated collectives follow."""
    rank, first, last = run.ranks[0], evaluations[0][0], evaluations[-1][0]
    for passes in evaluations:
        at_once = until_next_step(events_after(rank, passes[0]))
        if any(not call.in_forward for call in combining_calls(rank, first, at_once)):
            return Passed()
    if combining_calls(rank, first, events_after(rank, last)) or has_unrecorded_communication(run):
        return NotChecked("the ranks communicate in ways that may combine their evaluations")
    for other, loader_pass in zip(run.ranks, evaluations[-1]):
        if means := other_means(other, loader_pass):
            return NotChecked(f"the ranks' evaluations may be combined through {means}")
    if not run.all_ranks_succeeded:
        return NotChecked("the script did not reach its end, where it may combine its evaluations")
    if not metrics_of(rank, last):
        return NotChecked("the ranks run the model on their own samples, but no metric was seen")
    if any(
        epoch[0].fingerprint == last.fingerprint and overlap(epoch, last) for epoch in run.epochs
    ):
        return NotChecked("the ranks evaluate their training samples, perhaps for their own use")
    evidence = (
        f"Each of the {run.world_size} ranks evaluates its own share of the dataset, and no "
        "all-reduce or gather follows. So each rank's metric covers only that share, and it "
        "changes with the number of GPUs."
    )
    return Finding(WARNING, last.location, evidence, FIX)


def overlap(epoch: tuple[LoaderPass, ...], evaluation: LoaderPass) -> bool:
    trained = {index for each in epoch if each.indices is not None for index in each.indices}
    return evaluation.indices is not None and not trained.isdisjoint(evaluation.indices)


def combining_calls(rank: EventLog, first: LoaderPass, events: list[Any]) -> list[Collective]:
    """Leave out the calls that training made before any evaluation, such as to log its loss."""
    earlier = list(takewhile(lambda event: event is not first, rank.events))
    usual = {(call.stack, call.contents) for call in filter(may_combine, earlier) if call.contents}
    return [
        call
        for call in filter(may_combine, events)
        # Inside a library, one line of the user's code makes all the calls.
        if (call.stack, call.contents) not in usual or call.stack[0] == first.location
    ]


def other_means(rank: EventLog, loader_pass: LoaderPass) -> str | None:
    """Return how this rank may have passed on its results. Rank 0 writes files in any case."""
    means = ["a file" for metric in metrics_of(rank, loader_pass) if metric.has_open_file]
    for event in events_after(rank, loader_pass):
        if isinstance(event, DataShared | CheckpointSaved):
            means.append(event.means if isinstance(event, DataShared) else "a file")
    return next((each for each in means if rank.rank or each != "a file"), None)


def metrics_of(rank: EventLog, loader_pass: LoaderPass) -> list[MetricComputed]:
    events = until_next_step(events_after(rank, loader_pass))
    return [
        event
        for event in takewhile(lambda event: not isinstance(event, LoaderPass), events)
        if isinstance(event, MetricComputed) and event.loader_pass in (loader_pass.number, None)
    ]
