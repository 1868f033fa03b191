"""Feedback for an answer that crashed or hung on the ranks."""

import re
from pathlib import Path

from ddp_tutorial.launching.reports import LOST_CONNECTION, HangError, RankError

# Matches a traceback frame in this package, with the source line that is quoted below it.
GRADER_FRAME = re.compile(
    rf'^  (File ")?{re.escape(str(Path(__file__).parent))}.*\n(    .*\n)*', re.MULTILINE
)
SAME_CALLS = (
    "Every recv needs a send, and all ranks must call the same collectives in the same order, "
    "with tensors of the same shape and dtype."
)


def on_how_many(world_size: int) -> str:
    """Name the world size, which an answer may have hard-coded, unless it ran without peers."""
    return f" on {world_size} ranks" if world_size > 1 else ""


def explain_hang(hang: HangError, world_size: int) -> str:
    # Drop the last paragraph: it suggests a longer timeout, which the learner cannot set here.
    stacks, _, _ = GRADER_FRAME.sub("", str(hang)).rpartition("\n\n")
    return (
        f"Your code never finished{on_how_many(world_size)}, so it was stopped: {stacks}\n\n"
        "Look for an endless loop or a deadlock: every recv needs a send, every isend needs a "
        "wait(), and every collective must be called by all ranks with tensors of the same shape. "
        "If the machine was just very busy, run this cell again."
    )


def explain_crash(error: RankError, world_size: int) -> str:
    failed = f"Your code failed{on_how_many(world_size)}"
    if "SIGABRT" in error.summary:
        return (
            f"{failed}. Rank {error.rank} was aborted. gloo does that when it receives a tensor "
            f"that is too large for its buffer. {SAME_CALLS}"
        )
    if LOST_CONNECTION.search(error.summary):
        return (
            f"{failed}. Rank {error.rank} was still waiting for a rank that had already stopped. "
            f"{SAME_CALLS}"
        )
    return f"{failed}: {GRADER_FRAME.sub('', str(error))}"
