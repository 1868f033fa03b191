"""The `ddp-tutorial` commands `export`, `init` and `run`."""

import ast
import errno
import os
import runpy
import shutil
import subprocess
import symtable
import sys
from pathlib import Path

import nbformat
import pytest
from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook, new_raw_cell

from ddp_tutorial.course.export import export_cells
from ddp_tutorial.course.lessons import lessons_in, read_cells
from ddp_tutorial.course.source import split_imports
from ddp_tutorial.launching.shell import run
from support import ROOT, words

MAIN = "def main(argv=None):\n    print('ran')"


def notebook(*sources, name="mon cahier é.ipynb", title="# Mine", tags=("export",)):
    cells = [new_code_cell(source, metadata={"tags": list(tags)}) for source in sources]
    nbformat.write(new_notebook(cells=[new_markdown_cell(title), *cells]), name)
    return name


def test_the_checked_in_scripts_are_up_to_date(cli, monkeypatch):
    monkeypatch.chdir(ROOT)
    assert cli("export", "--check")[0] == 0


def test_check_reports_a_stale_script_and_writes_nothing(cli):
    cli("init", ".")
    stale = Path("scripts/05_multi_node.py")
    stale.write_text("# edited")
    code, _, errors = cli("export", "--check")
    assert code == 1 and str(stale) in errors and stale.read_text() == "# edited"
    assert not list(Path().rglob("*.bak"))
    assert cli("export")[0] == cli("export", "--check")[0] == 0


@pytest.mark.parametrize(
    "flags, name",
    [
        ([], "scripts/templates/train_ddp.py"),
        ([], "scripts/04_multi_gpu.py"),
        (["-o", "mine.py"], "mine.py"),
        (["--template", "-o", "mine.py"], "mine.py"),
    ],
)
def test_export_keeps_every_edited_version_of_a_file(cli, flags, name):
    assert cli("export", "04", *flags)[0] == 0
    exported = Path(name).read_bytes()
    edits = [exported + b"# my first edit\n", b"# not UTF-8: \xe9\r\n"]
    for number, edit in enumerate(edits, start=1):
        Path(name).write_bytes(edit)
        code, out, _ = cli("export", "04", *flags)
        assert code == 0 and f"{name}.{number}.bak" in out
        assert Path(name).read_bytes() == exported

    assert cli("export", "04", *flags)[0] == 0  # An unchanged file needs no backup.
    assert [path.read_bytes() for path in sorted(Path().rglob("*.bak"))] == edits


def test_export_does_not_replace_a_file_that_it_cannot_back_up(cli, monkeypatch):
    def full_disk(*args):
        raise OSError(errno.ENOSPC, "No space left on device")

    Path("out.py").write_text("# mine")
    monkeypatch.setattr(shutil, "copy", full_disk)
    code, _, errors = cli("export", notebook(MAIN), "-o", "out.py")
    assert code == 2 and "Cannot back up out.py" in errors
    assert Path("out.py").read_text() == "# mine"


def test_export_does_not_replace_a_folder_or_a_notebook(cli):
    lesson = notebook(MAIN)
    Path("folder").mkdir()
    assert "not a regular file" in cli("export", lesson, "-o", "folder")[2]
    assert "a notebook's name" in cli("export", lesson, "-o", lesson)[2]
    assert Path("folder").is_dir() and export_cells(Path(lesson)) == [MAIN]


@pytest.mark.parametrize("new_cell", [new_code_cell, new_raw_cell])
@pytest.mark.parametrize("entry_point", ["main", "script_main"])
def test_the_tagged_cells_become_a_script_with_a_main(cli, capsys, new_cell, entry_point):
    tagged = new_cell(MAIN.replace("main", entry_point), metadata={"tags": ["export"]})
    nbformat.write(new_notebook(cells=[new_code_cell("print('untagged')"), tagged]), "mine.ipynb")
    assert cli("export", "mine.ipynb", "-o", "out.py")[0] == 0
    assert "main" in runpy.run_path("out.py", run_name="__main__")
    assert capsys.readouterr().out == "ran\n"


