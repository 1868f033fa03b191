"""Finds the evaluations that are split over the ranks, and what may have combined their results."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

import numpy as np

from ddp_tutorial.checking.event_logs import EventLog
from ddp_tutorial.checking.events import (
    CheckpointSaved,
    Collective,
    DataShared,
    LoaderPass,
    MetricComputed,
    RandomFetch,
    SliceEvaluated,
    Step,
)
from ddp_tutorial.checking.run import Run, end_of_pass

# These notes mean that the ranks can communicate in ways that are not recorded.
UNRECORDED_COMMUNICATION = (
    "subgroups",
    "point to point",
    "too many collectives",
    "too many metrics",
)

Start = LoaderPass | SliceEvaluated


@dataclass
class SplitEvaluation:
    data: Hashable  # It is the same each time that the script repeats this evaluation.
    starts: tuple[Start, ...]  # Each rank's first event.


def has_unrecorded_communication(run: Run) -> bool:
    return any(map(run.noted, UNRECORDED_COMMUNICATION))


def split_evaluations(run: Run) -> list[SplitEvaluation]:
    """Return the evaluations in which the ranks have different parts of one dataset."""
    found = list(split_tensors(run))
    for passes in run.evaluations:
        shares = [samples_of(rank, loader_pass) for rank, loader_pass in zip(run.ranks, passes)]
        is_one_dataset = len({loader_pass.fingerprint for loader_pass in passes}) == 1
        if is_one_dataset and are_parts(shares, passes[0].batch_size or 1):
            data = passes[0].location, passes[0].created_at, passes[0].fingerprint
            found.append(SplitEvaluation(data, passes))
    return found


def are_parts(shares: list[set[int]], batch_size: int = 1) -> bool:
    """Whether the sets are disjoint, apart from padding, which may fill the last batches."""
    distinct = len(set().union(*shares))
    has_only_padding = sum(map(len, shares)) < distinct + min(
        len(shares) * batch_size, distinct / 2
    )
    return all(shares) and max(map(len, shares)) < distinct and has_only_padding


def split_tensors(run: Run) -> Iterator[SplitEvaluation]:
    groups: dict[tuple, dict[int, list[SliceEvaluated]]] = defaultdict(lambda: defaultdict(list))
    for rank in run.ranks:
        for event in rank.events_of(SliceEvaluated):
            groups[event.location, event.tensor_hash, event.steps][rank.rank].append(event)
    # What runs in consecutive steps is a part of training, such as a teacher model.
    in_training = {
        key[:2] for key in groups if all((*key[:2], key[2] + n) in groups for n in (1, 2))
    }
    for key, by_rank in groups.items():
        if len(by_rank) < run.world_size or key[:2] in in_training:
            continue
        shares = [{row for event in events for row in event.rows} for events in by_rank.values()]
        rows = set().union(*shares)
        has_no_gaps = len(rows) == max(rows) - min(rows) + 1  # Unlike random windows.
        if has_no_gaps and are_parts(shares):
            yield SplitEvaluation(key[:2], tuple(events[0] for events in by_rank.values()))


def samples_of(rank: EventLog, loader_pass: LoaderPass) -> set[int]:
    """Return the pass's indices, or a stream's hashes. The set is empty if they are not known."""
    if loader_pass.indices is not None:
        is_known = loader_pass.has_all_indices and loader_pass.fingerprint is not None
        return set(np.unique(loader_pass.indices).tolist()) if is_known else set()
    end = end_of_pass(rank, loader_pass)
    is_random = any(fetch.dataset == loader_pass.dataset for fetch in rank.events_of(RandomFetch))
    return set(end.sample_hashes or []) if end and not is_random else set()


def events_after(rank: EventLog, start: object) -> list[Any]:
    index = next(index for index, event in enumerate(rank.events) if event is start)
    return rank.events[index + 1 :]


def until_next_step(events: Iterable[Any]) -> list[Any]:
    return list(takewhile(lambda event: not isinstance(event, Step), events))


def carries_data(event: object) -> bool:
    """Whether this is a collective with the script's own data, unlike a barrier or those of DDP."""
    return isinstance(event, Collective) and not (
        "barrier" in event.name or event.name.startswith("DDP")
    )


def may_combine(event: object) -> bool:
    return isinstance(event, Collective) and event.may_combine


def metrics_of(rank: EventLog, start: Start) -> list[MetricComputed]:
    """A value with gradients is a training loss, unless the evaluation's loader gave its batch."""
    events = until_next_step(events_after(rank, start))
    return [
        event
        for event in takewhile(lambda event: not isinstance(event, LoaderPass), events)
        if isinstance(event, MetricComputed)
        and (not event.requires_grad or event.loader_pass == getattr(start, "number", -1))
    ]


def other_means(run: Run, evaluation: SplitEvaluation) -> str | None:
    """Return how a rank may have passed on its results without a collective."""
    # Weights that rank 0 saves to the same file overwrite a rank's own, and so combine nothing.
    overwritten = {
        save.path
        for save in run.ranks[0].events_of(CheckpointSaved)
        if save.has_wrapper_keys is not None
    }
    for rank, start in zip(run.ranks, evaluation.starts):
        means = ["a file" for metric in metrics_of(rank, start) if metric.has_open_file]
        for event in events_after(rank, start):
            if isinstance(event, DataShared):
                means.append(event.means)
            elif isinstance(event, CheckpointSaved) and event.path not in overwritten:
                means.append("a file")
        for each in means:
            if rank.rank or each != "a file":  # Rank 0 writes files in any case.
                return each
    return None
