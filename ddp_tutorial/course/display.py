"""Display source code, diffs and expected errors in a notebook cell."""

import ast
import difflib
import html
import inspect
import re
from collections.abc import Iterator, Sequence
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
from ddp_tutorial.errors import UsageError
from ddp_tutorial.launching.reports import RankError

# Translucent backgrounds with no text colour are readable in both light and dark themes.
DIFF_STYLES = {
    "+": "background-color: rgba(0, 158, 115, 0.25)",
    "-": "background-color: rgba(213, 94, 0, 0.25)",
    "@": "opacity: 0.6",
}


def show_code(text: str, language: str) -> None:
    display(Markdown(fenced(text, language)))


def show_source(*objects: Any) -> None:
    show_code("\n\n".join(inspect.getsource(inspect.unwrap(obj)) for obj in objects), "python")


def show_diff(old: str, new: str, *, functions: Sequence[str] = ()) -> str:
    """Display and return the diff of two scripts, ignoring their docstrings and imports.

    Each script is a file path, a template name, or a lesson number for that lesson's script.
    `functions` limits the diff to the top-level functions and classes with those names.
    """
    old_name, old_lines = script_body(old)
    new_name, new_lines = script_body(new)
    if functions:
        old_code = top_level_definitions(old_lines)
        new_code = top_level_definitions(new_lines)
        for name in functions:
            if name not in old_code and name not in new_code:
                raise UsageError(f"Neither {old_name} nor {new_name} defines `{name}`.")
        old_lines = [line for name in functions for line in old_code.get(name, [])]
        new_lines = [line for name in functions for line in new_code.get(name, [])]
    lines = list(difflib.unified_diff(old_lines, new_lines, old_name, new_name, n=2, lineterm=""))
    rows = [
        f'<div style="{DIFF_STYLES.get(line[0], "")}">{html.escape(line)}</div>' for line in lines
    ]
    diff = "\n".join(lines)
    # JupyterLab displays the HTML. The book and the slides highlight the Markdown themselves.
    mime_bundle = {
        "text/html": f"<pre>{''.join(rows)}</pre>",
        "text/markdown": fenced(diff, "diff"),
        "text/plain": diff,
    }
    display(mime_bundle, raw=True)
    return diff


def script_body(which: str) -> tuple[str, list[str]]:
    """The script's file name, and its lines after the docstring and imports."""
    if not str(which).endswith(".py"):
        lesson = find_lesson(which)
        return f"{lesson.stem}.py", script_parts(lesson)[1].splitlines()
    path = Path(which) if Path(which).is_file() else template_path(which)
    body = split_imports(path.read_text(encoding="utf-8"))[1]
    return path.name, re.sub(r'\A""".*?"""\s*', "", body, flags=re.DOTALL).splitlines()


def top_level_definitions(lines: list[str]) -> dict[str, list[str]]:
    """The lines of each function and class, with its decorators and a blank line after it."""
    definitions = {}
    for node in ast.parse("\n".join(lines)).body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            first = node.decorator_list[0].lineno if node.decorator_list else node.lineno
            definitions[node.name] = [*lines[first - 1 : node.end_lineno], ""]
    return definitions


@contextmanager
def expect(kind: type[Exception], *, brief: bool = False) -> Iterator[SimpleNamespace]:
    """Require the block to raise `kind`. The error is printed, and stored as `.error`.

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
