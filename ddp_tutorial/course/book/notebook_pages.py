"""Prepare a notebook for MyST-NB: rewrite its links, and add collapsed blocks and downloads."""

import copy
import re
from pathlib import PurePosixPath
from urllib.parse import quote

from nbformat import NotebookNode, from_dict
from nbformat.v4 import new_markdown_cell

from ddp_tutorial.course.book.contents import Contents, page_name
from ddp_tutorial.course.book.markup import (
    buttons,
    details_block,
    download_link,
    escape_markdown,
    fenced,
)
from ddp_tutorial.course.templates import read_part

SOLUTION_LINK = re.compile(r"\[Solution\]\((?:\.\./)?solutions/(\w+)\.py\)\.? *")


def notebook_page(page: str, original: NotebookNode, contents: Contents) -> NotebookNode:
    notebook = copy.deepcopy(original)
    notebook.nbformat_minor = 5
    # Drop the other metadata, which MyST-NB would read as settings or use to load scripts.
    notebook.metadata = {"language_info": {"name": "python", "pygments_lexer": "ipython3"}}
    add_exported_script(notebook, page, contents)
    notebook.cells = [raw_to_markdown(cell) for cell in notebook.cells]
    for cell in notebook.cells:
        if cell.cell_type == "markdown":
            cell.source = contents.relink_for_sphinx(with_solutions(cell.source, contents), page)
        elif cell.cell_type == "code":
            prepare_code(cell, page, contents)
    add_heading(notebook, page, contents)
    return notebook


def add_exported_script(notebook: NotebookNode, page: str, contents: Contents) -> None:
    """After the last `export` cell, show the complete script in a collapsed block."""
    script = PurePosixPath("scripts", f"{page}.py")
    export_indices = [
        index
        for index, cell in enumerate(notebook.cells)
        if "export" in cell.metadata.get("tags", [])
    ]
    if not export_indices or script not in contents.files:
        return
    link = buttons(download_link(script, f"Download {script.name}"))
    listing = fenced(contents.read(script), "python")
    block = details_block(str(script), f"{link}\n\n{listing}", "exported-script")
    notebook.cells.insert(export_indices[-1] + 1, new_markdown_cell(block))


def raw_to_markdown(cell: NotebookNode) -> NotebookNode:
    """Show a raw cell as a listing. MyST-NB would leave it out."""
    if cell.cell_type != "raw":
        return cell
    return new_markdown_cell(fenced(cell.source, "text"))


def with_solutions(markdown: str, contents: Contents) -> str:
    def fold(link: re.Match) -> str:
        rel_path = PurePosixPath("notebooks/solutions", f"{link[1]}.py")
        if rel_path not in contents.files:
            return link[0]
        return details_block(
            "Solution", fenced(contents.read(rel_path), "python"), f"solution-{link[1]}"
        )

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
            data["text/markdown"] = contents.relink_for_sphinx(data["text/markdown"], page)
        if alt := output.get("metadata", {}).get("image/png", {}).get("alt"):
            settings["image"] = {"alt": alt}


def add_heading(notebook: NotebookNode, page: str, contents: Contents) -> None:
    """Start the page with a title, which Sphinx needs, and links to the slides and downloads."""
    title = f"# {escape_markdown(page)}"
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
    links.append(download_link(notebook_path(page, contents), "Download the notebook"))
    parts = [read_part(cell.source) for cell in notebook.cells if cell.cell_type == "code"]
    for name in sorted({part.template for part in parts if part}):
        template = PurePosixPath("scripts/templates", name)
        if template in contents.files:
            links.append(f"[Complete {escape_markdown(name)}]({page_name(template)}.md)")
    return links


def notebook_path(page: str, contents: Contents) -> PurePosixPath:
    return contents.sources.get(page, PurePosixPath("notebooks", f"{page}.ipynb"))


def without_outputs(notebook: NotebookNode) -> NotebookNode:
    clean = from_dict(notebook)
    for cell in clean.cells:
        if cell.cell_type == "code":
            cell.update(outputs=[], execution_count=None)
    return clean
