"""`ddp-tutorial run --jobs`."""

import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import nbformat
import pytest
from nbformat.v4 import new_code_cell, new_notebook

from ddp_tutorial.course import run
from ddp_tutorial.course.lessons import lessons_in
from support import ROOT, eventually, is_alive

PREAMBLE = "import os, pathlib, time\nhere = pathlib.Path()\n"
WAIT_FOR_OTHER = """
(here / "{0}.running").touch()
deadline = time.monotonic() + 120
while not (here / "{1}.running").exists():
    assert time.monotonic() < deadline, "the other notebook never started"
    time.sleep(0.05)
(here / "{0}.done").touch()
"""


def notebook(name, source, tags=()):
    cell = new_code_cell(PREAMBLE + source, metadata={"tags": list(tags)})
    nbformat.write(new_notebook(cells=[cell]), f"{name}.ipynb")
    return f"{name}.ipynb"


def test_lessons_run_concurrently_and_a_timed_one_runs_last(cli, monkeypatch):
    monkeypatch.setattr(run, "build_book", lambda build: [])  # Other tests cover Sphinx.
    timed = notebook("timed", "assert len(list(here.glob('*.done'))) == 2", tags=["timed"])
    pair = (
        notebook("a", WAIT_FOR_OTHER.format("a", "b")),
        notebook("b", WAIT_FOR_OTHER.format("b", "a")),
    )
    code, out, errors = cli("run", "--jobs", 3, timed, *pair)
    assert code == 0 and "3 of 3 ran" in out, errors
    assert {path.stem for path in Path("build/executed").glob("*.ipynb")} == {"a", "b", "timed"}


def test_the_lessons_that_measure_time_are_tagged():
    timed = [
        path.name[:2] for path in lessons_in(ROOT) if run.measures_time(run.read_notebook(path))
    ]
    assert timed == ["02", "11", "15"]


@pytest.mark.parametrize("cores, gigabytes, jobs", [(2, 16, 2), (64, 16, 4), (8, 2, 1), (1, 64, 1)])
def test_the_default_fits_the_cores_and_the_memory(cores, gigabytes, jobs, monkeypatch):
    monkeypatch.setattr(run, "usable_cores", lambda: cores)
    monkeypatch.setattr(run, "usable_memory", lambda: gigabytes * 10**9)
    monkeypatch.setattr(run.psutil, "virtual_memory", lambda: SimpleNamespace(available=10**12))
    assert run.default_jobs() == jobs


def test_zero_jobs_is_rejected(cli):
    code, _, errors = cli("run", "--jobs", 0)
    assert code == 2 and "Give 1 or more" in errors


@pytest.mark.parametrize(
    "number", [signal.SIGINT, pytest.param(signal.SIGTERM, marks=pytest.mark.slow)]
)
def test_a_signal_kills_every_kernel_and_starts_no_new_one(number):
    stuck = "(here / f'{os.getpid()}.pid').touch(); time.sleep(600)"
    names = [notebook(name, stuck) for name in "abc"]
    command = [sys.executable, "-m", "ddp_tutorial", "run", "--jobs", "2", *names]
    with subprocess.Popen(command, stderr=subprocess.PIPE) as process:
        try:
            eventually(lambda: len(list(Path().glob("*.pid"))) == 2, seconds=120)
            process.send_signal(number)
            _, errors = process.communicate(timeout=60)
        finally:
            process.kill()
    assert process.returncode != 0 and b"Traceback" not in errors
    kernels = [int(path.stem) for path in Path().glob("*.pid")]
    assert len(kernels) == 2
    eventually(lambda: not any(map(is_alive, kernels)))
