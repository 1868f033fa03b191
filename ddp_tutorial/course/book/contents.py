"""The book's files, the names of their pages, and the links between them."""

import posixpath
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from urllib.parse import unquote

from nbformat import NotebookNode

from ddp_tutorial.course.book.executed import notebook_page_name
from ddp_tutorial.course.lessons import LESSON_FILE, files_of, own_course, packaged_course

# The sidebar's sections, as glob patterns of page names. A page goes where it first matches.
PARTS = {
    "Start": ["docs-setup", "opening"],
    "Core": ["0[0-5]_*"],
    "Real jobs": ["0[67]_*"],
    "Clusters": ["0[89]_*", "10_*"],
    "Mastery": ["1[1-3]_*"],
    "Your own work": ["1[4-7]_*"],
    "Take home": [
        "scripts-README",
        "docs-templates",
        *(f"templates-train_{name}" for name in ("single", "ddp", "resumable", "streaming", "lm")),
        "templates-finetune_lm",
        "docs-checklist",
    ],
    "Workshop": ["docs-teaching", "docs-book", "capstone", "questionnaire"],
    "Manual": [
        *(f"docs-{name}" for name in ("check", "profile", "clusters", "troubleshooting")),
        *(f"docs-{name}" for name in ("reference", "formats", "performance", "glossary")),
        "docs-contributing",
        "docs-*",
    ],
}
LANGUAGES = {".py": "python", ".yaml": "yaml", ".sbatch": "bash"}
CODE_OR_LINK = re.compile(
    r"(?P<ticks>`+)[^`].*?(?P=ticks)"
    r"|(?P<image>!?)\[(?P<text>[^\[\]]*)\]\((?P<path>[^()\s:#]+)(?P<anchor>#[^()\s]*)?\)",
    re.DOTALL,
)


def page_name(rel_path: PurePosixPath) -> str | None:
    """Return the name of a course file's page, or None if it has none. Pages share one folder."""
    if rel_path.suffix == ".ipynb":
        return notebook_page_name(Path(rel_path))
    if rel_path.parent.name in ("solutions", "slides") or rel_path.name == "questions.yaml":
        return None
    if rel_path.suffix == ".md" or rel_path.suffix in LANGUAGES:
        return f"{rel_path.parent.name}-{rel_path.stem}"
    return None


def book_files() -> dict[PurePosixPath, Path]:
    """Map each path relative to the course to its file, preferring the learner's copy.

    The book may be published, so files that the learner added are left out, except slide outlines.
    """
    package, own = packaged_course(), own_course() or packaged_course()
    found = {path.relative_to(package): path for path in files_of(package)}
    for path in files_of(own):
        rel_path = path.relative_to(own)
        if rel_path in found or rel_path.match("notebooks/slides/*.md"):
            found[rel_path] = path
    return {
        PurePosixPath(rel_path.as_posix()): path
        for rel_path, path in found.items()
        if rel_path.suffix != ".ipynb" or is_course_notebook(rel_path)
    }


def is_course_notebook(notebook: Path) -> bool:
    return bool(LESSON_FILE.fullmatch(notebook.name)) or notebook.parent.name == "workshop"


@dataclass
class Contents:
    """The book's files by relative path, and the executed notebooks by page name."""

    files: dict[PurePosixPath, Path]
    executed: dict[str, NotebookNode]

    def __post_init__(self) -> None:
        self.sources = {page: rel_path for rel_path in self.files if (page := page_name(rel_path))}

    def folder_of(self, page: str) -> PurePosixPath:
        """Return the folder that a page's links are relative to: notebooks/ for an outside file."""
        return self.sources[page].parent if page in self.sources else PurePosixPath("notebooks")

    def read(self, rel_path: PurePosixPath | str) -> str:
        return self.files[PurePosixPath(rel_path)].read_text(encoding="utf-8-sig", errors="replace")

    def relink(
        self, markdown: str, folder: PurePosixPath, make_url: Callable[[str, str], str]
    ) -> str:
        """Point each link to a file at `make_url(page, anchor)`. Unlink files with no page."""

        def replace(found: re.Match) -> str:
            if found["ticks"]:
                return found[0]
            rel_path = PurePosixPath(posixpath.normpath(folder / unquote(found["path"])))
            if found["image"]:
                if rel_path not in self.files:
                    return found[0]
                return f"![{found['text']}](<files/{rel_path}>)"
            target = page_name(rel_path)
            if target in self.sources or target in self.executed:
                return f"[{found['text']}](<{make_url(target, found['anchor'] or '')}>)"
            return found["text"]

        return CODE_OR_LINK.sub(replace, markdown)

    def relink_for_sphinx(self, markdown: str, page: str) -> str:
        def source_file(target: str, anchor: str) -> str:
            is_notebook = target in self.executed or self.sources[target].suffix == ".ipynb"
            return f"{target}{'.ipynb' if is_notebook else '.md'}{anchor}"

        return self.relink(markdown, self.folder_of(page), source_file)
