"""Self-checking exercises. Each module holds the graders for one part of the course."""

import importlib
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ddp_tutorial.course.exercises.grading import GRADERS, NotYet, Wrong
from ddp_tutorial.errors import UsageError
from ddp_tutorial.launching.reports import HangError, RankError

__all__ = ["check"]
GRADER_MODULES = (
    "core",
    "ring",
    "replicas",
    "nodes",
    "real_jobs",
    "clusters",
    "job_file",
    "mastery",
    "own_ddp",
    "own_work",
    "fine_tuning",
    "capstone",
)
STATUS_LABELS = {"passed": "✓ Passed.", "not yet": "○ Not yet.", "wrong": "✗ Not quite."}
FILL_IT_IN = "Fill in the cell above, run it, and run this one again."
# Matches a traceback frame in this package, with the source line that is quoted below it.
GRADER_FRAME = re.compile(
    rf'^  (File ")?{re.escape(str(Path(__file__).parent))}.*\n(    .*\n)*', re.MULTILINE
)


@dataclass(frozen=True, repr=False)
class Verdict:
    status: str
    message: str

    def __repr__(self) -> str:
        return f"{STATUS_LABELS[self.status]} {self.message}"


def load_graders() -> dict[str, Callable[[Any], str]]:
    """Import the modules that register the graders.

    Every rank that a grader starts imports this package too, but needs at most one of them.
    """
    for module in GRADER_MODULES:
        importlib.import_module(f"{__name__}.{module}")
    return GRADERS


def check(exercise: str, answer: Any) -> Verdict:
    """Grade an answer on real ranks. An answer that raises or hangs does not stop the notebook."""
    graders = load_graders()
    if exercise not in graders:
        raise UsageError(f"There is no exercise {exercise!r}. Use one of {', '.join(graders)}.")
    if answer is None:
        return Verdict("not yet", FILL_IT_IN)
    try:
        return Verdict("passed", graders[exercise](answer))
    except NotYet as unfinished:
        return Verdict("not yet", str(unfinished))
    except (Wrong, UsageError) as wrong:
        return Verdict("wrong", str(wrong))
    except HangError as hang:
        return Verdict("wrong", explain_hang(hang))
    except RankError as error:
        # A stub raises NotImplementedError with no message. torch raises it with one, for
        # example for an unsupported dtype, and that is a real failure.
        if error.summary == "NotImplementedError":
            return Verdict("not yet", FILL_IT_IN)
        return Verdict("wrong", explain_failure(error))


def explain_hang(hang: HangError) -> str:
    # Drop the last paragraph: it suggests a longer timeout, which the learner cannot set here.
    stacks, _, _ = GRADER_FRAME.sub("", str(hang)).rpartition("\n\n")
    return (
        f"Your code never finished, so it was stopped: {stacks}\n\n"
        "Look for an endless loop or a deadlock: every recv needs a send, every isend needs a "
        "wait(), and every collective must be called by all ranks with tensors of the same shape. "
        "If the machine was just very busy, run this cell again."
    )


def explain_failure(error: RankError) -> str:
    if "SIGABRT" in error.summary:
        return (
            f"Rank {error.rank} was aborted. gloo does that when it receives a tensor that is too "
            "large for its buffer. Do the sender and the receiver use the same shape and dtype?"
        )
    return f"Your code failed: {GRADER_FRAME.sub('', str(error))}"
