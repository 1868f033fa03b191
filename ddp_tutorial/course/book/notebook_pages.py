"""A notebook, made ready for MyST-NB: its links, its folds, and what it offers to download."""

import copy
import re
from pathlib import PurePosixPath
from urllib.parse import quote

from nbformat import NotebookNode
from nbformat.v4 import new_markdown_cell

from ddp_tutorial.course.book.contents import Contents, page_of
from ddp_tutorial.course.book.markup import buttons, download, fenced, folded, literal
from ddp_tutorial.course.templates import read_part

SOLUTION_LINK = re.compile(r"\[Solution\]\((?:\.\./)?solutions/(\w+)\.py\)\.? *")


def notebook_page(page: str, original: NotebookNode, contents: Contents) -> NotebookNode:
    notebook = copy.deepcopy(original)
    notebook.nbformat_minor = 5
    # Whatever else the notebook says of itself would be read as settings, or load scripts.
    notebook.metadata = {"language_info": {"name": "python", "pygments_lexer": "ipython3"}}
    notebook.cells = with_whole_script(notebook.cells, page, contents)
    for cell in notebook.cells:
        if cell.cell_type == "markdown":
            cell.source = contents.for_sphinx(with_solutions(cell.source, contents), page)
        elif cell.cell_type == "code":
            prepare_code(cell, page, contents)
    add_heading(notebook, page, contents)
    return notebook


def with_whole_script(
    cells: list[NotebookNode], page: str, contents: Contents
) -> list[NotebookNode]:
    """Export cells lack the lines that call main(), so the page has the script in their place."""
    script = PurePosixPath("scripts", f"{page}.py")
    result, is_shown = [], False
    for cell in cells:
        if cell.cell_type != "raw":
            result.append(cell)
        elif "export" not in cell.metadata.get("tags", []) or script not in contents.files:
            result.append(new_markdown_cell(fenced(cell.source, "text")))
        elif not is_shown:
            link = buttons(download(script, f"Download {script.name}"))
            listing = f"{link}\n\n{fenced(contents.read(script), 'python')}"
            result.append(new_markdown_cell(folded(str(script), listing, "ready-made-script")))
            is_shown = True
    return result


def with_solutions(markdown: str, contents: Contents) -> str:
    def fold(link: re.Match) -> str:
        place = PurePosixPath("notebooks/solutions", f"{link[1]}.py")
        if place not in contents.files:
            return link[0]
        return folded("Solution", fenced(contents.read(place), "python"), f"solution-{link[1]}")

    return SOLUTION_LINK.sub(fold, markdown)


def prepare_code(cell: NotebookNode, page: str, contents: Contents) -> None:
    settings = cell.metadata.setdefault("mystnb", {})
    if comment := re.match(r"# (.+)", cell.source):
        what = "Output" if "hide-output" in cell.metadata.get("tags", []) else "Code"
        label = f"{what}: {comment[1]}"
        settings.update(code_prompt_show=label, code_prompt_hide=label)
    for output in cell.outputs:
        data = output.get("data", {})
        if "text/markdown" in data:
            data["text/markdown"] = contents.for_sphinx(data["text/markdown"], page)
        if alt := output.get("metadata", {}).get("image/png", {}).get("alt"):
            settings["image"] = {"alt": alt}


def add_heading(notebook: NotebookNode, page: str, contents: Contents) -> None:
    """Sphinx lists a page by its title. Under the title goes what the reader can take away."""
    title = f"# {literal(page)}"
    if notebook.cells and notebook.cells[0].cell_type == "markdown":
        first_line, _, rest = notebook.cells[0].source.partition("\n")
        if first_line.startswith("# "):
            title, notebook.cells[0].source = first_line, rest
    blocks = [title, buttons(*links_for(notebook, page, contents))]
    if page not in contents.executed:
        command = fenced(f"ddp-tutorial run {page}", "bash")
        blocks.append(f":::{{note}}\nThis page has no outputs yet. To add them:\n{command}\n:::")
    notebook.cells.insert(0, new_markdown_cell("\n\n".join(blocks)))


def links_for(notebook: NotebookNode, page: str, contents: Contents) -> list[str]:
    links = []
    if page in contents.executed:
        links.append(f'<a href="{quote(page)}.slides.html">Slides</a>')
    links.append(download(notebook_place(page, contents), "Download the notebook"))
    parts = [read_part(cell.source) for cell in notebook.cells if cell.cell_type == "code"]
    for name in sorted({part.template for part in parts if part}):
        template = PurePosixPath("scripts/templates", name)
        if template in contents.files:
            links.append(f"[The whole of {literal(name)}]({page_of(template)}.md)")
    return links


def notebook_place(page: str, contents: Contents) -> PurePosixPath:
    return contents.places.get(page, PurePosixPath("notebooks", f"{page}.ipynb"))
