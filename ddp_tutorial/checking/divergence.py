"""Finds the first collective call on which the ranks disagree."""

from dataclasses import dataclass
from itertools import zip_longest

from ddp_tutorial.checking.event_logs import EventLog
from ddp_tutorial.checking.events import Collective


@dataclass
class Divergence:
    index: int
    # Each rank's call at that index, or None if the rank finished without making one.
    calls: dict[int, Collective | None]


def find_divergence(ranks: list[EventLog]) -> Divergence | None:
    """Return the first mismatch. A rank that is only behind, or that crashed, does not count."""
    if any(rank.note("Join") or rank.note("too many collectives") for rank in ranks):
        return None  # Under Join, a finished rank makes extra calls to match its peers.
    for index, calls in enumerate(zip_longest(*(rank.events_of(Collective) for rank in ranks))):
        known = {rank.rank: call for rank, call in zip(ranks, calls) if call or rank.succeeded}
        if len({call and (call.name, call.contents) for call in known.values()}) > 1:
            return Divergence(index, known)
    return None
