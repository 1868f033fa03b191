"""Exercises that check themselves. Each lesson's judges are in a module named after it."""

import importlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ddp_tutorial.errors import UsageError
from ddp_tutorial.notebook.reports import HangError, RankError

LESSON_OF = {"average_gradients": "lesson03"}
MARKS = {"passed": "✅ Passed.", "not yet": "⏳ Not yet.", "wrong": "❌ Not quite."}


class Wrong(Exception):
    """Raised by a judge, with what the learner's result means."""


@dataclass(frozen=True, repr=False)
class Verdict:
    status: str
    message: str

    def __repr__(self) -> str:
        return f"{MARKS[self.status]} {self.message}"


def check(exercise: str, answer: Any) -> Verdict:
    """Judge an answer on real ranks. Whatever the answer does, the notebook carries on."""
    if exercise not in LESSON_OF:
        raise UsageError(f"There is no exercise {exercise!r}. Use one of {', '.join(LESSON_OF)}.")
    judges = importlib.import_module(f"{__name__}.{LESSON_OF[exercise]}")
    judge: Callable[[Any], str] = getattr(judges, exercise)
    try:
        return Verdict("passed", judge(answer))
    except Wrong as wrong:
        return Verdict("wrong", str(wrong))
    except UsageError as error:
        return Verdict("wrong", str(error))
    except HangError as hang:
        return Verdict("wrong", f"Every rank must make the same collective calls, but {hang}")
    except RankError as error:
        if error.summary.startswith("NotImplementedError"):
            return Verdict("not yet", "Fill in the cell above, run it, and run this one again.")
        return Verdict("wrong", f"Your code did not finish: {error}")
