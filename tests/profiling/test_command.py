"""`ddp-tutorial profile` on one machine: its outputs, its errors, and what it leaves behind."""

import json
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from ddp_tutorial.profiling.measurements import PHASES
from support.profiling import (
    PLAIN_LOOP,
    assert_nothing_is_left,
    marked_line,
    script_processes,
    wait_for_checkpoint,
)

MODEL = "import time, torch\nmodel = torch.nn.Linear(2, 1)\n"
MANUAL_UPDATES = """
while True:
    model(torch.ones(2)).backward()
    for parameter in model.parameters():
        parameter.data -= 0.1 * parameter.grad
"""


def test_the_report_the_json_and_the_traces_are_all_that_it_leaves(cli, temp):
    Path("model.pt").write_text("a week of training")
    Path("report.json").write_text('{"format": 1, "findings": [], "table": []}')
    options = ["--steps", 3, "--json", "report.json", "--trace", "traces"]
    code, output, errors = cli("profile", *options, PLAIN_LOOP, "--", "input-bound", "--workers=1")
    assert (code, errors) == (0, "")
    assert f"input-bound at {PLAIN_LOOP}:{marked_line(PLAIN_LOOP, 'input-bound')}" in output

    report = json.loads(Path("report.json").read_text())
    assert report["format"] == 1 and report["steps"] == 3
    finding = report["findings"][0]
    assert finding.keys() == {"rule", "file", "line", "message", "gain"}
    assert "has 1 worker" in finding["message"] and 0.1 <= finding["gain"] < 1
    assert [row["rank"] for row in report["table"]] == [0, 1]
    for row in report["table"]:
        assert row.keys() >= {*PHASES, "samples_per_second", "peak_memory"}
        events = json.loads(Path(f"traces/rank{row['rank']}.json").read_text())["traceEvents"]
        spans = [event for event in events if event["ph"] == "X"]
        assert all(span.keys() >= {"name", "pid", "tid", "ts", "dur"} for span in spans)
        assert {"aten::addmm", "gloo:all_reduce"} <= {span["name"] for span in spans}

    assert sorted(path.name for path in Path().iterdir()) == ["model.pt", "report.json", "traces"]
    assert Path("model.pt").read_text() == "a week of training"
    assert_nothing_is_left(temp)


def test_a_crash_shows_its_own_traceback_and_not_the_other_ranks_lost_connection(cli, temp):
    code, output, errors = cli("profile", "--json", "report.json", PLAIN_LOOP, "--", "crash")
    assert (code, output) == (2, "")
    assert errors.startswith("error: Rank 1 crashed") and errors.count("Traceback") == 1
    assert errors.endswith("ValueError: a planted bug\n")
    assert all(str(PLAIN_LOOP) in line for line in errors.splitlines() if "File " in line)
    assert not list(Path().iterdir())
    assert_nothing_is_left(temp)


@pytest.mark.parametrize(
    "args, expected",
    [
        (["kill"], "Rank 1 was killed by SIGKILL"),
        (["no-step"], "called zero_grad() on 50 unused gradients"),
        (["none", "--batches=2"], "ended after 2 optimizer steps, which are all warm-up"),
    ],
)
def test_a_run_that_cannot_be_measured(cli, args, expected):
    code, output, errors = cli("profile", PLAIN_LOOP, "--", *args)
    assert (code, output) == (2, "") and expected in errors


@pytest.mark.parametrize(
    "source, expected",
    [
        ("print('Nothing to do')", ["ended without an optimizer step", "Nothing to do"]),
        (MANUAL_UPDATES, ["no optimizer step", "20 backward passes without creating one"]),
        ("print('Give --data'); raise SystemExit(3)", ["exited with code 3", "Give --data"]),
        ("raise SystemExit('No data')", ["exited:\nNo data"]),
        ("def broken(:", ['train.py", line 3', "SyntaxError"]),
    ],
    ids=["ends", "manual updates", "exit code", "exit message", "syntax error"],
)
def test_a_script_that_never_steps(cli, source, expected):
    Path("train.py").write_text(MODEL + source)
    code, output, errors = cli("profile", "--nproc-per-node", 1, "train.py")
    assert (code, output) == (2, "")
    assert all(text in errors for text in expected), errors


@pytest.mark.slow
def test_endless_inference_is_refused_long_before_the_timeout(cli):
    Path("train.py").write_text(MODEL + "while True: model(torch.ones(1, model.in_features))")
    code, _, errors = cli("profile", "--nproc-per-node", 1, "--timeout", 45, "train.py")
    assert code == 2 and "forward passes without creating one" in errors


@pytest.mark.slow
def test_a_hang_ends_at_the_timeout_and_is_located(cli, temp):
    Path("train.py").write_text(MODEL + "time.sleep(600)")
    # A loaded machine may need longer than the first timeouts to start the script.
    for timeout in (1, 4, 30):
        code, _, errors = cli("profile", "--nproc-per-node", 1, "--timeout", timeout, "train.py")
        assert code == 2 and f"no optimizer step for {timeout} s" in errors
        assert_nothing_is_left(temp)
        if "Rank 0 is at train.py:3." in errors:
            return
    pytest.fail(errors)


def test_a_script_that_is_too_short_is_measured_as_far_as_it_goes(cli):
    code, output, _ = cli("profile", "--steps", 30, PLAIN_LOOP, "--", "none", "--batches=12")
    output = " ".join(output.split())
    assert code == 0 and "7 steps measured" in output and "ended before 30" in output


@pytest.mark.parametrize(
    "number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP], ids=["Ctrl-C", "SIGTERM", "SIGHUP"]
)
def test_an_interrupted_profile_leaves_nothing(cli, number, temp):
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # The tests may have been started with nohup.

    def interrupt():
        wait_for_checkpoint(temp)
        running = script_processes()
        signal.pthread_kill(threading.main_thread().ident, number)
        return running

    with ThreadPoolExecutor() as pool:
        running = pool.submit(interrupt)
        result = cli("profile", PLAIN_LOOP, "--", "hang", "--workers=1")
    assert len(running.result()) >= 4  # Two ranks and their workers.
    assert result == (128 + number, "", "")
    assert_nothing_is_left(temp)


@pytest.mark.parametrize(
    "words, expected",
    [
        ("missing.py", "There is no file missing.py"),
        ("-m missing", "There is no module missing"),
        ("--steps 0 train.py", "--steps is 0"),
        ("--steps many train.py", "invalid int value"),
        ("--nproc-per-node 0 train.py", "--nproc-per-node is 0"),
        ("--nproc-per-node 1000 train.py", "from 1 to 64"),
        ("--timeout -1 train.py", "seconds above 0"),
        ("--timeout nan train.py", "seconds above 0"),
        ("--json train.py train.py", "would overwrite train.py"),
        ("--json traces train.py", "Cannot write traces"),
        ("--json missing/report.json train.py", "a folder that exists"),
        ("--trace train.py train.py", "Cannot write in train.py"),
        ("--trace traces train.py", "would overwrite traces/rank0.json"),
        ("train.py --lr 0.1", "--lr"),
    ],
)
def test_bad_flags(cli, words, expected):
    Path("train.py").write_text("raise SystemExit('The script ran')")
    Path("traces").mkdir()
    Path("traces/rank0.json").write_text("earlier")
    code, output, errors = cli("profile", *words.split())
    assert (code, output) == (2, "") and expected in errors
    assert "The script ran" in Path("train.py").read_text()
    assert Path("traces/rank0.json").read_text() == "earlier"
