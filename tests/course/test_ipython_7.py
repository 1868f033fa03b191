"""The course under IPython 7.34, which Colab has."""

import os
import re
import subprocess
import sys

import pytest
from filelock import FileLock
from nbformat.v4 import new_code_cell

from ddp_tutorial.course.lessons import find_lesson
from ddp_tutorial.course.outlines import read_outline
from ddp_tutorial.course.run import execute, read_notebook
from ddp_tutorial.course.templates import code_cells, read_part
from support import SCRIPTS
from support.kernel import Kernel

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.version_info >= (3, 14), reason="IPython 7 is too old for this Python"),
]
PACKAGES = ["ipython==7.34.0", "backcall", "decorator", "pickleshare"]
LAB_TOOLS = """
import IPython
from ddp_tutorial.lab import check, export_template, run, show_code, show_diff, show_source

assert IPython.__version__ == "7.34.0"
show_diff("train_single.py", export_template("train_single.py", "exported"))
show_source(main)
show_code(run("echo hello"), "text")
check("average_gradients", lambda model: None)
"""


@pytest.fixture(scope="module")
def packages(shared_folder):
    folder = shared_folder / "ipython-7"
    with FileLock(shared_folder / "ipython-7.lock"):
        if not folder.exists():
            pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile"]
            subprocess.run([*pip, "--target", folder, *PACKAGES], check=True)
    return folder


@pytest.fixture(autouse=True)
def use_ipython_7_in_new_kernels(packages, monkeypatch, tmp_path):
    monkeypatch.setenv("PYTHONPATH", str(packages), prepend=os.pathsep)
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))


def test_lesson_00_and_the_lab_tools_work(tmp_path):
    notebook = read_notebook(find_lesson("00"))
    notebook.cells.append(new_code_cell("from ddp_tutorial.lab import outline_template"))
    for source in code_cells(find_lesson("01")):
        if read_part(source) or read_outline(source):
            notebook.cells.append(new_code_cell(source))
    notebook.cells.append(new_code_cell(LAB_TOOLS))

    assert execute(notebook, tmp_path) is None

    template = SCRIPTS / "templates/train_single.py"
    assert (tmp_path / "exported/train_single.py").read_text() == template.read_text()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    figures = [output for output in outputs if "image/png" in output.get("data", {})]
    assert figures and all(output.metadata["image/png"]["alt"] for output in figures)


def test_reports_show_a_cells_lines_and_ranks_can_draw(tmp_path):
    kernel = Kernel(tmp_path)
    try:
        assert kernel.run("import IPython; print(IPython.__version__)").output == "7.34.0\n"
        # Colab leaves cells with IPython's own names, such as <ipython-input-3-abc>.
        kernel.run("del type(get_ipython().compile).get_code_name")
        kernel.run("""
            def fail():
                import matplotlib.pyplot as plt
                plt.plot([1, 2])
                {}["missing"]  # the failing line
            def stuck():
                time.sleep(600)  # waits here
        """)
        reply = kernel.run("launch(fail, nprocs=1)", error="RankError")
        assert re.search(r"Cell, line 4, in fail\n.*# the failing line", reply.traceback)
        assert len(reply.displays) == 1
        reply = kernel.run("launch(stuck, nprocs=1, timeout=2)", error="HangError")
        assert re.search(r"Cell, line 6, in stuck\n.*# waits here", reply.traceback)
    finally:
        kernel.close()
