"""Build a deck from its outline: Markdown in notebooks/slides/ that quotes the executed notebook.

docs/book.md describes the format.
"""

import html
import re
from collections.abc import Callable
from pathlib import PurePosixPath
from typing import NamedTuple

from markdown_it import MarkdownIt
from markdown_it.token import Token
from nbformat import NotebookNode

from ddp_tutorial.course.book.contents import LANGUAGES, Contents
from ddp_tutorial.course.slides.listings import Excerpt, QuoteError, listing
from ddp_tutorial.course.slides.outputs import figures, other_outputs

PREDICT = re.compile(r"(?m)^> \*\*Predict\.?\*\*\.? *(.*(?:\n>.*)*)")

FENCE_WITH_BACKTICK = re.compile(r"```(code|output|figure|predict) .*`")


class Slide(NamedTuple):
    body: str
    notes: str = ""


def markdown_renderer(fence: Callable[[str, str], str]) -> MarkdownIt:
    """Return a Markdown renderer that calls `fence(info_string, content)` for fenced blocks."""

    def render_fence(_renderer: object, tokens: list[Token], index: int, *_: object) -> str:
        return fence(tokens[index].info.strip(), tokens[index].content)

    renderer = MarkdownIt("commonmark").enable("table")
    renderer.add_render_rule("fence", render_fence)
    return renderer


def plain_fence(language: str, text: str) -> str:
    return listing(text, language, Excerpt())


class Outline:
    def __init__(self, notebook: NotebookNode, contents: Contents) -> None:
        self.cells, self.contents = notebook.cells, contents
        self.renderer = markdown_renderer(self.fence)
        self.warnings: list[str] = []

    def slides(self, text: str) -> list[Slide]:
        lines = text.splitlines()
        for line in filter(FENCE_WITH_BACKTICK.match, lines):
            self.warnings.append(f"{line}: Markdown allows no backtick here. Choose other text.")
        starts = [
            token.map[0]
            for token in self.renderer.parse(text)
            if token.type == "heading_open" and token.tag in ("h1", "h2") and token.map
        ]
        slides = []
        for start, stop in zip(starts, [*starts[1:], len(lines)]):
            body, _, notes = "\n".join(lines[start:stop]).partition("\nNotes:")
            slides.append(Slide(self.renderer.render(body), self.renderer.render(notes.strip())))
        return slides

    def fence(self, info: str, inside: str) -> str:
        kind, _, name = info.partition(" ")
        if kind not in ("code", "output", "figure", "predict", "file"):
            return plain_fence(kind, inside)
        try:
            return self.quote(kind, name.strip(), Excerpt.read(inside))
        except QuoteError as error:  # A learner may have edited the lesson, or it may have failed.
            self.warnings.append(f"```{info}: {error}")
            return f'<p class="missing">{html.escape(f"Not in this run: {info}")}</p>'

    def quote(self, kind: str, name: str, excerpt: Excerpt) -> str:
        if kind == "file":
            rel_path = PurePosixPath(name)
            if rel_path not in self.contents.files:
                raise QuoteError("the course has no such file")
            return listing(
                self.contents.read(rel_path), LANGUAGES.get(rel_path.suffix, "text"), excerpt
            )
        if kind == "predict":
            number, question = self.find_question(name)
            blocks = [self.renderer.render(question)]
        else:
            number, cell = self.find_code(name)
            if kind == "code":
                blocks = [listing(cell.source, "python", excerpt)]
            else:
                blocks = figures(cell) if kind == "figure" else other_outputs(cell, excerpt)
        if not blocks:
            raise QuoteError(f"that cell has no {kind}")
        return f'<div class="quoted {kind}" data-cell="{number}">{"".join(blocks)}</div>'

    def find_code(self, text: str) -> tuple[int, NotebookNode]:
        found = [
            (number, cell)
            for number, cell in enumerate(self.cells)
            if cell.cell_type == "code" and text in cell.source
        ]
        if len(found) != 1:
            raise QuoteError(f"{len(found)} code cells have that text, but exactly one must")
        return found[0]

    def find_question(self, text: str) -> tuple[int, str]:
        found = [
            (number, re.sub(r"(?m)^> ?", "", question))
            for number, cell in enumerate(self.cells)
            if cell.cell_type == "markdown"
            for question in PREDICT.findall(cell.source)
            if text in question
        ]
        if len(found) != 1:
            raise QuoteError(f"{len(found)} Predict questions have that text, but exactly one must")
        return found[0]
