"""Expanding brace patterns such as `a-{0..9}.tar`, and suggesting one for each split."""

import os
import re
from collections.abc import Collection, Iterator

from braceexpand import braceexpand

from ddp_tutorial.data.shards.locations import Location
from ddp_tutorial.errors import UsageError

MAX_SHARDS = 1_000_000
MAX_NAMES_SHOWN = 20
# Either a range, {first..last} or {first..last..step}, or a single brace or comma.
BRACE_TOKEN = r"\{(-?\d+|[A-Za-z])\.\.(-?\d+|[A-Za-z])(?:\.\.-?(\d+))?\}|[{},]"
HELD_OUT_WORDS = {"val", "valid", "validation", "dev", "eval", "test", "testing"}


def count_names(pattern: Location) -> int:
    """Count a pattern's names without expanding it: braceexpand builds every range in memory."""
    groups = [[1]]  # For each open brace, the number of names that each alternative gives.
    for token in re.finditer(BRACE_TOKEN, pattern.address):
        if token[0] == "{":
            groups.append([1])
        elif token[0] == "}":
            group_size = sum(groups.pop())
            groups[-1][-1] *= group_size
        elif token[0] != ",":
            first, last = (ord(end) if end.isalpha() else int(end) for end in token.group(1, 2))
            step = max(int(token[3] or 1), 1)
            groups[-1][-1] *= abs(last - first) // step + 1
        elif len(groups) > 1:  # A comma outside braces is an ordinary character.
            groups[-1].append(1)
    if len(groups) > 1:
        raise ValueError("a brace is not closed")
    return groups[0][0]


def expand_pattern(pattern: Location) -> Iterator[Location]:
    if os.path.exists(pattern.address):  # A real file name may contain braces.
        return iter([pattern])
    try:
        if count_names(pattern) <= MAX_SHARDS:
            return map(pattern.with_address, braceexpand(pattern.address, escape=False))
    except (ValueError, IndexError, RecursionError):
        raise UsageError(
            f"The braces in {pattern} are unbalanced. Write a pattern like a-{{0..9}}.tar."
        ) from None
    raise UsageError(
        f"{pattern} expands to more than {MAX_SHARDS} shards, the limit. Check its range."
    )


def pattern_for(names: Collection[str]) -> str:
    """Return a brace pattern for these names. A long, irregular list is abbreviated."""
    if len(names) == 1:
        return min(names)
    prefix = os.path.commonprefix(list(names)).rstrip("0123456789")
    tails = [name.removeprefix(prefix) for name in names]
    suffix = os.path.commonprefix([tail[::-1] for tail in tails])[::-1].lstrip("0123456789")
    middles = [tail.removesuffix(suffix) for tail in tails]
    middles.sort(key=lambda text: (len(text), text))
    if all(middle.isdecimal() for middle in middles):
        first = int(middles[0])
        width = len(middles[0])
        if middles == [f"{number:0{width}d}" for number in range(first, first + len(middles))]:
            return f"{prefix}{{{middles[0]}..{middles[-1]}}}{suffix}"
    if len(middles) > MAX_NAMES_SHOWN:
        middles = [*middles[:3], "...", middles[-1]]
    return f"{prefix}{{{','.join(middles)}}}{suffix}"


def splits_by_name(names: Collection[str]) -> list[list[str]]:
    """Group file names by the words in them that mark held-out data, such as `val` or `test`."""
    splits: dict[frozenset[str], list[str]] = {}
    for name in sorted(names):
        words = HELD_OUT_WORDS.intersection(re.findall("[a-z]+", name.lower()))
        splits.setdefault(frozenset(words), []).append(name)
    return list(splits.values())


def reject_mixed_splits(folder: Location, splits: list[list[str]]) -> None:
    if len(splits) > 1:
        patterns = " or ".join(f"'{folder}{pattern_for(names)}'" for names in splits)
        raise UsageError(
            f"{folder} mixes splits, so training would see test data. Choose one: {patterns}."
        )
