"""Take a template and its job files from the book, as a reader does, without a browser."""

import shutil
import tempfile
from pathlib import Path, PurePosixPath
from unittest.mock import patch
from urllib.parse import unquote

from bs4 import BeautifulSoup

from ddp_tutorial.course.book import building
from ddp_tutorial.course.book.contents import book_files


def save_downloads(page, folder):
    """Save every download that a built page offers into `folder`, and return the files' names."""
    links = BeautifulSoup(page.read_text(), "html.parser").select("article a.download")
    folder.mkdir(parents=True, exist_ok=True)
    return [Path(shutil.copy(page.parent / unquote(link["href"]), folder)).name for link in links]


def download_train_ddp(folder):
    """Build a book of two templates' pages, and save what train_ddp.py's page offers."""
    paths = [PurePosixPath(f"scripts/templates/train_{name}.py") for name in ("single", "ddp")]
    files = {path: book_files()[path] for path in paths}
    with tempfile.TemporaryDirectory() as book, patch.object(building, "book_files", lambda: files):
        building.build_book(Path(book))
        return save_downloads(Path(book, "templates-train_ddp.html"), folder)
