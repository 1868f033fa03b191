"""The few pieces of MyST that pages are put together from."""

import html
import re
from pathlib import PurePosixPath


def fenced(text: str, language: str) -> str:
    longest_inside = max(map(len, re.findall("`+", text)), default=0)
    fence = "`" * max(3, longest_inside + 1)
    return f"{fence}{language}\n{text.rstrip()}\n{fence}"


def literal(text: str) -> str:
    """Markdown that shows just this text."""
    return re.sub(r"[^\w\s]|_", lambda found: f"&#{ord(found[0])};", text)


def folded(summary: str, markdown: str, anchor: str) -> str:
    opening = f'<details id="{html.escape(anchor)}"><summary>{html.escape(summary)}</summary>'
    return f"{opening}\n\n{markdown}\n\n</details>\n\n"


def download(place: PurePosixPath, text: str) -> str:
    return f"[{literal(text)}](<path:files/{place}>)"


def buttons(*links: str) -> str:
    return "{.buttons}\n" + " ".join(links)
