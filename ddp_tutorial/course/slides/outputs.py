"""Render a cell's outputs for a slide."""

import base64
import html
import io
import re

from markdown_it import MarkdownIt
from nbformat import NotebookNode
from PIL import Image

from ddp_tutorial.course.slides.listings import Excerpt, QuoteError, listing

ONE_LISTING = re.compile(r"(`{3,})(\w*)\n(.*)\n\1\s*", re.DOTALL)


def is_image(output: NotebookNode) -> bool:
    return any(kind.startswith("image/") for kind in output.get("data", {}))


def figures(cell: NotebookNode) -> list[str]:
    return [figure_html(output) for output in cell.outputs if is_image(output)]


def figure_html(output: NotebookNode) -> str:
    kind = next(kind for kind in output.data if kind.startswith("image/"))
    metadata = output.metadata.get(kind, {})
    if kind == "image/svg+xml":
        encoded, style = base64.b64encode(output.data[kind].encode()).decode(), ""
    else:
        encoded = "".join(output.data[kind].split())
        width, height = Image.open(io.BytesIO(base64.b64decode(encoded))).size
        page_width = int(metadata.get("width", width))
        style = f"--width: {page_width}px; --aspect: {height / width:.4f}"
    alt = html.escape(metadata.get("alt", ""))
    return f'<figure style="{style}"><img alt="{alt}" src="data:{kind};base64,{encoded}"></figure>'


def other_outputs(cell: NotebookNode, excerpt: Excerpt) -> list[str]:
    """Render all outputs except figures. Listings that lack the excerpt's lines are left out."""
    blocks, listings, printed = [], [], []
    for output in cell.outputs:
        if is_image(output):
            continue
        data = output.get("data", {})
        markup = data.get("text/html", "")
        if source := ONE_LISTING.fullmatch(data.get("text/markdown", "")):
            listings.append((source[3], source[2], "code"))
        elif "text/markdown" in data:
            blocks.append(MarkdownIt("js-default").render(data["text/markdown"]))
        elif markup and not markup.startswith("<pre"):
            blocks.append(markup)
        elif output.output_type == "error":
            printed.append(f"{output.ename}: {output.evalue}")
        else:
            printed.append(output.get("text", data.get("text/plain", "")).rstrip("\n"))
    if printed:
        listings.append(("\n".join(printed), "text", "printed"))
    misses = []
    for text, language, kind in listings:
        try:
            blocks.append(listing(text, language, excerpt, kind))
        except QuoteError as miss:
            misses.append(miss)
    if misses and len(misses) == len(listings):
        raise misses[0]
    return blocks
