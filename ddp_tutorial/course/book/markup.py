"""Small helpers that write MyST Markdown."""

import html
import re
from pathlib import PurePosixPath


def fenced(text: str, language: str) -> str:
    longest_inside = max(map(len, re.findall("`+", text)), default=0)
    fence = "`" * max(3, longest_inside + 1)
    return f"{fence}{language}\n{text.rstrip()}\n{fence}"


def escape_markdown(text: str) -> str:
    """Escape all punctuation, so that Markdown shows the text unchanged."""
    return re.sub(r"[^\w\s]|_", lambda found: f"&#{ord(found[0])};", text)


def details_block(summary: str, markdown: str, anchor: str) -> str:
    opening = f'<details id="{html.escape(anchor)}"><summary>{html.escape(summary)}</summary>'
    return f"{opening}\n\n{markdown}\n\n</details>\n\n"


def download_link(rel_path: PurePosixPath, text: str) -> str:
    return f"[{escape_markdown(text)}](<path:files/{rel_path}>)"


def buttons(*links: str) -> str:
    return "{.buttons}\n" + " ".join(links)
