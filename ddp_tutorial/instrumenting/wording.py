"""How the reports of `check` and `profile` write lines of code, ranks and counts."""

import linecache
import os
import sys
import textwrap
from collections.abc import Iterable
from typing import NamedTuple

WIDTH = 96


class Location(NamedTuple):
    """A line of the user's code."""

    file: str
    line: int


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


def source_line(location: Location) -> str:
    linecache.checkcache(location.file)  # In a notebook, the file changes between checks.
    return linecache.getline(*location).strip()


def wrap(text: str, indent: str = "") -> list[str]:
    """Wrap the text, except for lines that are already indented, such as the per-rank lines."""
    lines = []
    for line in text.splitlines():
        parts = textwrap.wrap(
            line, WIDTH - len(indent), break_on_hyphens=False, break_long_words=False
        )
        lines += [line] if line.startswith(" ") or not parts else parts
    return [f"{indent}{line}".rstrip() for line in lines]


def print_report(report: object) -> None:
    try:
        print(report, flush=True)
    except BrokenPipeError:  # The reader, such as `head`, has seen enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
