"""The three results of a rule, and formatting helpers for the rules' messages."""

import linecache
import os
from collections.abc import Iterable
from dataclasses import dataclass

from ddp_tutorial.checking.events import Location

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


def format_ranks(ranks: Iterable[int]) -> str:
    *others, last = map(str, sorted(ranks))
    return f"ranks {', '.join(others)} and {last}" if others else f"rank {last}"


def capitalize_first(text: str) -> str:
    return text[:1].upper() + text[1:]


def pluralize(count: int, noun: str, plural: str = "") -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def display_path(file: str) -> str:
    """Return a relative path if the file is under the current folder."""
    relative = os.path.relpath(file)
    return file if relative.startswith(os.pardir) else relative


def format_location(location: Location) -> str:
    return f"{display_path(location.file)}:{location.line}"


def called_from(callers: Iterable[Location]) -> str:
    """A sentence to append to the evidence, because a save is often inside a helper function."""
    places = ", which is called from ".join(map(format_location, callers))
    return f" The save is called from {places}." if places else ""


def source_line(location: Location) -> str:
    linecache.checkcache(location.file)  # In a notebook, the file changes between checks.
    return linecache.getline(*location).strip()
