"""Where the lessons are."""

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
    """The course inside the wheel or, in an editable install, the checkout."""
    package = Path(__file__).parents[1]
    return package / "_course" if (package / "_course").is_dir() else package.parent


def lessons_in(course: Path) -> list[Path]:
    notebooks = course.glob("notebooks/*.ipynb")
    return sorted(path for path in notebooks if LESSON_FILE.fullmatch(path.name))


def files_of(course: Path) -> list[Path]:
    """Its notebooks, scripts and docs, without what running them leaves behind."""
    found = []
    for part in ("notebooks", "scripts", "docs"):
        for folder, subfolders, names in os.walk(course / part):
            subfolders[:] = [name for name in subfolders if name not in IGNORED_FOLDERS]
            found += [Path(folder, name) for name in names if not name.endswith(IGNORED_SUFFIX)]
    return sorted(path for path in found if path.is_file())


def own_course() -> Path | None:
    """The learner's copy: the present folder or the nearest above it that has the lessons."""
    ours = {path.name for path in lessons_in(packaged_course())}
    for folder in (Path.cwd(), *Path.cwd().parents):
        if ours & {path.name for path in lessons_in(folder)}:
            return folder
    return None


def all_lessons() -> list[Path]:
    return lessons_in(own_course() or packaged_course())


def course_notebooks() -> list[Path]:
    """The lessons, with the workshop's notebooks around them in the order of teaching."""
    workshop = (own_course() or packaged_course()) / "notebooks" / "workshop"
    in_order = [
        workshop / "opening.ipynb",
        *all_lessons(),
        workshop / "capstone.ipynb",
        workshop / "questionnaire.ipynb",
    ]
    return [path for path in in_order if path.is_file()]


def find_lesson(name: str) -> Path:
    """A lesson by number or name, or any notebook by its path."""
    if name.endswith(".ipynb") and Path(name).is_file():
        return Path(name).absolute()
    matches = [
        path
        for path in course_notebooks()
        if name.zfill(2) in (path.name.partition("_")[0], path.stem, path.name)
    ]
    if len(matches) > 1:
        choices = " or ".join(path.stem for path in matches)
        raise UsageError(f"{name} could mean {choices}. Give the whole name of the one you want.")
    if matches:
        return matches[0]
    numbers = ", ".join(path.name[:2] for path in all_lessons())
    raise UsageError(f"There is no lesson {name!r}. Give one of {numbers}, or a notebook's path.")


def read_cells(path: Path) -> list[dict[str, Any]]:
    """The notebook's cells, each with its `source` as one string and its `tags`."""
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
            f"{path} is not a whole notebook ({error}). Save it again from Jupyter."
        ) from None


def read_notebook_text(path: Path) -> str:
    data = path.read_bytes()
    return data.decode(json.detect_encoding(data))


def lesson_title(path: Path) -> str:
    for cell in read_cells(path):
        if cell["type"] == "markdown" and (heading := re.match(r"#+ +(.*)", cell["source"])):
            return heading[1].strip()
    return path.stem
