"""Laying the course out for Sphinx, running it, and putting the book and the decks in the build."""

import base64
import html
import shutil
import subprocess
import sys
import tempfile
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath
from urllib.parse import quote

import nbformat
from filelock import FileLock

from ddp_tutorial.course.book import executed
from ddp_tutorial.course.book.contents import PARTS, Contents, files_for_book
from ddp_tutorial.course.book.file_pages import file_page
from ddp_tutorial.course.book.markup import fenced
from ddp_tutorial.course.book.notebook_pages import SOLUTION_LINK, notebook_page, notebook_place
from ddp_tutorial.course.notebooks import read_notebook
from ddp_tutorial.course.slides.deck import write_decks
from ddp_tutorial.errors import UsageError
from ddp_tutorial.files import writable_folder

SPHINX_FOLDER = Path(__file__).with_name("sphinx")


def build_book(build: Path) -> list[str]:
    """Every page, and a deck for each notebook that has been executed. Returns the warnings."""
    lock = FileLock(writable_folder(build / executed.FOLDER) / ".lock")
    # Sphinx's working files name this machine's folders, so they stay out of the build.
    with lock, tempfile.TemporaryDirectory() as scratch:
        source, site = Path(scratch, "source"), Path(scratch, "site")
        contents = Contents(files_for_book(), executed.kept(build))
        notebooks, warnings = read_notebooks(contents)
        write_source(source, notebooks, contents)
        warnings += run_sphinx(source, site)
        warnings += write_decks(site, contents)
        lead_solutions_to_lessons(site, notebooks)
        wrap_downloads_in_scripts(site)
        try:
            for folder in ("_images", "_downloads"):  # Their names change from run to run.
                shutil.rmtree(build / folder, ignore_errors=True)
            shutil.copytree(site, build, dirs_exist_ok=True)
        except OSError as error:
            raise UsageError(f"Cannot write the book to {build}: {str(error)[:200]}") from None
    return warnings


def read_notebooks(contents: Contents) -> tuple[dict[str, nbformat.NotebookNode], list[str]]:
    """The executed ones, and the other lessons as saved. A damaged one costs only its own page."""
    notebooks, warnings = dict(contents.executed), []
    for page, place in list(contents.places.items()):
        if place.suffix == ".ipynb":
            try:
                saved = read_notebook(contents.files[place])
            except UsageError as error:
                warnings.append(str(error))
                del contents.places[page]
            else:
                notebooks.setdefault(page, without_outputs(saved))
    return notebooks, warnings


def without_outputs(notebook: nbformat.NotebookNode) -> nbformat.NotebookNode:
    clean = nbformat.from_dict(notebook)
    for cell in clean.cells:
        if cell.cell_type == "code":
            cell.update(outputs=[], execution_count=None)
    return clean


def write_source(
    source: Path, notebooks: dict[str, nbformat.NotebookNode], contents: Contents
) -> None:
    def for_download(place: PurePosixPath) -> Path:
        return writable_folder(source / "files" / place.parent) / place.name

    for place, path in contents.files.items():
        if place.suffix != ".ipynb":
            shutil.copyfile(path, for_download(place))
    for page, notebook in notebooks.items():
        nbformat.write(notebook_page(page, notebook, contents), source / f"{page}.ipynb")
        nbformat.write(without_outputs(notebook), for_download(notebook_place(page, contents)))
    file_pages = [page for page in contents.places if page not in notebooks]
    parts = in_parts([*notebooks, *file_pages], list(notebooks))
    listed = {page for pages in parts.values() for page in pages}
    for page in file_pages:
        heading = "" if page in listed else "---\norphan: true\n---\n"
        (source / f"{page}.md").write_text(heading + file_page(page, contents), encoding="utf-8")
    front = (SPHINX_FOLDER / "front.md").read_text(encoding="utf-8")
    trees = [contents_list(caption, pages) for caption, pages in parts.items() if pages]
    (source / "index.md").write_text("\n\n".join([front, *trees]), encoding="utf-8")


def in_parts(pages: list[str], notebooks: list[str]) -> dict[str, list[str]]:
    parts: dict[str, list[str]] = {caption: [] for caption in PARTS}
    left = sorted(pages)
    for caption, patterns in PARTS.items():
        for pattern in patterns:
            parts[caption] += [page for page in left if fnmatchcase(page, pattern)]
            left = [page for page in left if page not in parts[caption]]
    return parts | {"Your notebooks": [page for page in left if page in notebooks]}


def contents_list(caption: str, pages: list[str]) -> str:
    options = [f":caption: {caption}", ":maxdepth: 1", ""]
    return fenced("\n".join([*options, *(f"/{page}" for page in pages)]), "{toctree}")


def run_sphinx(source: Path, site: Path) -> list[str]:
    options = ["-q", "--no-color", "-c", SPHINX_FOLDER, "-d", site.with_name("doctrees")]
    command = [sys.executable, "-m", "sphinx", *map(str, [*options, source, site])]
    done = subprocess.run(command, cwd=source, capture_output=True, text=True)
    said = done.stderr.replace(f"{source}/", "").strip()
    if done.returncode != 0:
        raise UsageError(f"The lessons' outputs are kept, but Sphinx failed:\n{said[-1500:]}")
    shutil.rmtree(site / "_sources", ignore_errors=True)  # It is made, and left empty.
    return said.splitlines()


def wrap_downloads_in_scripts(site: Path) -> None:
    """For book.js. From file://, a page may load a script, but may not read or save a file."""
    for path in list(site.glob("_downloads/*/*")):
        encoded = base64.b64encode(path.read_bytes()).decode()
        Path(f"{path}.js").write_text(f'saveDownload("{encoded}");\n')


def lead_solutions_to_lessons(site: Path, notebooks: dict[str, nbformat.NotebookNode]) -> None:
    """The address of a solution is released, and leads to its place in the lesson."""
    for page, notebook in notebooks.items():
        for cell in notebook.cells:
            for name in SOLUTION_LINK.findall(cell.source):
                target = html.escape(f"{quote(page)}.html#solution-{name}")
                (site / f"solutions-{name}.html").write_text(
                    f'<!doctype html><meta http-equiv="refresh" content="0; url={target}">'
                    f'<title>Solution</title><a href="{target}">The solution is in its lesson.</a>'
                )
