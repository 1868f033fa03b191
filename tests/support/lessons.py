"""The course's notebooks, each executed once for all the tests that look at its outputs."""

import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import nbformat
import pytest
from filelock import FileLock

from ddp_tutorial.course.book.executed import keep
from ddp_tutorial.course.lessons import lessons_in
from support import ROOT

WORKSHOP = ("opening", "capstone", "questionnaire")
LESSONS = [*lessons_in(ROOT), *(ROOT / f"notebooks/workshop/{name}.ipynb" for name in WORKSHOP)]


def slow_if_about_clusters(lesson):
    """Those lessons start dozens of torchrun agents, which takes minutes."""
    about_clusters = lesson.stem in ("08_slurm", "09_kubernetes", "10_kubeflow")
    return pytest.param(lesson, id=lesson.stem, marks=[pytest.mark.slow] if about_clusters else [])


each_executed_lesson = pytest.mark.parametrize(
    "lesson", [slow_if_about_clusters(lesson) for lesson in LESSONS]
)


@dataclass
class Executions:
    """`folder` is shared by pytest's workers. It gets a copy of the course for each notebook."""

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
                        keep(nbformat.read(result, as_version=4), path, self.build)
        assert not errors.read_text(), errors.read_text()
        return nbformat.read(result, as_version=4)


def execute_in_new_course(course, notebook):
    """As a user's CI would. Returns the errors, if it fails."""
    init = [sys.executable, "-m", "ddp_tutorial", "init", course]
    for command in (init, ["git", "-C", course, "init"], ["git", "-C", course, "add", "."]):
        subprocess.run(command, check=True, capture_output=True)
    convert = [sys.executable, "-m", "jupyter", "nbconvert", "--to", "notebook", "--execute"]
    done = subprocess.run([*convert, notebook], cwd=course, capture_output=True, text=True)
    return f"Exit code {done.returncode}\n{done.stderr[-6000:]}" if done.returncode else ""
