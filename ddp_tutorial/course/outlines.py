"""Arrange a template's definitions in sections, taking unchanged ones from an earlier template."""

import ast
import re
from collections.abc import Sequence
from typing import NamedTuple

from ddp_tutorial.errors import UsageError

SECTION_TITLE = re.compile(r"^# ----- .*\n", re.MULTILINE)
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


def read_outline(cell: str) -> Outline | None:
    """Read a cell's call to `outline_template`, if it has one, without running the cell."""
    try:
        statements = ast.parse(cell).body
    except SyntaxError:
        return None
    for statement in statements:
        match statement:
            case ast.Expr(ast.Call(ast.Name("outline_template"), args, keywords)):
                try:
                    values = [ast.literal_eval(arg) for arg in args]
                    options = {str(word.arg): ast.literal_eval(word.value) for word in keywords}
                    return Outline(*values, **options)
                except (TypeError, ValueError):
                    raise UsageError(
                        "outline_template takes a file name, `sections`, `based_on` and `removed`. "
                        "Write them out as literals, because export reads the cell as text."
                    ) from None
    return None


def split_definitions(code: str, names: Sequence[str]) -> dict[str, str]:
    """Cut the code after each named function or class, so that each keeps what precedes it.

    A constant, or a helper that a learner has added, therefore moves with the next definition.
    """
    lines = code.split("\n")
    ends = {}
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
    _header, *sections = SECTION_TITLE.split(base_text.removesuffix(MAIN_GUARD))
    blocks = {}
    for section in sections:
        blocks |= split_definitions(section, [*outline.definitions, *outline.removed])
    return {name: code for name, code in blocks.items() if name not in outline.removed}


def arrange(outline: Outline, codes: list[str], base_text: str) -> str:
    """Lay out the file. The first of `codes` is its header, and the others replace the base's."""
    header = [codes[0]]
    blocks = inherited_definitions(outline, base_text)
    for code in codes[1:]:
        if definitions := split_definitions(code, outline.definitions):
            blocks |= definitions
        else:
            header.append(code)
    body = []
    for title, names in outline.sections.items():
        body.append(f"# ----- {title} ".ljust(100, "-"))
        for name in names:
            if name not in blocks:
                raise UsageError(
                    f"The outline of {outline.name} lists `{name}`, which nothing defines. "
                    f"Define it in a cell that begins with `# {outline.name}, part`."
                )
            body.append(blocks[name])
    # isort wants one blank line between the imports and a comment.
    gap = "\n\n" if len(header) == 1 else "\n\n\n"
    return "\n\n\n".join(header) + gap + "\n\n\n".join([*body, MAIN_GUARD])
