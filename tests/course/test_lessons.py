"""Every lesson executes cleanly, and follows the course's conventions."""

import ast
import re
import subprocess
from itertools import takewhile
from pathlib import Path

import nbformat
import pytest

from ddp_tutorial import lab
from ddp_tutorial.course.book.contents import Contents, book_files
from ddp_tutorial.course.lessons import find_lesson, lessons_in, read_cells
from ddp_tutorial.course.notebooks import read_notebook
from ddp_tutorial.course.run import execute
from ddp_tutorial.course.slides.deck import slides_for
from ddp_tutorial.course.slides.outline import PREDICT
from support import ROOT, require
from support.lessons import each_executed_lesson, each_lesson


def slide_warnings(lesson, notebook):
    _, warnings = slides_for(lesson.stem, Contents(book_files(), {lesson.stem: notebook}))
    return warnings


@each_executed_lesson
def test_it_executes_cleanly_and_matches_its_slides(lesson, executions):
    executed = executions.notebook(lesson)
    status = ["git", "-C", executions.course_of(lesson), "status", "--porcelain"]
    files = subprocess.check_output(status, text=True).splitlines()
    assert {line[:2] for line in files} == {"A "}, "the lesson changed or created a tracked file"
    outputs = [output for cell in executed.cells for output in cell.get("outputs", [])]
    assert not [output.text for output in outputs if output.get("name") == "stderr"]
    for output in outputs:
        if "image/png" in output.get("data", {}):
            assert output.metadata["image/png"]["alt"]
    texts = [output.get("data", {}).get("text/plain", output.get("text", "")) for output in outputs]
    assert not [text for text in texts if re.search(r"\w+Warning|\[[WE]\d{4} ", text)]
    require(not [text for text in texts if "%pip install" in text], "the extra `frameworks`")
    exercises = sum("exercise" in cell.metadata.get("tags", []) for cell in executed.cells)
    assert sum("Not yet" in text for text in texts) == exercises + (lesson.stem == "capstone")
    max_exercises = {"02": 5, "08": 4}.get(lesson.name[:2], 3)
    if lesson.name[:2].isdecimal() and lesson.name[:2] != "00":
        assert 2 <= exercises <= max_exercises
    assert not slide_warnings(lesson, executed)


@each_lesson
def test_its_slides_quote_code_and_questions_that_exist(lesson):
    """This needs no execution. Quoted outputs are checked by the test above."""
    warnings = slide_warnings(lesson, read_notebook(lesson))
    assert not [warning for warning in warnings if not re.search("```(output|figure) ", warning)]


@each_lesson
def test_it_is_stored_without_outputs_and_has_no_broken_links(lesson):
    notebook = nbformat.read(lesson, as_version=4)
    nbformat.validate(notebook)
    for cell in notebook.cells:
        assert not cell.get("outputs") and not cell.get("execution_count")
        if cell.cell_type == "markdown":
            assert cell.source.count("**Predict") == len(PREDICT.findall(cell.source))
            for target in re.findall(r"\]\((?!https?:)([^)#]+)", cell.source):
                assert (lesson.parent / target).exists()


def code_of(lesson):
    cells = read_cells(lesson)
    return [ast.parse(cell["source"]) for cell in cells if cell["type"] in ("code", "raw")]


@each_lesson
def test_it_imports_only_the_public_api_and_every_assert_has_a_message(lesson):
    for node in (node for cell in code_of(lesson) for node in ast.walk(cell)):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("ddp_tutorial"):
            assert node.module in ("ddp_tutorial", "ddp_tutorial.lab")
        if isinstance(node, ast.Import):
            assert not any(alias.name.startswith("ddp_tutorial") for alias in node.names)
        if isinstance(node, ast.Assert):
            assert node.msg, ast.unparse(node)


@pytest.mark.parametrize("lesson", lessons_in(ROOT), ids=lambda path: path.stem)
def test_it_ends_with_sources_to_read(lesson):
    ending = "\n".join(cell["source"] for cell in read_cells(lesson)[-2:])
    assert 2 <= ending.partition("## Read next")[2].count("](https://") <= 3


@each_lesson
def test_a_script_that_it_writes_does_not_call_main_on_import(lesson):
    """DataLoader workers import the main script on macOS, and everywhere from Python 3.14."""
    for cell in read_cells(lesson):
        assert not re.search(r"(?m)^\w+\.main\(", cell["source"])


@pytest.mark.slow
def test_lesson_16_passes_without_the_frameworks_and_says_how_to_get_them():
    notebook = read_notebook(find_lesson("16"))
    # The sections from nn.DataParallel on use no framework.
    notebook.cells = list(
        takewhile(lambda cell: not re.match(r"## .*nn\.DataParallel", cell.source), notebook.cells)
    )
    hide = "import sys; sys.modules.update(accelerate=None, lightning=None, transformers=None)"
    notebook.cells.insert(0, nbformat.v4.new_code_cell(hide))
    assert execute(notebook, Path.cwd()) is None
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert sum("%pip install" in output.get("text", "") for output in outputs) == 3


@pytest.mark.slow
def test_lesson_17_passes_without_transformers_and_says_how_to_get_it():
    notebook = read_notebook(find_lesson("17"))
    hide = "import sys; sys.modules.update(tokenizers=None, transformers=None)"
    notebook.cells.insert(0, nbformat.v4.new_code_cell(hide))
    assert execute(notebook, Path.cwd()) is None
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert sum("%pip install" in output.get("text", "") for output in outputs) == 3
    (exported,) = Path().glob("runs/*/finetune_lm.py")
    assert exported.read_bytes() == (ROOT / "scripts/templates/finetune_lm.py").read_bytes()


def test_every_name_in_lab_can_be_imported():
    assert all(getattr(lab, name) for name in dir(lab))
    with pytest.raises(ImportError):
        from ddp_tutorial.lab import nothing  # noqa: F401
