"""Scripts with planted bottlenecks, and what a profile must not leave behind."""

import os
import time
from contextlib import suppress
from pathlib import Path

import psutil

from support import ROOT

PLANTED = ROOT / "tests/profiling/scripts"
PLAIN_LOOP = PLANTED / "plain_loop.py"


def marked_line(script, marker):
    lines = enumerate(script.read_text().splitlines(), start=1)
    (number,) = [number for number, line in lines if line.endswith(f"  # {marker}")]
    return number


def assert_named_first(report, rule, script):
    """The script marks the line that the finding must name with a comment."""
    assert report["findings"], report
    first = report["findings"][0]
    expected = (rule, str(script), marked_line(script, rule))
    assert (first["rule"], first["file"], first["line"]) == expected, str(report)


def script_processes():
    """The processes that work in the test's own folder, as its ranks and loader workers do."""
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error, OSError):
            is_here = Path(process.cwd()).is_relative_to(Path.cwd())
            if is_here and process.pid != os.getpid():
                found.append(process)
    return found


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.05)
    return condition()


def assert_nothing_is_left(temp):
    assert not list(temp.glob("ddp-profile-*"))
    assert wait_until(lambda: not script_processes(), 30), script_processes()
    assert not list(Path().rglob("checkpoints"))


def wait_for_checkpoint(temp):
    """The plain loop saves after its second step, into the scratch folder."""
    assert wait_until(lambda: list(temp.glob(f"*/overlay{Path.cwd()}/checkpoints/latest.pt")))
