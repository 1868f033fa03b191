"""Exporting a template includes the learner's edits, or fails with the reason."""

import runpy
import shutil
from pathlib import Path

import nbformat
import pytest
from nbformat.v4 import new_code_cell, new_notebook

from ddp_tutorial.course.kernel_templates import copy_template
from support import SCRIPTS
from support.kernel import Kernel

FIRST = "# mine.py, part 1 of 2\ndef answer():\n    return 1"
SECOND = "# mine.py, part 2 of 2\ndef main():\n    print(answer())"
EXPORT = 'export_template("mine.py", "out")'


def save(path, *sources):
    nbformat.write(new_notebook(cells=[new_code_cell(source) for source in sources]), path)


def edit(path, old, new):
    text = Path(path).read_text()
    assert old in text
    Path(path).write_text(text.replace(old, new))


@pytest.fixture
def kernel(tmp_path, monkeypatch):
    monkeypatch.setenv("JPY_SESSION_NAME", str(tmp_path / "open.ipynb"))  # As JupyterLab does.
    save("open.ipynb", FIRST, SECOND)
    # Importing it from `lab` would also start the rank launcher, which imports torch.
    kernel = Kernel(tmp_path, "from ddp_tutorial.course.kernel_templates import export_template")
    yield kernel
    kernel.close()


def test_export_template_writes_the_cells_as_last_run_or_explains_why_not(kernel, capsys):
    def script_output():
        runpy.run_path("out/mine.py", run_name="__main__")
        return capsys.readouterr().out.strip()

    def exported():
        kernel.run(EXPORT)
        return script_output()

    def export_error():
        return kernel.run(EXPORT, error="UsageError").traceback

    kernel.run(SECOND)
    assert "Part 1 of mine.py has not been run" in export_error()

    kernel.run(FIRST.replace("return 1", "return 2"))  # Edited and run, but not saved.
    assert exported() == "2"

    save("open.ipynb", FIRST.replace("return 1", "return 3"), SECOND)  # Saved, but not run.
    assert "Part 1 of mine.py has been edited in open.ipynb" in export_error()
    kernel.run(FIRST.replace("return 1", "return 3"))
    assert exported() == "3"

    kernel.run("def answer():\n    return 4")
    assert "`answer` was last defined in a cell that is not part of mine.py" in export_error()

    kernel.run("def helper():\n    return 5")
    kernel.run(FIRST.replace("return 1", "return helper()"))
    assert "mine.py uses `helper`, which none of its parts defines" in export_error()

    kernel.run(FIRST + "\n%pwd")
    assert "Part 1 of mine.py is not plain Python" in export_error()
    assert script_output() == "3"

    kernel.run(FIRST.replace("return 1", "import math\n    return math.floor(6.5)"))
    assert exported() == "6"

    Path("out/mine.py").write_text("# edited in the file")
    assert exported() == "6"
    assert "# edited in the file" in [path.read_text() for path in Path("out").glob("*.bak")]


def test_copy_template_keeps_an_edited_copy(capsys):
    path = Path(copy_template("train_ddp.py", "out"))
    copy_template("train_ddp.py", "out")
    assert list(Path("out").iterdir()) == [path]

    path.write_text("# mine")
    copy_template("train_ddp.py", "out")
    assert "out/train_ddp.py.1.bak" in capsys.readouterr().out
    assert Path("out/train_ddp.py.1.bak").read_text() == "# mine"
    assert path.read_bytes() == (SCRIPTS / "templates/train_ddp.py").read_bytes()


def test_the_command_names_the_notebook_that_it_read(cli):
    cli("init", ".")
    edit("notebooks/04_multi_gpu.ipynb", "default=0.03", "default=0.5")
    code, out, _ = cli("export", "04", "--template", "-o", "mine.py")
    assert code == 0 and "from 04_multi_gpu.ipynb, as it was last saved" in out
    assert "default=0.5" in Path("mine.py").read_text()
    assert "04_multi_gpu.ipynb" in cli("export", "04", "--template", "-o", "mine.py")[1]
    assert "train_ddp.py is out of date" in cli("export", "--check")[2]


@pytest.mark.parametrize("command", [["export", "04"], ["run", "04"], ["export"]])
def test_a_copy_of_a_lesson_is_never_mistaken_for_the_lesson(cli, command):
    cli("init", ".")
    shutil.copy("notebooks/04_multi_gpu.ipynb", "notebooks/04_backup.ipynb")
    edit("notebooks/04_multi_gpu.ipynb", "default=0.03", "default=0.5")
    code, _, errors = cli(*command)
    assert code == 2 and "04_backup" in errors and "04_multi_gpu" in errors
    assert cli("export", "04_multi_gpu")[0] == 0
    assert "default=0.5" in Path("scripts/templates/train_ddp.py").read_text()


def test_export_rejects_an_incomplete_or_missing_template(cli):
    save("half.ipynb", FIRST)
    assert "Part 2 of mine.py is not in half.ipynb" in cli("export", "half.ipynb")[2]
    assert "builds no template" in cli("export", "05", "--template")[2]
    assert not Path("scripts").exists()
