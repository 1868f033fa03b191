import re
import subprocess
import sys

import nbformat
import pytest

from ddp_tutorial.course.lessons import lessons_in
from support import ROOT

LESSONS = lessons_in(ROOT)
each_lesson = pytest.mark.parametrize("lesson", LESSONS, ids=lambda path: path.stem)


def git(*args):
    return subprocess.run(["git", *args], check=True, capture_output=True, text=True).stdout


@each_lesson
def test_it_executes_alone_and_leaves_git_clean(lesson, cli):
    cli("init", ".")
    git("init")
    git("add", ".")
    before = git("status", "--porcelain")
    command = ["-m", "jupyter", "nbconvert", "--to", "notebook", "--execute"]
    done = subprocess.run(
        [sys.executable, *command, f"notebooks/{lesson.name}"], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-6000:]
    assert git("status", "--porcelain") == before
    executed = nbformat.read(f"notebooks/{lesson.stem}.nbconvert.ipynb", as_version=4)
    outputs = [output for cell in executed.cells for output in cell.get("outputs", [])]
    assert not [output.text for output in outputs if output.get("name") == "stderr"]
    for output in outputs:
        if "image/png" in output.get("data", {}):
            assert output.metadata["image/png"]["alt"]


@each_lesson
def test_it_is_stored_without_outputs_and_its_links_lead_somewhere(lesson):
    notebook = nbformat.read(lesson, as_version=4)
    nbformat.validate(notebook)
    for cell in notebook.cells:
        assert not cell.get("outputs") and not cell.get("execution_count")
        if cell.cell_type == "markdown":
            for target in re.findall(r"\]\((?!https?:)([^)#]+)", cell.source):
                assert (lesson.parent / target).exists()
