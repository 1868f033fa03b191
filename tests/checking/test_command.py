"""`ddp-tutorial check` from the user's side: its report, its exit codes and its clean-up."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

from ddp_tutorial import check_script
from ddp_tutorial.checking.events import LoaderPass, ScriptEnded, Step
from ddp_tutorial.checking.experiments import record_run
from ddp_tutorial.checking.plan import Plan, Truncation
from ddp_tutorial.checking.recording.forwards import MAX_RECORDED_STEPS
from ddp_tutorial.checking.recording.loaders import MAX_PASSES_PER_LOCATION
from ddp_tutorial.checking.rules import RULE_NAMES
from support import ROOT, eventually, is_alive
from support.checking import detect_hangs_sooner, edited

NO_SET_EPOCH = {"sampler.set_epoch(epoch)": ""}
SAVE = 'torch.save(model.state_dict(), "model.pt")'


STARTS_A_CHILD = """
import os, subprocess, time

child = subprocess.Popen(["sleep", "600"], start_new_session=True)
print(f"rank {os.getpid()}, child {child.pid}, folder {os.environ['DDP_TUTORIAL_SCRATCH']}")
time.sleep(600)
"""


def write(base, edits, name="train.py"):
    Path(name).write_text(edited(base, edits))
    return name


def line_of(text, name="train.py"):
    lines = Path(name).read_text().splitlines()
    return next(number for number, line in enumerate(lines, start=1) if text in line)


def test_a_fault_is_reported_with_its_line_and_written_as_json(cli):
    name = write("classic", NO_SET_EPOCH, "mön <b>script.py")
    code, output, _ = cli("check", "--json", "report.json", name)
    line = line_of("in loader:", name)
    assert code == 1
    assert f"FAULT same-order at {name}:{line}\n    for inputs, labels in loader:" in output
    assert "set_epoch(epoch)" in output and "Lesson 04" in output

    report = json.loads(Path("report.json").read_text())
    assert list(report) == ["format", "findings", "passed", "not_checked"] and report["format"] == 1
    (finding,) = report["findings"]
    assert list(finding) == ["rule", "severity", "file", "line", "message"]
    assert (finding["file"], finding["line"]) == (os.path.abspath(name), line)
    unchecked = [entry["rule"] for entry in report["not_checked"] if entry["reason"]]
    assert sorted([finding["rule"], *report["passed"], *unchecked]) == sorted(RULE_NAMES)
    assert unchecked == ["bad-resume", "divergent-decision", "batchnorm", "schedule"]

    from_python = check_script(name)
    assert from_python == report
    assert "&lt;b&gt;script.py" in from_python._repr_html_()


def test_a_warning_alone_exits_0(cli):
    code, output, _ = cli(
        "check", "--nodes=1", write("classic", {"model.state": "ddp_model.state"})
    )
    assert code == 0 and "1 warning" in output


def test_a_module_gets_its_arguments_and_its_own_files_are_cited(cli):
    Path("project").mkdir()
    Path("project/__init__.py").touch()
    write("classic", NO_SET_EPOCH, "project/training.py")
    Path("project/__main__.py").write_text(
        "import os, sys, torch.distributed as dist\nfrom .training import main\n"
        "assert sys.argv[1:] == ['--json', '--', os.environ['LOCAL_RANK']], sys.argv\n"
        "dist.init_process_group('nccl')\nmain()\n"
    )
    code, output, _ = cli("check", "-m", "project", "--", "--json", "--", "${local_rank}")
    assert code == 1 and "same-order at project/training.py:" in output


def test_a_hang_shows_each_ranks_line():
    write("classic", {'"model.pt")': '"model.pt")\ndist.barrier()'})
    (finding,) = check_script("train.py")["findings"]
    barrier, all_reduce = line_of("dist.barrier()"), line_of("dist.all_reduce(counts)")
    assert finding["line"] == barrier
    assert f"rank 0: barrier at train.py:{barrier}" in finding["message"]
    assert (
        f"ranks 1, 2 and 3: all_reduce of 2 float32 at train.py:{all_reduce}" in finding["message"]
    )


@pytest.mark.slow
def test_a_hang_with_no_collective_is_found_too(monkeypatch):
    detect_hangs_sooner(monkeypatch)
    edits = {"if rank == 0:": "dist.recv(torch.zeros(1), src=1 - rank)\nif rank == 0:"}
    (finding,) = check_script(write("manual", edits), nodes=1)["findings"]
    assert (finding["rule"], finding["line"]) == ("mismatched-collectives", line_of("dist.recv"))


@pytest.mark.slow
def test_ranks_that_wait_for_a_slow_one_are_not_hung(monkeypatch):
    detect_hangs_sooner(monkeypatch)
    edits = {
        SAVE: f"{SAVE}\n__import__('time').sleep(4)",
        "dist.destroy_process_group()": "dist.barrier()",
    }
    report = check_script(write("manual", edits), nodes=1)
    assert "mismatched-collectives" in report["passed"], str(report)


@pytest.mark.parametrize(
    "mistake, error, cause",
    [
        ("1 / (1 - rank)", "ZeroDivisionError", "is probably not the cause"),
        ("torch.cuda.CUDAGraph()", "CUDA", "may be the cause"),
    ],
)
def test_a_crash_shows_the_scripts_own_traceback(cli, mistake, error, cause):
    write("manual", {"torch.manual_seed(rank)": mistake})
    code, output, _ = cli("check", "--nodes", 1, "train.py")
    assert code == 2 and error in output and f"CUDA stand-in {cause}" in output
    assert f'train.py", line {line_of(mistake)}, in <module>' in output
    assert "ddp_tutorial" not in output


@pytest.mark.slow
def test_a_script_that_crashes_when_epochs_are_skipped_is_run_again():
    # The first run skips ahead to the last epoch, which makes `done[epoch]` raise an IndexError.
    edits = {
        "make_data(512)": "make_data(128)",
        "for epoch in range(2):": "done = []\nfor epoch in range(70):",
        "sampler.set_epoch(epoch)": """
            sampler.set_epoch(epoch)
            done.append(epoch)
            done[epoch]
        """,
    }
    report = check_script(write("classic", edits), nodes=1)
    assert report.exit_code == 0 and "several-writers" in report["passed"], str(report)
    assert "run a second time" in str(report) and "of the second run" in " ".join(
        str(report).split()
    )


@pytest.mark.slow
def test_a_save_at_long_intervals_is_reached():
    edits = {
        "for epoch in range(2):": "epoch = -1\nwhile True:\n    epoch += 1",
        "train_epoch(ddp_model, loader, optimizer)": """
            train_epoch(ddp_model, loader, optimizer)
            if (epoch + 1) % 5000 == 0:
                torch.save(model.state_dict(), "periodic.pt")
        """,
    }
    (finding,) = check_script(write("classic", edits), nodes=1)["findings"]
    assert finding["rule"] == "several-writers" and "periodic.pt" in finding["message"]


@pytest.mark.parametrize(
    "text, advice",
    [
        ("print('hello')", "never called init_process_group"),
        ("def broken(:", "SyntaxError"),
        ("import os; os.environ['SLURM_PROCID']", "use --launcher slurm"),
        (
            "import argparse as a; p = a.ArgumentParser(); p.add_argument('data'); p.parse_args()",
            "required: data",
        ),
        ("import os; os.abort()", "SIGABRT"),
        ("import torch.distributed as d; d.init_process_group('nccl')", "no training step"),
        (
            "import torch.distributed as d; d.init_process_group(rank=0, world_size=1)",
            "2 processes joined as rank 0",
        ),
        ("import time; time.sleep(600)", "no step was taken in 1 s"),
    ],
)
def test_what_cannot_be_checked_exits_2_and_passes_nothing(cli, text, advice):
    Path("train.py").write_text(text)
    timeout = 1 if "sleep" in text else 120
    code, output, _ = cli("check", "--nodes=1", f"--timeout={timeout}", "--json=r.json", "train.py")
    report = json.loads(Path("r.json").read_text())
    assert code == 2 and advice in output, output
    assert report["passed"] == [] and len(report["not_checked"]) == len(RULE_NAMES)


@pytest.mark.parametrize(
    "words, advice",
    [
        (["missing.py"], "There is no file missing.py"),
        (["-m", "missing.train"], "There is no module"),
        (["lesson.ipynb"], "is a notebook"),
        (["--nodes=1", "--nproc-per-node=1", "train.py"], "2 to 64 ranks"),
        (["--nodes=100000", "train.py"], "2 to 64 ranks"),
        (["--timeout=nan", "train.py"], "above 0"),
        (["--json", "no/such/folder.json", "train.py"], "a folder that exists"),
        (["--json", "train.py", "train.py"], "would overwrite"),
    ],
)
def test_bad_input_gets_a_one_line_error(cli, words, advice):
    Path("train.py").touch()
    code, output, errors = cli("check", *words)
    assert (code, output, errors.count("\n")) == (2, "", 1) and advice in errors


def test_script_arguments_before_the_double_dash_are_explained(cli):
    code, _, errors = cli("check", "train.py", "--epochs", "3")
    # The value is left out, because it could be a secret.
    assert code == 2 and "arguments: --epochs. Put script arguments after --." in errors


def test_the_scripts_own_address_is_never_used():
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"tcp://127.0.0.1:{server.getsockname()[1]}"
        rank_arguments = 'rank=int(os.environ["RANK"]), world_size=2'
        edits = {'group("nccl")': f'group("nccl", init_method="{address}", {rank_arguments})'}
        assert check_script(write("classic", edits), nodes=1).exit_code == 0
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


def test_experiment_trackers_are_disabled_even_if_the_script_enables_them():
    Path("wandb.py").write_text("def init(mode=None): return mode\ndef login(): raise OSError\n")
    track = """
        import os, wandb
        assert os.environ["WANDB_MODE"] == wandb.init(mode="online") == "disabled"
        assert wandb.login() and os.environ["MLFLOW_TRACKING_URI"].startswith("file:")
    """
    report = check_script(write("manual", {SAVE: track}), nodes=1)
    assert report.exit_code == 0, str(report)


@pytest.mark.slow
@pytest.mark.parametrize("signum, exit_code", [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
def test_a_signal_leaves_no_process_and_no_folder(signum, exit_code):
    Path("train.py").write_text(STARTS_A_CHILD)
    with tempfile.TemporaryDirectory() as temp:
        checker = subprocess.Popen(
            [sys.executable, "-m", "ddp_tutorial", "check", "train.py"],
            env={**os.environ, "TMPDIR": temp},
        )

        def descendants():
            found = psutil.Process(checker.pid).children(recursive=True)
            return found if sum(process.name() == "sleep" for process in found) == 4 else None

        processes = eventually(descendants)
        checker.send_signal(signum)
        assert checker.wait(60) == exit_code
        eventually(lambda: not any(is_alive(process.pid) for process in processes))
        eventually(lambda: not list(Path(temp).glob("ddp-check-*")))


@pytest.mark.slow
def test_a_timeout_leaves_no_process_and_no_folder():
    Path("train.py").write_text("")
    check_script("train.py", nodes=1)  # Warm up, so that start-up does not use up the timeout.
    Path("train.py").write_text(STARTS_A_CHILD)
    report = check_script("train.py", nodes=1, timeout=5)
    started = re.findall(r"rank (\d+), child (\d+), folder (\S+)", str(report))
    assert report.exit_code == 2 and len(started) == 2, str(report)
    pids = [int(pid) for rank, child, _ in started for pid in (rank, child)]
    eventually(lambda: not any(map(is_alive, pids)))
    assert not any(Path(folder).exists() for _, _, folder in started)


@pytest.mark.slow
def test_only_a_limited_number_of_steps_and_epochs_is_recorded():
    script = Path(write("classic", {"range(2)": "range(18)"})).absolute()  # 288 steps.
    with record_run(Plan(script, (), 1, 2, "torchrun", 120, truncation=Truncation.NONE)) as run:
        assert run.all_ranks_succeeded
        assert len(run.ranks[0].events_of(Step)) == MAX_RECORDED_STEPS
        evaluations = 1
        assert len(run.ranks[0].events_of(LoaderPass)) == MAX_PASSES_PER_LOCATION + evaluations


def test_the_manual_lists_every_rule():
    manual = (ROOT / "docs/check.md").read_text()
    assert all(f"`{name}`" in manual for name in RULE_NAMES)


@pytest.mark.slow
def test_the_readme_shows_a_real_report():
    template = (ROOT / "scripts/templates/train_ddp.py").read_text()
    Path("train.py").write_text(template.replace("sampler.set_epoch(epoch)", "pass"))
    finding_and_lists = str(check_script("train.py")).rpartition("\n\n")[0]
    assert finding_and_lists in (ROOT / "README.md").read_text()


@pytest.mark.slow
def test_a_spawned_rank_that_has_exited_keeps_its_error():
    edits = {
        "dist.destroy_process_group()": "raise KeyError('lost')",
        "mp.spawn(worker, args=(gpus,), nprocs=gpus)": """
            for process in mp.spawn(worker, args=(gpus,), nprocs=gpus, join=False).processes:
                process.join()
        """,
    }
    script = Path("train.py").absolute()
    script.write_text(edited("spawned", edits))
    with record_run(Plan(script, (), 1, 2, "python", 120)) as run:
        errors = [rank.events_of(ScriptEnded) for rank in run.ranks]
        assert any(errors) and all("lost" in end.error for ends in errors for end in ends)
