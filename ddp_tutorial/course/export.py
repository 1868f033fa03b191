"""Turning a lesson's `export` cells into a script."""

import ast
from pathlib import Path

from ddp_tutorial.course.lab_names import LAB_MODULES
from ddp_tutorial.course.lessons import lesson_title, read_cells
from ddp_tutorial.course.source import (
    DEFINITIONS,
    Import,
    docstring,
    format_imports,
    split_imports,
)
from ddp_tutorial.errors import UsageError
from ddp_tutorial.files import writable_folder, write_text

GUARD = """if __name__ == "__main__":
    try:
        main()
    except UsageError as error:
        sys.stderr.write(f"error: {error}\\n")
        sys.exit(2)"""
GUARD_IMPORTS = "import sys\nfrom ddp_tutorial import UsageError"


def export_cells(lesson: Path) -> list[str]:
    """A raw cell counts too: it holds a script that the lesson itself does not run."""
    cells = [cell for cell in read_cells(lesson) if cell["type"] != "markdown"]
    return [cell["source"] for cell in cells if "export" in cell["tags"]]


def without_lab(node: Import) -> list[Import]:
    """A script takes each helper from its own module, since `lab` is for the classroom."""
    if not isinstance(node, ast.ImportFrom) or node.module != "ddp_tutorial.lab":
        return [node]
    return [
        ast.ImportFrom(LAB_MODULES.get(alias.name, node.module), [alias], level=0)
        for alias in node.names
    ]


def script_parts(lesson: Path) -> tuple[list[Import], str]:
    """The script's imports, and everything after them."""
    cells = export_cells(lesson)
    if not cells:
        raise UsageError(f"{lesson.name} has no cell tagged `export`. Tag the script's cells.")
    imports, _ = split_imports(GUARD_IMPORTS)
    bodies = []
    has_main = False
    for number, cell in enumerate(cells, start=1):
        where = f"Export cell {number} of {lesson.name}"
        try:
            statements = ast.parse(cell).body
        except SyntaxError as error:
            raise UsageError(
                f"{where} is not plain Python (line {error.lineno}: {error.msg}). "
                "Fix it, or move ! and % commands to another cell."
            ) from None
        for node in statements:
            if not isinstance(node, (ast.Import, ast.ImportFrom, *DEFINITIONS)):
                raise UsageError(
                    f"{where} does work on line {node.lineno}. Export cells only import and "
                    "define: move that line into main()."
                )
            if isinstance(node, ast.FunctionDef) and node.name == "main":
                has_main = True
        cell_imports, body = split_imports(cell)
        for node in cell_imports:
            imports += without_lab(node)
        if body:
            bodies.append(body)
    if not has_main:
        raise UsageError(f"No export cell of {lesson.name} defines main(argv=None). Add one.")
    return imports, "\n\n\n".join([*bodies, GUARD]) + "\n"


def script(lesson: Path) -> str:
    imports, body = script_parts(lesson)
    origin = f"Exported from {lesson.name}: edit that, then run `ddp-tutorial export`."
    return f"{docstring(lesson_title(lesson), origin)}\n\n{format_imports(imports)}\n\n\n{body}"


def write_script(path: Path, text: str) -> None:
    writable_folder(path.parent)
    write_text(path, text)
