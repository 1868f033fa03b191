"""What a cell showed, as it goes on a slide."""

import base64
import html
import io
import re

from markdown_it import MarkdownIt
from nbformat import NotebookNode
from PIL import Image

from ddp_tutorial.course.slides.listings import Excerpt, NotFound, listing

ONE_LISTING = re.compile(r"(`{3,})(\w*)\n(.*)\n\1\s*", re.DOTALL)


def is_picture(output: NotebookNode) -> bool:
    return any(kind.startswith("image/") for kind in output.get("data", {}))


def pictures(cell: NotebookNode) -> list[str]:
    return [picture(output) for output in cell.outputs if is_picture(output)]


def picture(output: NotebookNode) -> str:
    kind = next(kind for kind in output.data if kind.startswith("image/"))
    about = output.metadata.get(kind, {})
    if kind == "image/svg+xml":
        encoded, style = base64.b64encode(output.data[kind].encode()).decode(), ""
    else:
        encoded = "".join(output.data[kind].split())
        width, height = Image.open(io.BytesIO(base64.b64decode(encoded))).size
        on_a_page = int(about.get("width", width))
        style = f"--width: {on_a_page}px; --shape: {height / width:.4f}"
    alt = html.escape(about.get("alt", ""))
    return f'<figure style="{style}"><img alt="{alt}" src="data:{kind};base64,{encoded}"></figure>'


def other_outputs(cell: NotebookNode, excerpt: Excerpt) -> list[str]:
    """All but the pictures. An excerpt leaves out the listings that lack its lines."""
    blocks, listings, printed = [], [], []
    for output in cell.outputs:
        if is_picture(output):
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
        except NotFound as miss:
            misses.append(miss)
    if misses and len(misses) == len(listings):
        raise misses[0]
    return blocks
