"""Render code or printed output for a slide, with syntax colours and highlighted lines."""

import re
import textwrap
from dataclasses import dataclass, field

from pygments import highlight
from pygments.formatters import HtmlFormatter
from pygments.lexers import get_lexer_by_name
from pygments.util import ClassNotFound

COLUMNS_AT_MIN_FONT_SIZE = 105
COLUMNS_WHEN_WRAPPED = 86


class QuoteError(Exception):
    """A deck names a cell or a line that its notebook does not have."""


@dataclass
class Excerpt:
    """The lines to show and highlight. They are selected by text, as line numbers change."""

    first: str | None = None
    last: str | None = None
    max_lines: int | None = None
    marks: list[str] = field(default_factory=list)
    language: str | None = None  # For a script or a manifest that a cell holds in a string.

    @classmethod
    def read(cls, options: str) -> "Excerpt":
        excerpt = cls()
        for line in filter(None, options.splitlines()):
            key, _, value = line.partition(": ")
            if key == "from":
                excerpt.first = value
            elif key == "to":
                excerpt.last = value
            elif key == "lines" and value.isdecimal():
                excerpt.max_lines = int(value)
            elif key == "mark":
                excerpt.marks.append(value)
            elif key == "language":
                excerpt.language = value
            else:
                raise QuoteError(f"{line!r} must start with from:, to:, lines:, mark: or language:")
        return excerpt

    def line_range(self, lines: list[str]) -> range:
        start = find_line(lines, self.first, 0) if self.first else 0
        stop = find_line(lines, self.last, start) + 1 if self.last else len(lines)
        return range(start, stop)[: self.max_lines]


def find_line(lines: list[str], text: str, start: int) -> int:
    for number in range(start, len(lines)):
        if text in lines[number]:
            return number
    raise QuoteError(f"no line has {text!r}")


def coloured_lines(text: str, language: str) -> list[str]:
    try:
        lexer = get_lexer_by_name(language, stripnl=False)
    except ClassNotFound:
        lexer = get_lexer_by_name("text", stripnl=False)
    return highlight(text, lexer, HtmlFormatter(nowrap=True)).split("\n")


def listing(text: str, language: str, excerpt: Excerpt, kind: str = "code") -> str:
    text = re.sub(r"\x1b\[[0-9;]*m", "", text).strip("\n").replace("\r", "\n")
    lines = text.split("\n")
    line_range = excerpt.line_range(lines)
    shown = [lines[number] for number in line_range]
    for mark in excerpt.marks:
        find_line(shown, mark, 0)
    # The whole text is coloured, since an excerpt may begin inside a string.
    coloured = coloured_lines(text, language)
    if excerpt.language:
        coloured[line_range.start :] = coloured_lines("\n".join(shown), excerpt.language)
    rows = []
    for number in line_range:
        classes = ["line"]
        if any(mark in lines[number] for mark in excerpt.marks):
            classes.append("marked")
        if language == "diff":
            classes.append({"+": "added", "-": "removed"}.get(lines[number][:1], "unchanged"))
        rows.append(f'<span class="{" ".join(classes)}">{coloured[number] or " "}</span>')
    classes = [kind]
    if line_range.start > 0:
        classes.append("cut-above")
    if line_range.stop < len(lines):
        classes.append("cut-below")
    widest = max(map(len, shown), default=1)
    indent = widest - max(map(len, textwrap.dedent("\n".join(shown)).split("\n")))
    columns = widest - indent
    if kind == "printed" and columns > COLUMNS_AT_MIN_FONT_SIZE:
        columns = COLUMNS_WHEN_WRAPPED  # The text wraps anyway, so use a larger font.
    style = f"--columns: {columns}; --indent: {indent}ch"
    return f'<pre class="{" ".join(classes)}" style="{style}">{"".join(rows)}</pre>'
