"""Store executed notebooks in build/, so that running one lesson keeps the others' outputs."""

import base64
import copy
import mimetypes
import re
import sys
import tempfile
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import nbformat
from nbformat import NotebookNode

from ddp_tutorial.course.lessons import own_course, packaged_course
from ddp_tutorial.files import writable_folder, write_text

FOLDER = "executed"
SPHINX_PAGES = ("index", "search", "genindex")
# What Sphinx, its theme or a URL would read as syntax, and endings that mean another kind of page.
UNSAFE_IN_NAME = re.compile(
    r"""[<>'"`\\&#?%*:|$\[\]{}]|[^\S ]|[\x00-\x1f]|^[ .]| $| (?= )|\.(?=(slides|ipynb|md|rst)$)"""
)
GENERIC_FOLDERS = ("/", "/tmp", "/usr", "/usr/local")
IMAGE_LINK = re.compile(r"(!\[[^\]]*\]\()([^()\s]+)")


def notebook_page_name(path: Path) -> str:
    if UNSAFE_IN_NAME.search(path.stem):
        # The checksum keeps apart two names that differ only in such characters.
        return f"{UNSAFE_IN_NAME.sub('-', path.stem)}-{zlib.crc32(path.stem.encode()):08x}"
    return f"{path.stem}-notebook" if path.stem in SPHINX_PAGES else path.stem


def save_executed(notebook: NotebookNode, source: Path, build: Path) -> None:
    """Save a copy of the notebook with its images embedded and local paths hidden."""
    notebook = copy.deepcopy(notebook)
    hide_paths = path_hider(source)
    for cell in notebook.cells:
        if cell.cell_type == "markdown":
            cell.source = embed_images(cell, source.parent)
        for output in cell.get("outputs", []):
            output.update(map_texts(output, hide_paths))
    folder = writable_folder(build / FOLDER)
    write_text(folder / f"{notebook_page_name(source)}.ipynb", nbformat.writes(notebook))


def load_executed(build: Path) -> dict[str, NotebookNode]:
    oldest_first = sorted((build / FOLDER).glob("*.ipynb"), key=lambda path: path.stat().st_mtime)
    paths = {notebook_page_name(path): path for path in oldest_first}
    return {page: nbformat.read(paths[page], as_version=4) for page in sorted(paths)}


def path_hider(source: Path) -> Callable[[str], str]:
    """Return a function that replaces this machine's folders in a text with placeholders."""
    placeholders = {
        source.parent: "/path/to/notebooks",
        Path.cwd(): "/path/to/course",
        Path(__file__).parents[3]: "/path/to/packages",
        packaged_course(): "/path/to/course",
        own_course() or packaged_course(): "/path/to/course",
        Path(tempfile.gettempdir()): "/tmp",
        Path(sys.base_prefix): "/path/to/python",
        Path(sys.prefix): "/path/to/venv",
        Path.home(): "/path/to/home",
    }
    names = {
        str(variant): name
        for folder, name in placeholders.items()
        for variant in (folder, folder.resolve())
        if str(variant) not in GENERIC_FOLDERS
    }
    longest_first = "|".join(map(re.escape, sorted(names, key=len, reverse=True)))
    # A traceback colours its paths, so one may follow the "m" that ends a colour code.
    whole_folder = re.compile(rf"(?:(?<![\w.])|(?<=\dm))(?:{longest_first})(?![\w-])")
    return lambda text: whole_folder.sub(lambda found: names[found[0]], text)


def map_texts(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {
            key: item if key.startswith("image/") else map_texts(item, change)
            for key, item in value.items()
        }
    if isinstance(value, list):
        return [map_texts(item, change) for item in value]
    return change(value) if isinstance(value, str) else value


def embed_images(cell: NotebookNode, folder: Path) -> str:
    attachments = cell.pop("attachments", {})

    def embed(found: re.Match) -> str:
        target = unquote(found[2])
        if attached := attachments.get(target.removeprefix("attachment:")):
            kind, encoded = next(iter(attached.items()))
        elif ":" not in target and (folder / target).is_file():
            kind = mimetypes.guess_type(target)[0]
            encoded = base64.b64encode((folder / target).read_bytes()).decode()
        else:
            return found[0]
        return f"{found[1]}data:{kind};base64,{''.join(encoded.split())}"

    return IMAGE_LINK.sub(embed, cell.source)
