"""Turn the cells of a notebook that are tagged `export` into a script."""

import ast
import itertools
import os
import re
import shutil
from pathlib import Path

from ddp_tutorial.course.lab_names import LAB_MODULES
from ddp_tutorial.course.lessons import lesson_title, read_cells
from ddp_tutorial.course.source import Import, docstring, format_imports, split_imports
from ddp_tutorial.errors import UsageError
from ddp_tutorial.files import writable_folder, write_text

ALLOWED_STATEMENTS = (
    ast.Import,
    ast.ImportFrom,
    ast.FunctionDef,
    ast.ClassDef,
    ast.Assign,
    ast.AnnAssign,
)
MAIN_GUARD = """if __name__ == "__main__":
    try:
        main()
    except UsageError as error:
        sys.stderr.write(f"error: {error}\\n")
        sys.exit(2)"""
MAIN_GUARD_IMPORTS = "import sys\nfrom ddp_tutorial import UsageError"


def export_cells(lesson: Path) -> list[str]:
    """The source of each tagged cell. Raw cells count, for code that a notebook should not run."""
    cells = [cell for cell in read_cells(lesson) if cell["type"] != "markdown"]
    return [cell["source"] for cell in cells if "export" in cell["tags"]]


def resolve_lab_import(node: Import) -> list[Import]:
    """Import each name from its own module, because importing `lab` starts the rank launcher."""
    if not isinstance(node, ast.ImportFrom) or node.module != "ddp_tutorial.lab":
        return [node]
    return [
        ast.ImportFrom(LAB_MODULES.get(alias.name, node.module), [alias], level=0)
        for alias in node.names
    ]


def parse_export_cell(cell: str, description: str) -> list[ast.stmt]:
    """The cell's statements, which may only import and define."""
    try:
        statements = ast.parse(cell).body
    except SyntaxError as error:
        raise UsageError(
            f"{description} is not plain Python (line {error.lineno}: {error.msg}). "
            "Fix it, or move ! and % commands to another cell."
        ) from None
    for node in statements:
        if not isinstance(node, ALLOWED_STATEMENTS):
            raise UsageError(
                f"{description} runs code on line {node.lineno}. Export cells may only contain "
                "imports and definitions, so move that line into main()."
            )
    return statements


def script_parts(lesson: Path) -> tuple[list[Import], str]:
    """The script's imports, and the code that follows them."""
    cells = export_cells(lesson)
    if not cells:
        raise UsageError(f"{lesson.name} has no cell tagged `export`. Tag the script's cells.")
    imports, _ = split_imports(MAIN_GUARD_IMPORTS)
    bodies = []
    functions: set[str] = set()
    for number, cell in enumerate(cells, start=1):
        statements = parse_export_cell(cell, f"Export cell {number} of {lesson.name}")
        functions.update(node.name for node in statements if isinstance(node, ast.FunctionDef))
        cell_imports, body = split_imports(cell)
        for node in cell_imports:
            imports += resolve_lab_import(node)
        if body:
            bodies.append(body)
    code = "\n\n\n".join([*bodies, MAIN_GUARD]) + "\n"
    if "main" in functions:
        return imports, code
    # A lesson that also builds a template already has a main(), which it must not shadow.
    if "script_main" in functions:
        return imports, re.sub(r"\bscript_main\b", "main", code)
    raise UsageError(f"No export cell of {lesson.name} defines main(argv=None). Add one.")


def script(lesson: Path) -> str:
    imports, body = script_parts(lesson)
    origin = f"Exported from {lesson.name}: edit that, then run `ddp-tutorial export`."
    return f"{docstring(lesson_title(lesson), origin)}\n\n{format_imports(imports)}\n\n\n{body}"


def is_up_to_date(path: Path, text: str) -> bool:
    try:
        return path.is_file() and path.read_text(encoding="utf-8") == text
    except (OSError, UnicodeDecodeError):
        return False


def write_script(path: Path, text: str) -> None:
    """Write a script, after backing up any different file that is already at `path`.

    An outdated export looks the same as a file that the user has edited, so both are kept.
    """
    if is_up_to_date(path, text):
        return
    writable_folder(path.parent)
    if path.is_file():
        print(f"Kept the previous {path.name} as {back_up(path).as_posix()}")
    elif path.exists():
        raise UsageError(f"{path} exists and is not a regular file. Choose another name.")
    write_text(path, text)


def back_up(path: Path) -> Path:
    """Copy the file to the first unused name of NAME.1.bak, NAME.2.bak and so on."""
    candidates = (path.with_name(f"{path.name}.{number}.bak") for number in itertools.count(1))
    backup = next(candidate for candidate in candidates if not os.path.lexists(candidate))
    try:
        shutil.copy(path, backup)
    except OSError as error:
        raise UsageError(
            f"Cannot back up {path}, so it was not replaced: {error.strerror}. "
            "Move it away, or write to another file."
        ) from None
    return backup
