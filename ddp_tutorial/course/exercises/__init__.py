"""Self-checking exercises. Each module holds the graders for one part of the course."""

import importlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ddp_tutorial.course.exercises.grading import FILL_IT_IN, GRADERS, NotYet, Wrong
from ddp_tutorial.errors import UsageError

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
