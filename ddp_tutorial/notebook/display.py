"""Showing source code, diffs and expected errors in a cell."""

import difflib
import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

from IPython.display import Markdown, display

from ddp_tutorial.course.export import script_parts
from ddp_tutorial.course.lessons import find_lesson
from ddp_tutorial.notebook.reports import RankError


def show_code(text: str, language: str) -> None:
    fence = "`" * (3 + text.count("```") * 3)
    display(Markdown(f"{fence}{language}\n{text.rstrip()}\n{fence}"))


def show_source(*objects: Any) -> None:
    show_code("\n\n".join(inspect.getsource(inspect.unwrap(obj)) for obj in objects), "python")


def show_diff(old_lesson: str, new_lesson: str) -> str:
    """Show, and return, what changes from one lesson's script to another's, imports aside."""
    paths = [find_lesson(old_lesson), find_lesson(new_lesson)]
    old, new = (script_parts(path)[1].splitlines() for path in paths)
    old_name, new_name = (f"{path.stem}.py" for path in paths)
    diff = "\n".join(difflib.unified_diff(old, new, old_name, new_name, n=2, lineterm=""))
    show_code(diff, "diff")
    return diff


@contextmanager
def expect(kind: type[Exception], *, brief: bool = False) -> Iterator[SimpleNamespace]:
    """Print the error that the block must raise, and keep it as `.error`.

    `brief` leaves out a rank's traceback.
    """
    caught = SimpleNamespace(error=None)
    try:
        yield caught
    except kind as error:
        caught.error = error
        if brief and isinstance(error, RankError):
            print(f"RankError: rank {error.rank} failed first.\n{error.summary}")
        else:
            print(f"{type(error).__name__}: {error}")
    else:
        raise AssertionError(f"Expected a {kind.__name__}, but nothing went wrong.")
