"""A learner's first minutes, in real JupyterLab in a real browser."""

import json
import re
import secrets
from pathlib import Path

import pytest

from ddp_tutorial.course.lessons import read_cells
from ddp_tutorial.notebook.shell import Job
from support import words
from support.browser import browser_page

SETTINGS = {
    "@jupyterlab/apputils-extension/notification": {"fetchNews": "false", "checkForUpdates": False},
    "@jupyterlab/notebook-extension/tracker": {"windowingMode": "none"},
}
QUESTIONNAIRE = "notebooks/workshop/questionnaire.ipynb"
HANGS = """def stuck():
    print("now", "waiting")
    __import__("time").sleep(600)  # for ever
launch(stuck)"""


@pytest.fixture
def lab(cli, monkeypatch, tmp_path):
    cli("init", ".")
    for name in ("JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR"):
        monkeypatch.setenv(name, str(tmp_path / "jupyter"))
    for plugin, values in SETTINGS.items():
        path = tmp_path / f"jupyter/lab/user-settings/{plugin}.jupyterlab-settings"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(values))
    token = secrets.token_hex()
    options = [
        "--ip=127.0.0.1",
        "--port=0",
        "--no-browser",
        "--allow-root",
        "--expose-app-in-browser",
    ]
    options += [f"--IdentityProvider.token={token}", "--LabApp.extension_manager=readonly"]
    with Job() as job, browser_page() as (page, outside_requests):
        job.start(words("python", "-m", "jupyterlab", *options))
        address = job.wait_for(r"http://127.0.0.1:[1-9]\d*")[0]

        def open_and_run(notebook):
            page.goto(f"{address}/lab/tree/notebooks/{notebook}?token={token}&reset")
            page.wait_for_function(
                "window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel?.status"
                " == 'idle'"
            )
            page.get_by_role("menuitem", name="Run", exact=True).click()
            page.locator(".lm-Menu").get_by_text("Run All Cells", exact=True).click()

        yield page, open_and_run
        assert not outside_requests


def test_run_a_lesson_interrupt_a_hang_and_launch_again(lab):
    page, open_and_run = lab

    def output(pattern):
        page.locator(".jp-OutputArea-output", has_text=re.compile(pattern)).first.wait_for()

    def type_and_run(code):
        page.locator(".jp-Notebook-footer").click()
        page.locator(".jp-Cell.jp-mod-active .cm-content").click()
        page.keyboard.insert_text(code)
        page.keyboard.press("Control+Enter")

    open_and_run("00_setup.ipynb")
    output(r"\[rank 0\] my process id")
    output(r"\[rank 1\] my process id")
    plot = page.locator(".jp-OutputArea-output img")
    assert plot.evaluate("image => image.decode().then(() => image.naturalWidth)") > 300
    output("ZeroDivisionError")

    type_and_run(HANGS)
    output(r"now waiting\s+\[rank \d\] now waiting")
    page.locator("[data-command='notebook:interrupt-kernel']").first.click()
    output(r"KeyboardInterrupt[^$]*Ranks 0, 1 are at[^$]*# for ever")

    type_and_run("launch(lambda: 6 * 7)")
    output(r"\[42, 42\]")


def test_the_questionnaire_explains_answers_with_no_network(lab):
    page, open_and_run = lab
    questions = [cell["source"] for cell in read_cells(Path(QUESTIONNAIRE))[1:]]
    assert [(q.count(">Right. "), q.count(">No. ")) for q in questions] == [(1, 2)] * 11
    open_and_run("workshop/questionnaire.ipynb")
    for answer, why in re.findall("<summary>(.*)</summary><blockquote>(.*)</block", questions[0]):
        explanation = page.locator("blockquote", has_text=why)
        assert not explanation.is_visible()
        page.locator("summary", has_text=answer).click()
        explanation.wait_for()
