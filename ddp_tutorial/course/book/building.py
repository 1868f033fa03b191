"""Write the course as a Sphinx project, run Sphinx, and copy the book and slides to build/."""

import base64
import shutil
import subprocess
import sys
import tempfile
from fnmatch import fnmatchcase
from itertools import chain
from pathlib import Path, PurePosixPath

import nbformat
from filelock import FileLock

from ddp_tutorial.course.book import executed, setup_page
from ddp_tutorial.course.book.contents import PARTS, Contents, book_files
from ddp_tutorial.course.book.file_pages import file_page
from ddp_tutorial.course.book.job_files import JobFile, beside_its_script, template_job_files
from ddp_tutorial.course.book.markup import fenced
from ddp_tutorial.course.book.notebook_pages import notebook_page, notebook_path, without_outputs
from ddp_tutorial.course.notebooks import read_notebook
from ddp_tutorial.course.slides.deck import write_decks
from ddp_tutorial.errors import UsageError
from ddp_tutorial.files import writable_folder

SPHINX_FOLDER = Path(__file__).with_name("sphinx")


def build_book(build: Path) -> list[str]:
    """Build every page, and a slide deck for each executed notebook. Return the warnings."""
    lock = FileLock(writable_folder(build / executed.FOLDER) / ".lock")
    # Sphinx's working files contain local paths, so they must stay out of the published folder.
    with lock, tempfile.TemporaryDirectory() as scratch:
        source, site = writable_folder(Path(scratch, "source")), Path(scratch, "site")
        contents = Contents(book_files(), executed.load_executed(build))
        notebooks, warnings = read_notebooks(contents)
        warnings += write_source(source, notebooks, contents)
        warnings += run_sphinx(source, site)
        warnings += write_decks(site, contents)
        wrap_downloads_in_scripts(site)
        try:
            for folder in ("_images", "_downloads"):  # Their names change from run to run.
                shutil.rmtree(build / folder, ignore_errors=True)
            shutil.copytree(site, build, dirs_exist_ok=True)
        except OSError as error:
            raise UsageError(f"Cannot write the book to {build}: {str(error)[:200]}") from None
    return warnings


def read_notebooks(contents: Contents) -> tuple[dict[str, nbformat.NotebookNode], list[str]]:
    """Return the notebooks by page name, and a warning for each damaged one, which is skipped.

    A lesson that has not been executed is included without outputs.
    """
    notebooks, warnings = dict(contents.executed), []
    for page, rel_path in list(contents.sources.items()):
        if rel_path.suffix == ".ipynb":
            try:
                saved = read_notebook(contents.files[rel_path])
            except UsageError as error:
                warnings.append(str(error))
                del contents.sources[page]
            else:
                notebooks.setdefault(page, without_outputs(saved))
    return notebooks, warnings


def write_source(
    source: Path, notebooks: dict[str, nbformat.NotebookNode], contents: Contents
) -> list[str]:
    """Write the Sphinx project. Return the warnings."""

    def download_path(rel_path: PurePosixPath) -> Path:
        return writable_folder(source / "files" / rel_path.parent) / rel_path.name

    for rel_path, path in contents.files.items():
        if rel_path.suffix == ".sbatch":
            download_path(rel_path).write_bytes(beside_its_script(contents.read(rel_path)).encode())
        elif rel_path.suffix != ".ipynb":
            shutil.copyfile(path, download_path(rel_path))
    jobs, warnings = render_job_files(contents)
    for job in chain.from_iterable(jobs.values()):
        download_path(job.rel_path).write_bytes(job.text.encode())
    for page, notebook in notebooks.items():
        nbformat.write(notebook_page(page, notebook, contents), source / f"{page}.ipynb")
        nbformat.write(without_outputs(notebook), download_path(notebook_path(page, contents)))
    file_pages = [page for page in contents.sources if page not in notebooks]
    parts = group_into_parts([*notebooks, *file_pages], list(notebooks))
    listed = {page for pages in parts.values() for page in pages}
    for page in file_pages:
        front_matter = "" if page in listed else "---\norphan: true\n---\n"
        text = file_page(page, contents, jobs.get(page, []))
        if page == setup_page.PAGE:
            text = setup_page.with_ways_to_get_the_course(text, contents, source / "files")
        (source / f"{page}.md").write_text(front_matter + text, encoding="utf-8")
    front = (SPHINX_FOLDER / "front.md").read_text(encoding="utf-8")
    trees = [toctree(caption, pages) for caption, pages in parts.items() if pages]
    (source / "index.md").write_text("\n\n".join([front, *trees]), encoding="utf-8")
    return warnings


def render_job_files(contents: Contents) -> tuple[dict[str, list[JobFile]], list[str]]:
    """Return each template's job files by page name, and a warning for each that has none."""
    jobs, warnings = {}, []
    for page, rel_path in contents.sources.items():
        if rel_path.match("scripts/templates/*.py"):
            try:
                jobs[page] = template_job_files(contents.files[rel_path])
            except UsageError as error:  # A learner may have edited the template.
                warnings.append(f"{rel_path} has no job files in the book. {error}")
    return jobs, warnings


def group_into_parts(pages: list[str], notebooks: list[str]) -> dict[str, list[str]]:
    parts: dict[str, list[str]] = {caption: [] for caption in PARTS}
    ungrouped = sorted(pages)
    for caption, patterns in PARTS.items():
        for pattern in patterns:
            parts[caption] += [page for page in ungrouped if fnmatchcase(page, pattern)]
            ungrouped = [page for page in ungrouped if page not in parts[caption]]
    return parts | {"Your notebooks": [page for page in ungrouped if page in notebooks]}


def toctree(caption: str, pages: list[str]) -> str:
    options = [f":caption: {caption}", ":maxdepth: 1", ""]
    return fenced("\n".join([*options, *(f"/{page}" for page in pages)]), "{toctree}")


def run_sphinx(source: Path, site: Path) -> list[str]:
    options = ["-q", "--no-color", "-c", SPHINX_FOLDER, "-d", site.with_name("doctrees")]
    command = [sys.executable, "-m", "sphinx", *map(str, [*options, source, site])]
    result = subprocess.run(command, cwd=source, capture_output=True, text=True)
    stderr = result.stderr.replace(f"{source}/", "").strip()
    if result.returncode != 0:
        raise UsageError(f"The lessons' outputs were saved, but Sphinx failed:\n{stderr[-1500:]}")
    shutil.rmtree(site / "_sources", ignore_errors=True)  # Sphinx leaves this folder empty.
    return stderr.splitlines()


def wrap_downloads_in_scripts(site: Path) -> None:
    """Write a script for each download, for book.js.

    A page opened from file:// may load a script, but may not read or download another file.
    """
    for path in list(site.glob("_downloads/*/*")):
        encoded = base64.b64encode(path.read_bytes()).decode()
        Path(f"{path}.js").write_text(f'saveDownload("{encoded}");\n')
