"""What is in the book, what each page is called, and where a link between two files leads."""

import posixpath
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from urllib.parse import unquote

from nbformat import NotebookNode

from ddp_tutorial.course.book.executed import page_of_notebook
from ddp_tutorial.course.lessons import LESSON_FILE, files_of, own_course, packaged_course

# Shell patterns of pages, in the sidebar's order. A page belongs to the first that it matches.
PARTS = {
    "Start": ["docs-setup", "opening"],
    "Core": ["0[0-5]_*"],
    "Real jobs": ["0[67]_*"],
    "Clusters": ["0[89]_*", "10_*"],
    "Mastery": ["1[1-3]_*"],
    "Your own work": ["1[4-6]_*"],
    "Take home": [
        "scripts-README",
        "docs-templates",
        *(f"templates-train_{name}" for name in ("single", "ddp", "resumable", "streaming", "lm")),
        "docs-checklist",
    ],
    "Workshop": ["docs-teaching", "docs-book", "capstone", "questionnaire"],
    "Manual": [
        *(f"docs-{name}" for name in ("check", "clusters", "troubleshooting", "reference")),
        *(f"docs-{name}" for name in ("formats", "performance", "glossary", "contributing")),
        "docs-*",
    ],
}
LANGUAGES = {".py": "python", ".yaml": "yaml", ".sbatch": "bash"}
CODE_OR_LINK = re.compile(
    r"(?P<ticks>`+)[^`].*?(?P=ticks)"
    r"|(?P<picture>!?)\[(?P<text>[^\[\]]*)\]\((?P<path>[^()\s:#]+)(?P<anchor>#[^()\s]*)?\)",
    re.DOTALL,
)


def page_of(place: PurePosixPath) -> str | None:
    """The page of a file of the course. All pages lie in one folder, under released names."""
    if place.suffix == ".ipynb":
        return page_of_notebook(Path(place))
    if place.parent.name in ("solutions", "slides") or place.name == "questions.yaml":
        return None
    if place.suffix == ".md" or place.suffix in LANGUAGES:
        return f"{place.parent.name}-{place.stem}"
    return None


def files_for_book() -> dict[PurePosixPath, Path]:
    """By their place in the course. The learner's copy of a file comes before the package's.

    Of the learner's other files, only outlines go in: the book may be published.
    """
    package, own = packaged_course(), own_course() or packaged_course()
    found = {path.relative_to(package): path for path in files_of(package)}
    for path in files_of(own):
        place = path.relative_to(own)
        if place in found or place.match("notebooks/slides/*.md"):
            found[place] = path
    return {
        PurePosixPath(place.as_posix()): path
        for place, path in found.items()
        if place.suffix != ".ipynb" or is_taught(place)
    }


def is_taught(notebook: Path) -> bool:
    return bool(LESSON_FILE.fullmatch(notebook.name)) or notebook.parent.name == "workshop"


@dataclass
class Contents:
    files: dict[PurePosixPath, Path]
    executed: dict[str, NotebookNode]

    def __post_init__(self) -> None:
        self.places = {page: place for place in self.files if (page := page_of(place))}

    def folder_of(self, page: str) -> PurePosixPath:
        """A notebook from elsewhere is read as if it lay among the lessons."""
        return self.places[page].parent if page in self.places else PurePosixPath("notebooks")

    def read(self, place: PurePosixPath | str) -> str:
        return self.files[PurePosixPath(place)].read_text(encoding="utf-8-sig", errors="replace")

    def relink(
        self, markdown: str, folder: PurePosixPath, address: Callable[[str, str], str]
    ) -> str:
        """Point each link to a file at `address(its page, its anchor)`. With no page, unlink it."""

        def replace(found: re.Match) -> str:
            if found["ticks"]:
                return found[0]
            place = PurePosixPath(posixpath.normpath(folder / unquote(found["path"])))
            if found["picture"]:
                return f"![{found['text']}](<files/{place}>)" if place in self.files else found[0]
            target = page_of(place)
            if target in self.places or target in self.executed:
                return f"[{found['text']}](<{address(target, found['anchor'] or '')}>)"
            return found["text"]

        return CODE_OR_LINK.sub(replace, markdown)

    def for_sphinx(self, markdown: str, page: str) -> str:
        def source_file(target: str, anchor: str) -> str:
            is_notebook = target in self.executed or self.places[target].suffix == ".ipynb"
            return f"{target}{'.ipynb' if is_notebook else '.md'}{anchor}"

        return self.relink(markdown, self.folder_of(page), source_file)
