"""Write a template into a run folder, from the kernel's executed cells or from the course."""

import __future__

import ast
import os
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from IPython import get_ipython
from IPython.core.inputtransformer2 import TransformerManager

from ddp_tutorial.course.export import write_script
from ddp_tutorial.course.lessons import own_course, packaged_course
from ddp_tutorial.course.outlines import Outline, inherited_definitions, outline_call
from ddp_tutorial.course.templates import (
    WRAPPING_MAGICS,
    Part,
    join_parts,
    last_outline,
    latest_parts,
    read_part,
    saved_parts,
)
from ddp_tutorial.errors import UsageError

LAST_RUN_AT: dict[Part, float] = {}


def record_run_time(info: Any) -> None:
    if part := read_part(info.raw_cell or ""):
        LAST_RUN_AT[part] = time.time()


if kernel := get_ipython():
    kernel.events.register("pre_run_cell", record_run_time)


def outline_template(
    name: str,
    sections: dict[str, list[str]],
    based_on: str | None = None,
    removed: Sequence[str] = (),
) -> None:
    """Declare the order of a template's functions and classes, and define the unchanged ones.

    Whatever the lesson's own parts do not define comes from the template `based_on`, apart from
    the names in `removed`. Call this after the part that has the imports.
    """
    if not based_on:
        return
    kernel = current_kernel()
    defined_by_parts: set[str] = set()
    for part in latest_parts(name, kernel.history_manager.input_hist_raw).values():
        defined_by_parts |= definitions_in(part.code)
    outline = Outline(name, sections, based_on, removed)
    path = template_path(based_on)
    base_text = read_template(based_on)
    for definition, code in inherited_definitions(outline, base_text).items():
        if definition not in defined_by_parts:
            # Keep the file's line numbers, so that tracebacks and show_source find the code.
            padding = "\n" * base_text[: base_text.index(code)].count("\n")
            flags = __future__.annotations.compiler_flag
            exec(compile(padding + code, path, "exec", flags), kernel.user_ns)


def current_kernel() -> Any:
    kernel = get_ipython()
    if not kernel:
        raise UsageError("This needs a Jupyter kernel. Use `ddp-tutorial export --template`.")
    return kernel


def export_template(name: str, folder: str | Path) -> str:
    """Write the template from its cells as this kernel last ran them. Returns the file's path.

    The cells come from the kernel's history, because the notebook file may be unsaved, renamed or
    a copy. A different file that is already at the path is kept as NAME.1.bak.

    Raises UsageError if a part has not been run, if it was edited and saved since it ran, if it
    uses a name that no part defines, or if another cell has redefined one of its functions or
    constants.
    """
    history = current_kernel().history_manager.input_hist_raw
    text = join_parts(name, history, "has not been run", read_template)
    check_not_redefined(name, history)
    check_constants(name, text, history)
    check_edits_were_run(latest_parts(name, history))
    path = Path(folder, name)
    write_script(path, text)
    print(f"Wrote {path.as_posix()}: {len(text.splitlines())} lines, from the cells as last run.")
    print("If you edit one of those cells, run it and then run this cell again.")
    return path.as_posix()


def check_not_redefined(name: str, history: list[str]) -> None:
    """Reject a function whose last definition in the kernel is not the one that the file gets."""
    parts = latest_parts(name, history)
    exported_from: dict[str, int] = {}
    for number in sorted(parts):
        exported_from |= dict.fromkeys(definitions_in(parts[number].code), number)
    outline = last_outline(name, history)
    inherited = set(outline.definitions if outline else ()) - set(exported_from)

    last_defined_in: dict[str, int | None] = {}  # A part's number, or None for any other cell.
    for cell in history:
        if outline_call(cell):  # It has defined the inherited functions again.
            for function in inherited:
                last_defined_in.pop(function, None)
        part = read_part(cell)
        source = part.number if part and part.template == name else None
        last_defined_in |= dict.fromkeys(definitions_in(cell), source)

    for function, source in sorted(last_defined_in.items()):
        if function in inherited and source is None:
            extra = len(parts) + 1
            raise UsageError(
                f"`{function}` was last defined in a cell that is not part of {name}. To export "
                f"your version, add this first line to that cell, and run it again:\n"
                f"# {name}, part {extra} of {extra}\n"
                "To go back to the inherited version, run the cell that calls outline_template."
            )
        if function in exported_from and source != exported_from[function]:
            where = f"part {source} of" if source else "a cell that is not part of"
            raise UsageError(
                f"`{function}` was last defined in {where} {name}. Make your change in the cell "
                f"that begins with `# {name}, part {exported_from[function]} of`, and run it."
            )


def check_constants(name: str, text: str, history: list[str]) -> None:
    """Reject a constant that the learner last set to another value than the file gets."""
    exported = constants_in(text)
    last_set: dict[str, str] = {}
    for cell in history:
        if outline_call(cell):  # It has set the inherited constants again.
            last_set.clear()
        last_set |= constants_in(cell)
    for constant, value in last_set.items():
        if exported.get(constant, value) != value:
            raise UsageError(
                f"`{constant}` was last set to {value}, but {name} would get {exported[constant]}. "
                "Change it in the template's own part, above the function that uses it, or in the "
                "exported file. To keep the template's value, set it back."
            )


def statements_in(cell: str) -> list[ast.stmt]:
    """Parse a cell, even if it also has ! and % commands."""
    try:
        return ast.parse(TransformerManager().transform_cell(WRAPPING_MAGICS.sub("", cell))).body
    except SyntaxError:
        return []


def definitions_in(cell: str) -> set[str]:
    kinds = ast.FunctionDef | ast.ClassDef
    return {node.name for node in statements_in(cell) if isinstance(node, kinds)}


def constants_in(cell: str) -> dict[str, str]:
    return {
        target.id: ast.unparse(node.value)
        for node in statements_in(cell)
        if isinstance(node, ast.Assign)
        for target in node.targets
        if isinstance(target, ast.Name) and target.id.isupper()
    }


def check_edits_were_run(last_run: dict[int, Part]) -> None:
    """Reject a part that was edited and saved after it was last run."""
    notebook = Path(os.environ.get("JPY_SESSION_NAME", ""))  # JupyterLab sets it to the open file.
    if notebook.suffix != ".ipynb" or not notebook.is_file():
        return
    saved_at = notebook.stat().st_mtime
    saved = saved_parts(notebook)
    for number, executed in last_run.items():
        of_template = [part for part in saved if part.template == executed.template]
        versions = [part for part in of_template if part.number == number]
        saved_since_run = executed in LAST_RUN_AT and saved_at > LAST_RUN_AT[executed]
        if versions and executed not in versions and saved_since_run:
            raise UsageError(
                f"Part {number} of {executed.template} has been edited in {notebook.name} since "
                "you last ran it. Run that cell, and then run this one again."
            )


def template_path(name: str) -> Path:
    """The learner's copy of the template if there is one, and otherwise the package's."""
    for course in (own_course(), packaged_course()):
        if course and (path := course / "scripts" / "templates" / name).is_file():
            return path
    raise UsageError(f"There is no template {name!r}. See scripts/templates for the names.")


def read_template(name: str) -> str:
    return template_path(name).read_text(encoding="utf-8")


def copy_template(name: str, folder: str | Path) -> str:
    """Copy a template that an earlier lesson built. Returns the copy's path.

    A different file that is already at the path is kept as NAME.1.bak.
    """
    path = Path(folder, name)
    write_script(path, read_template(name))
    print(f"Copied scripts/templates/{name} to {path.as_posix()}")
    return path.as_posix()
