"""A learner's first minutes, in real JupyterLab in a real browser."""

import json
import os
import re
import secrets
import shutil
import sysconfig
from pathlib import Path

import nbformat
import pytest
from nbformat.v4 import new_code_cell

from ddp_tutorial.course.init import init_course
from ddp_tutorial.course.outlines import read_outline
from ddp_tutorial.course.templates import read_part
from ddp_tutorial.launching.shell import Job
from support import ONE_NODE, ROOT, eventually, require, words
from support.browser import browser_page
from support.questionnaire import AFTER, ALL_QUESTIONS, BEFORE, TOTAL, take_questionnaire

pytestmark = pytest.mark.slow

SETTINGS = {
    "@jupyterlab/apputils-extension/notification": {"fetchNews": "false", "checkForUpdates": False},
    "@jupyterlab/notebook-extension/tracker": {"windowingMode": "none"},
}
HANGS = """def stuck():
    print("now", "waiting")
    __import__("time").sleep(600)  # for ever
launch(stuck)"""


class Lab:
    """A page of a running JupyterLab."""

    def __init__(self, page, address, token):
        self.page, self.address, self.token = page, address, token

    def open_and_run(self, notebook):
        self.page.goto(f"{self.address}/lab/tree/notebooks/{notebook}?token={self.token}&reset")
        self.page.wait_for_function(
            "window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel?.status"
            " == 'idle'"
        )
        self.page.get_by_role("menuitem", name="Run", exact=True).click()
        self.page.locator(".lm-Menu").get_by_text("Run All Cells", exact=True).click()


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """Start JupyterLab with `make lab`, from a shell that does not have .venv on its PATH."""
    require(shutil.which("make"), "make")
    course = tmp_path_factory.mktemp("jupyterlab")
    init_course(course)
    shutil.copy(ROOT / "Makefile", course)
    (course / ".venv").mkdir()
    (course / ".venv/bin").symlink_to(sysconfig.get_path("scripts"))
    for plugin, values in SETTINGS.items():
        path = course / f"jupyter/lab/user-settings/{plugin}.jupyterlab-settings"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(values))
    token = secrets.token_hex()
    options = ["--ip=127.0.0.1", "--port=0", "--no-browser", "--expose-app-in-browser"]
    options += [f"--IdentityProvider.token={token}", "--LabApp.extension_manager=readonly"]
    env = ["env", f"PATH={os.defpath}", f"HOME={course}", "SHELL=/bin/bash"]
    env += [f"JUPYTER_{kind}_DIR={course / 'jupyter'}" for kind in ("CONFIG", "DATA", "RUNTIME")]
    make = [shutil.which("make"), "-C", course, "--assume-old=install"]
    with Job() as job:
        job.start(words(*env, *make, "lab", f"ARGS={words(*options)}"))
        address = job.wait_for(r"http://127.0.0.1:[1-9]\d*")[0]
        yield course, address, token


@pytest.fixture
def lab(server, browser, monkeypatch):
    course, address, token = server
    monkeypatch.chdir(course)
    with browser_page(browser) as (page, outside_requests):
        yield Lab(page, address, token)
        page.evaluate("jupyterapp.serviceManager.sessions.shutdownAll()")
        assert not outside_requests


def test_run_a_lesson_interrupt_a_hang_and_launch_again(lab):
    page = lab.page

    def output(pattern):
        page.locator(".jp-OutputArea-output", has_text=re.compile(pattern)).first.wait_for()

    def type_and_run(code):
        page.locator(".jp-Notebook-footer").click()
        page.locator(".jp-Cell.jp-mod-active .cm-content").click()
        page.keyboard.insert_text(code)
        page.keyboard.press("Control+Enter")

    lab.open_and_run("00_setup.ipynb")
    output(r"\[rank 0\] my process id")
    output(r"\[rank 1\] my process id")
    output("ZeroDivisionError")
    widths = page.locator(".jp-OutputArea-output img").evaluate_all(
        "images => Promise.all(images.map(image => image.decode().then(() => image.naturalWidth)))"
    )
    assert widths and min(widths) > 300

    type_and_run(HANGS)
    output(r"now waiting\s+\[rank \d\] now waiting")
    page.locator("[data-command='notebook:interrupt-kernel']").first.click()
    output(r"KeyboardInterrupt[^$]*Ranks 0, 1 are at[^$]*# for ever")

    type_and_run("launch(lambda: 6 * 7)")
    output(r"\[42, 42\]")


