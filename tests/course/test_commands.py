import ast
import os
import runpy
import subprocess
import sys
from pathlib import Path

import nbformat
import pytest
from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook

from ddp_tutorial.launching.shell import run
from support import ROOT, words

MAIN = "def main(argv=None):\n    print('ran')"


def notebook(*sources, name="mon cahier é.ipynb", title="# Mine", tags=("export",)):
    cells = [new_code_cell(source, metadata={"tags": list(tags)}) for source in sources]
    nbformat.write(new_notebook(cells=[new_markdown_cell(title), *cells]), name)
    return name


def test_the_checked_in_scripts_are_current(cli, monkeypatch):
    monkeypatch.chdir(ROOT)
    assert cli("export", "--check")[0] == 0


def test_check_finds_a_stale_script_and_writes_nothing(cli):
    cli("init", ".")
    stale = Path("scripts/standalone/05_multi_node.py")
    stale.write_text("# edited")
    code, _, errors = cli("export", "--check")
    assert code == 1 and str(stale) in errors and stale.read_text() == "# edited"
    assert cli("export")[0] == cli("export", "--check")[0] == 0


@pytest.mark.parametrize("flags", [[], ["--standalone"]])
def test_a_title_stays_text(cli, flags):
    title = 'a """; print("escaped") \\N "'
    assert cli("export", notebook(MAIN, title=f"# {title}"), "-o", "out.py", *flags)[0] == 0
    assert ast.get_docstring(ast.parse(Path("out.py").read_text())).startswith(title)
    assert run("python out.py") == "ran"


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
        ([MAIN, "main()"], "does work on line 1"),
        ([MAIN, "!ls"], "not plain Python"),
        ([MAIN, "from ddp_tutorial import launch"], "cannot go into a standalone file"),
        ([MAIN, "from ddp_tutorial import evaluate\nclass Evaluation: ..."], "both define"),
    ],
)
def test_what_cannot_be_exported(cli, sources, message):
    code, _, errors = cli("export", notebook(*sources), "--standalone", "-o", "out.py")
    assert code == 2 and message in errors and not Path("out.py").exists()


@pytest.mark.parametrize("command", ["run", "export"])
def test_unknown_and_broken_lessons(cli, command):
    Path("cut.ipynb").write_text('{"cells": [')
    assert cli(command, "99")[0] == 2
    assert "There is no lesson '99'. Give one of 00, 01" in cli(command, "99")[2]
    assert "not a whole notebook" in cli(command, "cut.ipynb")[2]


def test_init_never_overwrites(cli):
    cli("init", "mon cours")
    edited, lost = sorted(Path("mon cours/notebooks").glob("*.ipynb"))[:2]
    edited.write_text("mine")
    lost.unlink()
    code, out, _ = cli("init", "mon cours")
    assert code == 0 and f"Kept your notebooks/{edited.name}" in out
    assert edited.read_text() == "mine" and lost.exists()


def test_run_reports_a_failure_and_carries_on(cli):
    bad, good = notebook("assert 1 == 2", name="bad.ipynb"), notebook("print(6 * 7000)")
    index = notebook("import os; print(os.getcwd())", name="index.ipynb", title="# Index notebook")
    code, out, errors = cli("run", bad, good, index)
    assert code == 1 and "2 of 3 ran" in out and "assert 1 == 2" in errors
    assert "WARNING" not in errors
    assert "42000" in Path("build/mon cahier é.html").read_text()
    assert "42000" in Path("build/mon cahier é.slides.html").read_text()
    assert "mon%20cahier" in Path("build/index.html").read_text()
    assert "AssertionError" in Path("build/bad.html").read_text()
    assert "Indexed Job" in Path("build/09_kubernetes.html").read_text(), "though it was not run"
    assert "Index notebook" in Path("build/index-notebook.html").read_text()
    assert str(Path.cwd()) not in Path("build/index-notebook.html").read_text()


def test_a_script_imports_no_classroom_tools():
    code = (
        "import sys, ddp_tutorial as d; [getattr(d, name) for name in d.__all__];"
        "print({'IPython', 'matplotlib', 'nbformat', 'jupyter_client'} & set(sys.modules))"
    )
    assert run(words("python", "-c", code)) == "set()"


@pytest.mark.slow
def test_four_learners_at_once_on_one_read_only_install_of_the_wheel(tmp_path):
    pip = [sys.executable, "-m", "pip", "--quiet"]
    options = ["--no-deps", "--no-build-isolation", "--target", "site"]
    subprocess.run([*pip, "install", *options, ROOT], check=True)
    installed = {path: path.stat().st_mtime_ns for path in Path("site").rglob("*")}
    assert not [path for path in installed if path.name == "runs"]
    site = tmp_path / "site"
    shield = ""
    if sys.platform == "linux" and os.geteuid() == 0:  # Permissions would not stop root.
        shield = words(
            "unshare", "--mount", "sh", "-ec", 'mount --bind -o ro "$0" "$0"; exec "$@"', site
        )

    def learner(folder, lesson):
        tool = words(sys.executable, site / "bin/ddp-tutorial")
        script = f"{tool} init {words(folder)} && cd {words(folder)} && {tool} run {lesson}"
        path = os.pathsep.join([str(site), str(ROOT / "tests/quick_start")])
        return f"PYTHONPATH={words(path)} {shield} {words('sh', '-c', script)}"

    where = "from ddp_tutorial.course.lessons import *; print(packaged_course())"
    assert run(f"PYTHONPATH={words(site)} {words('python', '-c', where)}").startswith(str(site))
    folders = [f"cours é {number}" for number in range(4)]
    assert run(*map(learner, folders, ["04", "00", "00", "00"])).count("1 of 1 ran") == 4
    for name in ("04_multi_gpu.html", "04_multi_gpu.slides.html"):
        text = Path(folders[0], "build", name).read_text()
        assert "Test accuracy: 0." in text and "Not in this run" not in text
        assert str(tmp_path) not in text
    assert Path(folders[0], "build/_static/slides/reveal.js").exists()
    for folder in folders[1:]:
        assert "[rank 1]" in Path(folder, "build/00_setup.html").read_text()
    assert {path: path.stat().st_mtime_ns for path in Path("site").rglob("*")} == installed
