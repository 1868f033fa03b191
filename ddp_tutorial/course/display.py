"""Showing source code, diffs and expected errors in a cell."""

import difflib
import html
import inspect
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from IPython.display import Markdown, display

from ddp_tutorial.course.book.markup import fenced
from ddp_tutorial.course.export import script_parts
from ddp_tutorial.course.kernel_templates import template_path
from ddp_tutorial.course.lessons import find_lesson
from ddp_tutorial.course.source import split_imports
from ddp_tutorial.launching.reports import RankError

# Tints over the theme's own background, under its own ink, so that they suit light and dark.
DIFF_STYLES = {
    "+": "background-color: rgba(0, 158, 115, 0.25)",
    "-": "background-color: rgba(213, 94, 0, 0.25)",
    "@": "opacity: 0.6",
}


def show_code(text: str, language: str) -> None:
    display(Markdown(fenced(text, language)))


def show_source(*objects: Any) -> None:
    show_code("\n\n".join(inspect.getsource(inspect.unwrap(obj)) for obj in objects), "python")


def show_diff(old: str, new: str) -> str:
    """Show, and return, what changes from one script to another, headers and imports aside.

    Each is a file's path, a template's name, or a lesson's number for its ready-made script.
    """
    old_name, old_lines = script_body(old)
    new_name, new_lines = script_body(new)
    lines = list(difflib.unified_diff(old_lines, new_lines, old_name, new_name, n=2, lineterm=""))
    rows = [
        f'<div style="{DIFF_STYLES.get(line[0], "")}">{html.escape(line)}</div>' for line in lines
    ]
    diff = "\n".join(lines)
    # JupyterLab takes the HTML. The book and the slides colour the Markdown in their own way.
    forms = {"text/html": f"<pre>{''.join(rows)}</pre>", "text/markdown": fenced(diff, "diff")}
    display(forms | {"text/plain": diff}, raw=True)
    return diff


def script_body(which: str) -> tuple[str, list[str]]:
    if not str(which).endswith(".py"):
        lesson = find_lesson(which)
        return f"{lesson.stem}.py", script_parts(lesson)[1].splitlines()
    path = Path(which) if Path(which).is_file() else template_path(which)
    body = split_imports(path.read_text(encoding="utf-8"))[1]
    return path.name, re.sub(r'\A""".*?"""\s*', "", body, flags=re.DOTALL).splitlines()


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
