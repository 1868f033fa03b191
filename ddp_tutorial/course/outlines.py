"""Arrange a template's definitions in sections, taking unchanged ones from an earlier template."""

import ast
import re
from collections.abc import Sequence
from typing import NamedTuple

from ddp_tutorial.errors import UsageError

SECTION_TITLE = re.compile(r"^# ----- .*\n", re.MULTILINE)
OUTLINE_CALL = re.compile(r"^[ \t]*outline_template\(", re.MULTILINE)
MAIN_GUARD = 'if __name__ == "__main__":\n    main()\n'


class Outline(NamedTuple):
    """The arguments of a lesson's call to `outline_template`."""

    name: str
    sections: dict[str, list[str]]
    based_on: str | None = None
    removed: Sequence[str] = ()

    @property
    def definitions(self) -> list[str]:
        return [name for names in self.sections.values() for name in names]


def outline_call(cell: str) -> ast.Call | None:
    """Find a cell's call to `outline_template`, without running the cell."""
    try:
        statements = ast.parse(cell).body
    except SyntaxError:
        return None
    for statement in statements:
        match statement:
            case ast.Expr(ast.Call(ast.Name("outline_template")) as call):
                return call
    return None


def read_outline(cell: str) -> Outline | None:
    call = outline_call(cell)
    if not call:
        if OUTLINE_CALL.search(cell):  # Skipping this cell would export an earlier outline.
            raise UsageError(
                "Export cannot read the cell that calls outline_template. Keep that call at the "
                "top level of a cell of plain Python, with no ! or % command."
            )
        return None
    try:
        values = [ast.literal_eval(arg) for arg in call.args]
        options = {str(keyword.arg): ast.literal_eval(keyword.value) for keyword in call.keywords}
        return Outline(*values, **options)
    except (TypeError, ValueError):
        raise UsageError(
            "outline_template takes a file name, `sections`, `based_on` and `removed`. "
            "Write them out as literals, because export reads the cell as text."
        ) from None


def split_definitions(code: str, names: Sequence[str]) -> dict[str, str]:
    """Cut the code after each named function or class, so that each keeps what precedes it.

    A constant, or a helper that a learner has added, therefore moves with the next definition.
    """
    lines = code.split("\n")
    ends: dict[str, int] = {}
    for node in ast.parse(code).body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef) and node.name in names:
            ends.pop(node.name, None)  # If a name is defined twice, its later position counts.
            ends[node.name] = node.end_lineno or node.lineno
    blocks = {}
    start = 0
    for number, (name, end) in enumerate(ends.items(), start=1):
        end = len(lines) if number == len(ends) else end
        blocks[name] = "\n".join(lines[start:end]).strip()
        start = end
    return blocks


def inherited_definitions(outline: Outline, base_text: str) -> dict[str, str]:
    """The code of each definition in the earlier template that the outline keeps."""
    # The guard must go even if a learner has edited it, or it would start training in the kernel.
    without_guard = base_text.partition("\nif __name__ ==")[0]
    _header, *sections = SECTION_TITLE.split(without_guard)
    blocks: dict[str, str] = {}
    for section in sections:
        blocks |= split_definitions(section, [*outline.definitions, *outline.removed])
    return {name: code for name, code in blocks.items() if name not in outline.removed}


def arrange(outline: Outline, codes: list[str], base_text: str) -> str:
    """Lay out the file. The first of `codes` is its header, and the others replace the base's."""
    header, *parts = codes
    blocks = inherited_definitions(outline, base_text)
    extras = []
    for code in parts:
        if definitions := split_definitions(code, outline.definitions):
            blocks |= definitions
        elif code:
            extras.append(code)
    for name in outline.definitions:
        if name not in blocks:
            raise UsageError(
                f"The outline of {outline.name} lists `{name}`, which nothing defines. "
                f"Define it in a cell that begins with `# {outline.name}, part`."
            )
    body = []
    for title, names in outline.sections.items():
        body.append(f"# ----- {title} ".ljust(100, "-"))
        body += [blocks[name] for name in names]
    body[1:1] = extras  # Inside the first section, where a later template inherits them.
    check_defined_once(outline.name, [header, *body])
    # isort wants one blank line between the imports and a comment.
    return header + "\n\n" + "\n\n\n".join([*body, MAIN_GUARD])


def check_defined_once(template: str, blocks: list[str]) -> None:
    """The file's order is not the cells' order, so the wrong one of two definitions could win."""
    seen: set[str] = set()
    for block in blocks:
        names = top_level_names(block)
        if twice := names & seen:
            raise UsageError(
                f"{template} would define `{min(twice)}` twice. Keep one definition. To change an "
                "inherited constant, put it in a part together with the function that follows it."
            )
        seen |= names


def top_level_names(code: str) -> set[str]:
    """The names of the functions, classes and constants that the code defines."""
    names = set()
    for statement in ast.parse(code).body:
        match statement:
            case ast.FunctionDef(name=name) | ast.ClassDef(name=name):
                names.add(name)
            case ast.Assign([ast.Name(name)]) | ast.AnnAssign(ast.Name(name)):
                names.add(name)
    return names
