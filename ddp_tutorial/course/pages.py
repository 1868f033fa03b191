"""The HTML edition: a page for each executed lesson, and an index."""

import html
import re
from pathlib import Path
from urllib.parse import quote

import nbformat
from nbconvert import HTMLExporter

from ddp_tutorial.course.lessons import all_lessons, lesson_title

INDEX = """<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<title>ddp-tutorial</title>
<style>
:root {{ color-scheme: light dark }}
body {{ font: 17px/1.8 system-ui, sans-serif; max-width: 42em; margin: 3em auto; padding: 0 1em }}
ul {{ list-style: none; padding: 0 }}
</style>
<h1>DistributedDataParallel, hands on</h1>
<p>Every output on these pages came from real ranks, on the machine that built them.</p>
<ul>
{items}
</ul></html>
"""
NAVIGATION = '<nav style="margin: 0 1em 1em"><a href="index.html">All lessons</a></nav>'


def write_page(notebook: nbformat.NotebookNode, source: Path, build: Path) -> None:
    # The pages need no script, so they ask the network for none.
    exporter = HTMLExporter(mathjax_url="", require_js_url="", exclude_anchor_links=True)
    page, _ = exporter.from_notebook_node(notebook, {"metadata": {"name": source.stem}})
    page = re.sub(r'href="(\d\d_\w+)\.ipynb', r'href="\1.html', page)
    page = page.replace('href="solutions/', 'href="../notebooks/solutions/')
    page = re.sub(r"(<body[^>]*>)", rf"\1{NAVIGATION}", page, count=1)
    (build / f"{source.stem}.html").write_text(page, encoding="utf-8")


def write_index(build: Path) -> Path:
    index = build / "index.html"
    titles = {path.stem: lesson_title(path) for path in all_lessons()}
    items = [
        f'<li><a href="{quote(page.name)}">{html.escape(titles.get(page.stem, page.stem))}</a></li>'
        for page in sorted(build.glob("*.html"))
        if page != index
    ]
    index.write_text(INDEX.format(items="\n".join(items)), encoding="utf-8")
    return index