def test_torchrun_runs_in_the_terminal(lab):
    Path("rank.py").write_text("import os; open('rank' + os.environ['RANK'], 'w').close()")
    lab.page.goto(f"{lab.address}/lab?token={lab.token}&reset")
    lab.page.locator(".jp-LauncherCard", has_text="Terminal").click()
    lab.page.wait_for_function(
        "jupyterapp.shell.currentWidget.content.session?.connectionStatus == 'connected'"
    )
    lab.page.locator(".xterm-screen").click()
    lab.page.keyboard.type(f"{ONE_NODE} --nproc-per-node=2 rank.py 2> errors; touch ended\n")
    eventually(Path("ended").exists, 120)
    assert Path("rank0").exists() and Path("rank1").exists(), Path("errors").read_text()


def test_the_capstones_link_opens_the_learners_copy(lab):
    # Run only as far as the cell that copies the script. The rest would start the checker.
    notebook = nbformat.read("notebooks/workshop/capstone.ipynb", as_version=4)
    code_cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    last = next(index for index, cell in enumerate(code_cells) if "(ORIGINAL, " in cell.source)
    notebook.cells = [cell for cell in notebook.cells if cell not in code_cells[last + 1 :]]
    nbformat.write(notebook, "notebooks/workshop/capstone.ipynb")

    lab.open_and_run("workshop/capstone.ipynb")
    eventually(Path("notebooks/workshop/runs/capstone/spirals.py").exists, 120)
    # JupyterLab rewrites the link's URL once it has attached its own click handler.
    lab.page.locator("a[href*='/files/']", has_text="spirals.py").click()
    lab.page.locator(".jp-FileEditor").wait_for()
    opened = lab.page.evaluate("jupyterapp.shell.currentWidget.context.path")
    assert opened == "notebooks/workshop/runs/capstone/spirals.py"


def test_the_questionnaire_scores_both_rounds_and_reveals_no_answer_early(lab):
    lab.open_and_run("workshop/questionnaire.ipynb")
    scores = take_questionnaire(lab.page, BEFORE, right_answers=3)
    assert scores == [f"Before the workshop: 3 of {TOTAL}", "After the workshop: not taken yet"]

    lab.open_and_run("workshop/questionnaire.ipynb")
    scores = take_questionnaire(lab.page, AFTER, right_answers=TOTAL)
    assert scores == [
        f"Before the workshop: 3 of {TOTAL}",
        f"After the workshop: {TOTAL} of {TOTAL}",
    ]

    lab.page.locator(".jp-MarkdownCell h1").dblclick()
    lab.page.locator(".jp-MarkdownCell .cm-content").wait_for()
    shown = lab.page.locator(".jp-Notebook").inner_text()
    for question in ALL_QUESTIONS:
        assert not [answer for answer in question["answers"] if answer["why"] in shown]


def test_an_unsaved_edit_in_a_duplicate_is_exported_and_its_diff_has_colour(lab):
    page, copy = lab.page, "01_single_gpu-Copy1.ipynb"
    notebook = nbformat.read("notebooks/01_single_gpu.ipynb", as_version=4)
    parts = [cell for cell in notebook.cells if read_part(cell.source) or read_outline(cell.source)]
    imports = "from ddp_tutorial.lab import export_template, outline_template, show_diff"
    export = 'diff = show_diff("train_single.py", export_template("train_single.py", "mine"))'
    notebook.cells = [new_code_cell(imports), *parts, new_code_cell(export)]
    nbformat.write(notebook, f"notebooks/{copy}")
    lab.open_and_run(copy)
    page.get_by_text("Wrote mine/train_single.py").wait_for()

    page.locator(".cm-line", has_text="return nn.Sequential").click()
    page.keyboard.press("End")
    page.keyboard.insert_text("  # <b>my edit</b>")
    page.keyboard.press("Control+Enter")
    page.locator(".cm-line", has_text="diff = show_diff").click()
    page.keyboard.press("Control+Enter")

    added = page.locator(".jp-OutputArea pre div", has_text="<b>my edit</b>")
    removed = page.locator(".jp-OutputArea pre div", has_text=re.compile("^- +return nn"))
    colours = {row.evaluate("e => getComputedStyle(e).backgroundColor") for row in (added, removed)}
    assert len(colours - {"rgba(0, 0, 0, 0)"}) == 2
    assert "my edit" in Path("notebooks/mine/train_single.py").read_text()
    assert "my edit" not in Path("notebooks", copy).read_text()
