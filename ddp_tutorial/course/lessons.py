"""Find the course's notebooks and files, and read a notebook's cells."""

import json
import os
import re
from pathlib import Path
from typing import Any

from ddp_tutorial.errors import UsageError

LESSON_FILE = re.compile(r"\d\d_\w+\.ipynb")
IGNORED_FOLDERS = ("runs", "build", "__pycache__", ".ipynb_checkpoints")
IGNORED_SUFFIX = ".nbconvert.ipynb"


def packaged_course() -> Path:
    """Return the course folder inside the wheel, or the checkout in an editable install."""
    package = Path(__file__).parents[1]
    return package / "_course" if (package / "_course").is_dir() else package.parent


def lessons_in(course: Path) -> list[Path]:
    notebooks = course.glob("notebooks/*.ipynb")
    return sorted(path for path in notebooks if LESSON_FILE.fullmatch(path.name))


def files_of(course: Path) -> list[Path]:
    """List the course's notebooks, scripts and docs, without run outputs and backups."""
    skipped = (IGNORED_SUFFIX, ".bak")  # `export` keeps a file that it replaces as NAME.py.1.bak.
    found = []
    for part in ("notebooks", "scripts", "docs"):
        for folder, subfolders, names in os.walk(course / part):
            subfolders[:] = [name for name in subfolders if name not in IGNORED_FOLDERS]
            found += [Path(folder, name) for name in names if not name.endswith(skipped)]
    return sorted(path for path in found if path.is_file())


def own_course() -> Path | None:
    """Return the learner's copy: the working directory or its nearest parent with lessons in it."""
    lesson_names = {path.name for path in lessons_in(packaged_course())}
    for folder in (Path.cwd(), *Path.cwd().parents):
        if lesson_names & {path.name for path in lessons_in(folder)}:
            return folder
    return None


def all_lessons() -> list[Path]:
    return lessons_in(own_course() or packaged_course())


def course_notebooks() -> list[Path]:
    """List the lessons and the workshop's notebooks, in teaching order."""
    workshop = (own_course() or packaged_course()) / "notebooks" / "workshop"
    in_order = [
        workshop / "opening.ipynb",
        *all_lessons(),
        workshop / "capstone.ipynb",
        workshop / "questionnaire.ipynb",
    ]
    return [path for path in in_order if path.is_file()]


def find_lesson(name: str) -> Path:
    """Find a lesson by number or name, or any notebook by its path.

    A number that two notebooks share is an error.
    """
    if name.endswith(".ipynb") and Path(name).is_file():
        return Path(name).absolute()
    matches = [
        path
        for path in course_notebooks()
        if name.zfill(2) in (path.name.partition("_")[0], path.stem, path.name)
    ]
    if len(matches) > 1:
        choices = " or ".join(path.stem for path in matches)
        raise UsageError(f"{name} could mean {choices}. Give the full name of the one you want.")
    if matches:
        return matches[0]
    numbers = ", ".join(path.name[:2] for path in all_lessons())
    raise UsageError(f"There is no lesson {name!r}. Give one of {numbers}, or a notebook's path.")


def read_cells(path: Path) -> list[dict[str, Any]]:
    """Return each cell as a dict with its `type`, its `source` as one string, and its `tags`."""
    try:
        cells = json.loads(read_notebook_text(path))["cells"]
        return [
            {
                "type": cell["cell_type"],
                "source": "".join(cell["source"]).replace("\r\n", "\n"),
                "tags": cell.get("metadata", {}).get("tags", []),
            }
            for cell in cells
        ]
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise UsageError(
            f"{path} is not a valid notebook ({error}). Save it again from Jupyter."
        ) from None


def read_notebook_text(path: Path) -> str:
    data = path.read_bytes()
    return data.decode(json.detect_encoding(data))


def lesson_title(path: Path) -> str:
    for cell in read_cells(path):
        if cell["type"] == "markdown" and (heading := re.match(r"#+ +(.*)", cell["source"])):
            return heading[1].strip()
    return path.stem
