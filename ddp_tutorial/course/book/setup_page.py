"""Tell a reader how to get the course: from its repository, or else as a wheel in the book."""

from pathlib import Path, PurePosixPath

import nbformat

from ddp_tutorial.course.book.address import repository_address
from ddp_tutorial.course.book.contents import LANGUAGES, Contents
from ddp_tutorial.course.book.markup import buttons, download_link, fenced
from ddp_tutorial.course.book.notebook_pages import without_outputs
from ddp_tutorial.course.book.wheel import write_wheel
from ddp_tutorial.course.notebooks import read_notebook

PAGE = "docs-setup"
PLACEHOLDER = "git+URL_OF_THIS_REPOSITORY"


def with_ways_to_get_the_course(markdown: str, contents: Contents, downloads: Path) -> str:
    """Add a first section to the set-up page, and fill in what its commands install."""
    if address := repository_address():
        requirement = f"git+{address}"
        blocks = [f"The course's repository is <{address}>. Clone it, or install from it:"]
    else:
        wheel = write_wheel(published_files(contents), downloads)
        requirement = f"./{wheel.name}"
        blocks = [
            buttons(download_link(PurePosixPath(wheel.name), f"Download {wheel.name}")),
            "This wheel holds the lessons, the templates, the tools and the sample data. pip "
            "fetches torch and the other libraries. On a hosted notebook, upload the wheel first. "
            "On your own machine, run these commands in the folder that you saved it to:",
        ]
    commands = [
        "python3 -m venv .venv && source .venv/bin/activate",
        f'pip install "{requirement}"',
        "ddp-tutorial init course && cd course",
        "jupyter lab notebooks/00_setup.ipynb",
    ]
    section = "\n\n".join(["## Get the course", *blocks, fenced("\n".join(commands), "bash")])
    introduction, heading, rest = markdown.replace(PLACEHOLDER, requirement).partition("\n## ")
    return f"{introduction}\n{section}\n{heading}{rest}"


def published_files(contents: Contents) -> dict[str, bytes]:
    """The kinds of file that the book shows, with notebooks cleared of their outputs."""
    files = {}
    for rel_path, path in contents.files.items():
        if rel_path.suffix in (".md", ".png", *LANGUAGES):
            files[str(rel_path)] = path.read_bytes()
        elif rel_path.suffix == ".ipynb" and rel_path in contents.sources.values():
            notebook = without_outputs(read_notebook(path))
            files[str(rel_path)] = f"{nbformat.writes(notebook)}\n".encode()
    return files