def bindings(source):
    """The global names that a cell binds, each with the module that it is imported from, if any."""
    symbols = symtable.symtable(source, "cell", "exec").get_symbols()
    found = {(symbol.get_name(), None) for symbol in symbols if symbol.is_assigned()}
    for node in split_imports(source)[0]:
        for alias in node.names:
            found.add((alias.asname or alias.name, getattr(node, "module", alias.name)))
    return found


@pytest.mark.parametrize(
    "lesson", [path for path in lessons_in(ROOT) if export_cells(path)], ids=lambda path: path.stem
)
def test_a_lessons_export_cells_are_visible_code_and_shadow_no_other_name(lesson):
    """A learner can rerun any earlier cell after running them."""
    in_script, elsewhere = set(), set()
    for cell in read_cells(lesson):
        if "export" in cell["tags"]:
            assert cell["type"] == "code" and "hide-input" not in cell["tags"]
            in_script |= bindings(cell["source"])
        elif cell["type"] == "code":
            elsewhere |= bindings(cell["source"])
    same_imports = {(name, module) for name, module in in_script & elsewhere if module}
    other_names = {name for name, _ in elsewhere - same_imports}
    assert not other_names & {name for name, _ in in_script}


def test_a_title_cannot_break_out_of_the_docstring(cli, capsys):
    title = 'a """; print("escaped") \\N "'
    assert cli("export", notebook(MAIN, title=f"# {title}"), "-o", "out.py")[0] == 0
    assert ast.get_docstring(ast.parse(Path("out.py").read_text())).startswith(title)
    runpy.run_path("out.py", run_name="__main__")
    assert capsys.readouterr().out == "ran\n"


@pytest.mark.parametrize(
    "line",
    [
        "import math; RATE = 2",
        "RATE = 2; import math  # Why.",
        "NAME = 'é'; import math; RATE = 2; import os",
        "from math import (\n    pi,\n); RATE = 2",
        "import math; RATE = (\n    2\n)",
    ],
)
def test_a_statement_that_shares_a_line_with_an_import_is_kept(cli, line):
    lesson = notebook("RATE = 1", line, MAIN)
    assert cli("export", lesson, "-o", "out.py")[0] == 0
    assert runpy.run_path("out.py")["RATE"] == 2


@pytest.mark.parametrize(
    "sources, message",
    [
        ([], "no cell tagged `export`"),
        (["x = 1"], "defines main"),
        ([MAIN, "main()"], "runs code on line 1"),
        ([MAIN, "!ls"], "not plain Python"),
    ],
)
def test_export_rejects_cells_that_do_not_make_a_script(cli, sources, message):
    code, _, errors = cli("export", notebook(*sources), "-o", "out.py")
    assert code == 2 and message in errors and not Path("out.py").exists()


@pytest.mark.parametrize("command", ["run", "export"])
def test_an_unknown_or_corrupt_lesson_is_an_error(cli, command):
    Path("cut.ipynb").write_text('{"cells": [')
    assert cli(command, "99")[0] == 2
    assert "There is no lesson '99'. Give one of 00, 01" in cli(command, "99")[2]
    assert "not a valid notebook" in cli(command, "cut.ipynb")[2]


def test_init_never_overwrites(cli):
    cli("init", "mon cours")
    edited, deleted = sorted(Path("mon cours/notebooks").glob("*.ipynb"))[:2]
    edited.write_text("mine")
    deleted.unlink()
    code, out, _ = cli("init", "mon cours")
    assert code == 0 and f"Kept your notebooks/{edited.name}" in out
    assert edited.read_text() == "mine" and deleted.exists()


