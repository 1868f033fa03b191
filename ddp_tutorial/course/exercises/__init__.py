"""Exercises that check themselves. The judges are in one module for each part of the course."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ddp_tutorial.course.exercises import (
    capstone,
    clusters,
    core,
    job_file,
    mastery,
    nodes,
    own_ddp,
    own_work,
    real_jobs,
    replicas,
    ring,
)
from ddp_tutorial.course.exercises.grading import GRADERS, NotYet, Wrong
from ddp_tutorial.errors import UsageError
from ddp_tutorial.launching.reports import HangError, RankError

__all__ = ["check"]
# Importing one registers its judges.
PARTS = (
    core,
    ring,
    replicas,
    nodes,
    real_jobs,
    clusters,
    job_file,
    mastery,
    own_ddp,
    own_work,
    capstone,
)
MARKS = {"passed": "✓ Passed.", "not yet": "○ Not yet.", "wrong": "✗ Not quite."}
FILL_IT_IN = "Fill in the cell above, run it, and run this one again."
# In a traceback or a rank's stack: a line that names a judge's file, and the code quoted below it.
JUDGES_FRAME = re.compile(
    rf'^  (File ")?{re.escape(str(Path(__file__).parent))}.*\n(    .*\n)*', re.MULTILINE
)


@dataclass(frozen=True, repr=False)
class Verdict:
    status: str
    message: str

    def __repr__(self) -> str:
        return f"{MARKS[self.status]} {self.message}"


def check(exercise: str, answer: Any) -> Verdict:
    """Judge an answer on real ranks. Whatever the answer does, the notebook carries on."""
    if exercise not in GRADERS:
        raise UsageError(f"There is no exercise {exercise!r}. Use one of {', '.join(GRADERS)}.")
    if answer is None:
        return Verdict("not yet", FILL_IT_IN)
    try:
        return Verdict("passed", GRADERS[exercise](answer))
    except NotYet as untouched:
        return Verdict("not yet", str(untouched))
    except (Wrong, UsageError) as wrong:
        return Verdict("wrong", str(wrong))
    except HangError as hang:
        return Verdict("wrong", explain_hang(hang))
    except RankError as error:
        # A stub's has no message. torch raises the same class, with one, for an unsupported dtype.
        if error.summary == "NotImplementedError":
            return Verdict("not yet", FILL_IT_IN)
        return Verdict("wrong", explain_failure(error))


def explain_hang(hang: HangError) -> str:
    # The last paragraph is advice about launch's timeout, which the learner cannot set here.
    standings, _, _ = JUDGES_FRAME.sub("", str(hang)).rpartition("\n\n")
    return (
        f"Your code never finished, so it was cut off: {standings}\n\n"
        "Look for a loop that never ends, or a rank that waits for a call that no other makes: "
        "every recv needs a send, every isend a wait(), and every collective all the ranks, "
        "with tensors of one shape. If the machine was only very busy, run this cell again."
    )


def explain_failure(error: RankError) -> str:
    if "SIGABRT" in error.summary:
        return (
            f"Rank {error.rank} was aborted. gloo does that when a tensor arrives that is too "
            "large for its buffer. Do both ends of each call have the same shape and dtype?"
        )
    return f"Your code failed: {JUDGES_FRAME.sub('', str(error))}"
