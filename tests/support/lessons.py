"""The course's notebooks, each executed once for all the tests that look at its outputs."""

import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import nbformat
import pytest
from filelock import FileLock

from ddp_tutorial.course.book.executed import save_executed
from ddp_tutorial.course.lessons import lessons_in
from support import ROOT

CORE_LESSONS = ("00", "01", "02", "03", "04", "05")
WORKSHOP = ("opening", "capstone", "questionnaire")
LESSONS = [*lessons_in(ROOT), *(ROOT / f"notebooks/workshop/{name}.ipynb" for name in WORKSHOP)]


def slow_unless_core(lesson):
    is_core = lesson.name[:2] in CORE_LESSONS
    return pytest.param(lesson, id=lesson.stem, marks=[] if is_core else [pytest.mark.slow])


each_lesson = pytest.mark.parametrize("lesson", LESSONS, ids=lambda path: path.stem)
each_executed_lesson = pytest.mark.parametrize(
    "lesson", [slow_unless_core(lesson) for lesson in LESSONS]
)


@dataclass
class Executions:
    """Executes each notebook on first use, in its own copy of the course.

    `folder` is shared by all pytest-xdist workers, and a file lock stops two of them from executing
    the same notebook.
    """

    folder: Path

    @property
    def build(self):
        return self.folder / "build"

    def course_of(self, lesson):
        return self.folder / lesson.stem

    def notebook(self, lesson):
        course = self.course_of(lesson)
        path, errors = course / lesson.relative_to(ROOT), self.folder / f"{lesson.stem}.errors"
        result = path.with_suffix(".nbconvert.ipynb")
        with FileLock(self.folder / f"{lesson.stem}.lock"):
            if not errors.exists():
                errors.write_text(execute_in_new_course(course, path))
                if result.exists():
                    with pytest.MonkeyPatch.context() as patch:
                        patch.chdir(course)
                        save_executed(nbformat.read(result, as_version=4), path, self.build)
        assert not errors.read_text(), errors.read_text()
        return nbformat.read(result, as_version=4)


def execute_in_new_course(course, notebook):
    """Execute the notebook with nbconvert. Return its errors, or "" if it passes."""
    init = [sys.executable, "-m", "ddp_tutorial", "init", course]
    for command in (init, ["git", "-C", course, "init"], ["git", "-C", course, "add", "."]):
        subprocess.run(command, check=True, capture_output=True)
    convert = [sys.executable, "-m", "jupyter", "nbconvert", "--to", "notebook", "--execute"]
    done = subprocess.run([*convert, notebook], cwd=course, capture_output=True, text=True)
    return f"Exit code {done.returncode}\n{done.stderr[-6000:]}" if done.returncode else ""