def test_run_reports_a_failed_notebook_and_runs_the_others(cli, monkeypatch):
    monkeypatch.setattr("ddp_tutorial.course.run.build_book", lambda folder: [])
    bad = notebook("assert 1 == 2", name="bad.ipynb")
    good = notebook("open('ran', 'w').close()")
    code, out, errors = cli("run", "--jobs", 1, bad, good)
    assert code == 1 and "1 of 2 ran" in out and "assert 1 == 2" in errors
    assert Path("ran").exists()


@pytest.mark.slow
def test_run_publishes_a_users_notebooks_even_if_one_fails(cli):
    bad, good = notebook("assert 1 == 2", name="bad.ipynb"), notebook("print(6 * 7000)")
    index = notebook("import os; print(os.getcwd())", name="index.ipynb", title="# Index notebook")
    code, out, errors = cli("run", bad, good, index)
    assert code == 1 and "2 of 3 ran" in out and "assert 1 == 2" in errors
    assert "WARNING" not in errors
    assert "42000" in Path("build/mon cahier é.html").read_text()
    assert "42000" in Path("build/mon cahier é.slides.html").read_text()
    assert "mon%20cahier" in Path("build/index.html").read_text()
    assert "AssertionError" in Path("build/bad.html").read_text()
    assert "Indexed Job" in Path("build/09_kubernetes.html").read_text(), (
        "it has a page without a run"
    )
    assert "Index notebook" in Path("build/index-notebook.html").read_text()
    assert str(Path.cwd()) not in Path("build/index-notebook.html").read_text()


def test_the_public_api_imports_no_notebook_libraries():
    code = (
        "import sys, ddp_tutorial as d; [getattr(d, name) for name in d.__all__];"
        "print({'IPython', 'matplotlib', 'nbformat', 'jupyter_client'} & set(sys.modules))"
    )
    assert run(words("python", "-c", code)) == "set()"


@pytest.mark.slow
def test_two_learners_can_share_a_read_only_install_of_the_wheel(tmp_path):
    pip = [sys.executable, "-m", "pip", "--quiet"]
    options = ["--no-deps", "--no-build-isolation", "--target", "site"]
    subprocess.run([*pip, "install", *options, ROOT], check=True)
    installed = {path: path.stat().st_mtime_ns for path in Path("site").rglob("*")}
    assert not [path for path in installed if path.name == "runs"]
    site = tmp_path / "site"
    read_only_mount = ""
    if sys.platform == "linux" and os.geteuid() == 0:  # Permissions would not stop root.
        read_only_mount = words(
            "unshare", "--mount", "sh", "-ec", 'mount --bind -o ro "$0" "$0"; exec "$@"', site
        )

    def learner_command(folder, lesson):
        tool = words(sys.executable, site / "bin/ddp-tutorial")
        script = f"{tool} init {words(folder)} && cd {words(folder)} && {tool} run {lesson}"
        path = os.pathsep.join([str(site), str(ROOT / "tests/quick_start")])
        return f"PYTHONPATH={words(path)} {read_only_mount} {words('sh', '-c', script)}"

    where = "from ddp_tutorial.course.lessons import *; print(packaged_course())"
    assert run(f"PYTHONPATH={words(site)} {words('python', '-c', where)}").startswith(str(site))
    folders = [f"cours é {number}" for number in range(2)]
    # Lesson 01 reads the bundled images, exports scripts and starts torchrun.
    assert run(*map(learner_command, folders, ["01", "00"])).count("1 of 1 ran") == 2
    for name in ("01_single_gpu.html", "01_single_gpu.slides.html"):
        text = Path(folders[0], "build", name).read_text()
        assert "Test accuracy: 0." in text and "Not in this run" not in text
        assert str(tmp_path) not in text
    assert Path(folders[0], "build/_static/slides/reveal.js").exists()
    assert "[rank 1]" in Path(folders[1], "build/00_setup.html").read_text()
    assert {path: path.stat().st_mtime_ns for path in Path("site").rglob("*")} == installed
