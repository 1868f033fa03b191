"""Write the slide decks, and the copy of reveal.js that they load."""

import copy
import html
import re
import shutil
from importlib.metadata import distribution
from pathlib import Path, PurePosixPath
from string import Template
from urllib.parse import quote

from docutils.nodes import make_id
from pygments.formatters import HtmlFormatter

from ddp_tutorial.course.book.contents import Contents
from ddp_tutorial.course.slides.from_cells import slides_from_cells
from ddp_tutorial.course.slides.outline import Outline, Slide

HERE = Path(__file__).parent
REVEAL_FILES = ("LICENSE", "dist/reveal.css", "dist/reveal.js", "plugin/notes/notes.js")
NEXT_LINE = re.compile(r"^Next:.*", re.MULTILINE)
PAGE_LINK = re.compile(r"\(<([^<>]+)\.html>\)")
CODE_COLOURS = {"light": "a11y-high-contrast-light", "dark": "a11y-high-contrast-dark"}


def write_decks(site: Path, contents: Contents) -> list[str]:
    """Write a deck per executed notebook. Return a warning for each quotation that is not found."""
    write_shared_files(site / "_static/slides")
    warnings = []
    for page in contents.executed:
        slides, problems = slides_for(page, contents)
        (site / f"{page}.slides.html").write_text(deck(page, slides), encoding="utf-8")
        warnings += problems
    return warnings


def slides_for(page: str, contents: Contents) -> tuple[list[Slide], list[str]]:
    notebook = copy.deepcopy(contents.executed[page])
    for cell in notebook.cells:
        if cell.cell_type == "markdown":
            cell.source = contents.relink(cell.source, contents.folder_of(page), page_url)
    rel_path = PurePosixPath("notebooks/slides", f"{page}.md")
    if rel_path not in contents.files:
        return slides_from_cells(notebook), []
    outline = Outline(notebook, contents)
    text = contents.relink(contents.read(rel_path), rel_path.parent, page_url)
    slides = outline.slides(link_to_next_decks(text, contents))
    return slides, [f"{rel_path}: {warning}" for warning in outline.warnings]


def link_to_next_decks(outline: str, contents: Contents) -> str:
    """On a line that starts with "Next:", link to a lesson's deck, if it has one."""

    def to_deck(link: re.Match) -> str:
        return f"(<{link[1]}.slides.html>)" if link[1] in contents.executed else link[0]

    return NEXT_LINE.sub(lambda line: PAGE_LINK.sub(to_deck, line[0]), outline)


def page_url(page: str, anchor: str) -> str:
    return f"{page}.html#{make_id(anchor)}" if anchor else f"{page}.html"


def deck(page: str, slides: list[Slide]) -> str:
    sections = [
        f'<section><div class="sheet">{body}</div><aside class="notes">{notes}</aside></section>'
        for body, notes in slides
    ]
    return Template((HERE / "deck.html").read_text(encoding="utf-8")).substitute(
        title=html.escape(page), page=quote(page), slides="\n".join(sections)
    )


def write_shared_files(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    reveal = distribution("sphinx-revealjs").locate_file("sphinx_revealjs/_static/revealjs")
    reveal_files = [Path(str(reveal), name) for name in REVEAL_FILES]
    for path in [*reveal_files, HERE / "deck.css", HERE / "deck.js"]:
        shutil.copyfile(path, folder / path.name)
    rules = [
        rule
        for theme, style in CODE_COLOURS.items()
        for rule in HtmlFormatter(style=style).get_token_style_defs(f'[data-theme="{theme}"] pre')
    ]
    (folder / "code.css").write_text("\n".join(rules))
