"""Join a lesson's numbered cells into a template, which is a script in plain PyTorch."""

import ast
import builtins
import re
import symtable
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from ddp_tutorial.course.lessons import all_lessons, lessons_in, packaged_course, read_cells
from ddp_tutorial.course.outlines import MAIN_GUARD, Outline, arrange, read_outline
from ddp_tutorial.course.source import globals_used
from ddp_tutorial.errors import UsageError

PART_LABEL = re.compile(r"^[ \t]*# (\w+\.py), part (\d+) of (\d+).*\n?", re.MULTILINE)
# These cell magics run the rest of the cell as usual, so its definitions take effect.
WRAPPING_MAGICS = re.compile(r"\A(\s*%%(time|capture|prun)\b.*\n)+")


class Part(NamedTuple):
    template: str
    number: int
    total: int
    code: str


def read_part(cell: str) -> Part | None:
    """The part that a cell holds, if it has a line like `# train_ddp.py, part 2 of 9`."""
    label = PART_LABEL.search(cell)
    if not label:
        return None
    above = WRAPPING_MAGICS.sub("", cell[: label.start()])
    code = above + cell[label.end() :]
    return Part(label[1], int(label[2]), int(label[3]), code.strip())


def latest_parts(name: str, cells: Sequence[str]) -> dict[int, Part]:
    """The template's parts by number. If a number occurs twice, the later cell wins."""
    parts = filter(None, map(read_part, cells))
    return {part.number: part for part in parts if part.template == name}


def code_cells(lesson: Path) -> list[str]:
    return [cell["source"] for cell in read_cells(lesson) if cell["type"] == "code"]


def saved_parts(lesson: Path) -> list[Part]:
    return [part for part in map(read_part, code_cells(lesson)) if part]


def templates_in(lesson: Path) -> dict[str, str]:
    """The text of each template that the saved notebook builds, by file name."""
    names = sorted({part.template for part in saved_parts(lesson)})
    cells = code_cells(lesson)
    if_missing = f"is not in {lesson.name}"
    return {name: join_parts(name, cells, if_missing, saved_template) for name in names}


def saved_template(name: str) -> str:
    """The template as the course's own lesson builds it, and not as a copy of that lesson does."""
    course_lessons = {lesson.name for lesson in lessons_in(packaged_course())}
    for lesson in all_lessons():
        builds_it = lesson.name in course_lessons and any(
            part.template == name for part in saved_parts(lesson)
        )
        if builds_it:
            return templates_in(lesson)[name]
    raise UsageError(f"No lesson builds {name}. Run `ddp-tutorial init .` to restore the lessons.")


def last_outline(name: str, cells: Sequence[str]) -> Outline | None:
    outlines = filter(None, map(read_outline, reversed(cells)))
    return next((outline for outline in outlines if outline.name == name), None)


def join_parts(
    name: str, cells: Sequence[str], if_missing: str, read_template: Callable[[str], str]
) -> str:
    """Join the parts in the order of their outline or, without one, of their numbers.

    `if_missing` completes the error message "Part 2 of NAME ...". `read_template` returns the
    template that the outline is based on.
    """
    latest = latest_parts(name, cells)
    total = max((max(part.number, part.total) for part in latest.values()), default=1)
    for number in range(1, total + 1):
        if number not in latest:
            raise UsageError(
                f"Part {number} of {name} {if_missing}. "
                f"Its cell begins with `# {name}, part {number} of`."
            )
        check_syntax(latest[number])
    codes = [latest[number].code for number in range(1, total + 1)]
    if outline := last_outline(name, cells):
        text = arrange(outline, codes, read_template(outline.based_on) if outline.based_on else "")
    else:
        text = "\n\n\n".join([*codes, MAIN_GUARD])
    if missing := undefined_names(text):
        raise UsageError(
            f"{name} uses `{missing[0]}`, which none of its parts defines or imports. "
            f"Import it in part 1, or define it in a cell that begins with `# {name}, part`."
        )
    return text


def check_syntax(part: Part) -> None:
    try:
        compile(part.code, part.template, "exec")
    except SyntaxError as error:
        raise UsageError(
            f"Part {part.number} of {part.template} is not plain Python ({error.msg}). "
            "Fix it, or move ! and % commands to another cell."
        ) from None


def undefined_names(script: str) -> list[str]:
    """The global names that the script uses but never defines or imports."""
    nodes = list(ast.walk(ast.parse(script)))
    if any(isinstance(node, ast.alias) and node.name == "*" for node in nodes):
        return []  # A star import could define any name.
    symbols = symtable.symtable(script, "script", "exec").get_symbols()
    known = {"__file__", *vars(builtins)}
    for symbol in symbols:
        if symbol.is_assigned() or symbol.is_imported():
            known.add(symbol.get_name())
    for node in nodes:
        if isinstance(node, ast.Global):
            known.update(node.names)
    return [name for name in globals_used(script) if name not in known]
