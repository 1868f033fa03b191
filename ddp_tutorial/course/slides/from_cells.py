"""Build a deck from Jupyter's slide types, for a notebook that has no outline."""

from nbformat import NotebookNode

from ddp_tutorial.course.slides.listings import Excerpt, listing
from ddp_tutorial.course.slides.outline import Slide, markdown_renderer, plain_fence
from ddp_tutorial.course.slides.outputs import figures, other_outputs


def slides_from_cells(notebook: NotebookNode) -> list[Slide]:
    """Turn the cells into slides. A cell with no slide type starts a new slide."""
    slides: list[Slide] = []
    for cell in notebook.cells:
        kind = cell.metadata.get("slideshow", {}).get("slide_type", "slide")
        if kind == "skip":
            continue
        if kind in ("slide", "subslide") or not slides:
            slides.append(Slide(""))
        body, notes = slides[-1]
        cell_html = cell_as_html(cell)
        if kind == "notes":
            slides[-1] = Slide(body, notes + cell_html)
        elif kind == "fragment":
            slides[-1] = Slide(f'{body}<div class="fragment">{cell_html}</div>', notes)
        else:
            slides[-1] = Slide(body + cell_html, notes)
    return [slide for slide in slides if slide.body]


def cell_as_html(cell: NotebookNode) -> str:
    if cell.cell_type == "markdown":
        return markdown_renderer(plain_fence).render(cell.source)
    blocks = []
    if cell.source.strip() and "hide-input" not in cell.metadata.get("tags", []):
        blocks.append(listing(cell.source, "python", Excerpt()))
    if cell.cell_type == "code":
        blocks += [*other_outputs(cell, Excerpt()), *figures(cell)]
    return "".join(blocks)
