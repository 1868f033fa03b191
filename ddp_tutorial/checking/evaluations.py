"""Finds the evaluations that are split over the ranks, and what may have combined their results."""

from collections.abc import Iterable
from itertools import takewhile
from typing import Any

import numpy as np

from ddp_tutorial.checking.event_logs import EventLog
from ddp_tutorial.checking.events import Collective, LoaderPass, RandomFetch, Step
from ddp_tutorial.checking.run import Run, end_of_pass

# These notes mean that the ranks can communicate in ways that are not recorded.
UNRECORDED_COMMUNICATION = ("subgroups", "point to point", "too many collectives")


def has_unrecorded_communication(run: Run) -> bool:
    return any(map(run.noted, UNRECORDED_COMMUNICATION))


def is_split(run: Run, passes: tuple[LoaderPass, ...]) -> bool:
    """Whether the ranks evaluate different parts of one dataset, apart from a sampler's padding."""
    shares = [samples_of(rank, loader_pass) for rank, loader_pass in zip(run.ranks, passes)]
    if len({loader_pass.fingerprint for loader_pass in passes}) > 1 or not all(shares):
        return False
    distinct = len(set().union(*shares))
    return max(map(len, shares)) < distinct and sum(map(len, shares)) < distinct + run.world_size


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
