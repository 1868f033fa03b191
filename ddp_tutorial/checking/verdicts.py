"""The three results of a rule, and formatting helpers for the rules' messages."""

from collections.abc import Iterable
from dataclasses import dataclass

from ddp_tutorial.instrumenting.wording import Location, format_location

FAULT, WARNING = "fault", "warning"


@dataclass
class Finding:
    severity: str
    location: Location
    evidence: str
    fix: str


@dataclass
class Passed:
    pass


@dataclass
class NotChecked:
    reason: str


Verdict = Finding | Passed | NotChecked


def called_from(callers: Iterable[Location]) -> str:
    """A sentence to append to the evidence, because a save is often inside a helper function."""
    places = ", which is called from ".join(map(format_location, callers))
    return f" The save is called from {places}." if places else ""
