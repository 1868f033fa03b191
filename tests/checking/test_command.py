"""`ddp-tutorial check` as a user meets it: its report, its exit codes, and what it leaves."""

import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

from ddp_tutorial import check_script
from ddp_tutorial.checking.job import SECONDS_AFTER_PLENTY
from ddp_tutorial.checking.rules import NAMES
from support import ROOT, eventually, is_alive
from support.checking import edited

NO_SET_EPOCH = {"sampler.set_epoch(epoch)": ""}
SAVE = 'torch.save(model.state_dict(), "model.pt")'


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
    assert sorted([finding["rule"], *report["passed"], *unchecked]) == sorted(NAMES)
    assert unchecked == ["batchnorm"]

    from_python = check_script(name)
    assert from_python == report
    assert "&lt;b&gt;script.py" in from_python._repr_html_()


def test_a_warning_alone_exits_0(cli):
    code, output, _ = cli("check", write("classic", {"model.state": "ddp_model.state"}))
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


def test_a_hang_with_no_collective_is_found_too():
    edits = {"if rank == 0:": "dist.recv(torch.zeros(1), src=1 - rank)\nif rank == 0:"}
    (finding,) = check_script(write("by_hand", edits), nodes=1)["findings"]
    assert (finding["rule"], finding["line"]) == ("mismatched-collectives", line_of("dist.recv"))


def test_ranks_that_wait_for_a_slow_one_are_not_hung():
    edits = {
        SAVE: f"{SAVE}\n__import__('time').sleep(3)",
        "dist.destroy_process_group()": "dist.barrier()",
    }
    report = check_script(write("by_hand", edits), nodes=1)
    assert "mismatched-collectives" in report["passed"], str(report)


@pytest.mark.parametrize(
    "mistake, error, blame",
    [
        ("1 / (1 - rank)", "ZeroDivisionError", "is probably not the cause"),
        ("torch.cuda.CUDAGraph()", "CUDA", "may be the cause"),
    ],
)
def test_a_crash_shows_the_scripts_own_traceback(cli, mistake, error, blame):
    write("by_hand", {"torch.manual_seed(rank)": mistake})
    code, output, _ = cli("check", "--nodes", 1, "train.py")
    assert code == 2 and error in output and f"stand-in for CUDA {blame}" in output
    assert f'train.py", line {line_of(mistake)}, in <module>' in output
    assert "ddp_tutorial" not in output


@pytest.mark.parametrize(
    "pause", [0, pytest.param(SECONDS_AFTER_PLENTY + 2, marks=pytest.mark.slow, id="slow-machine")]
)
def test_a_script_that_cannot_bear_the_cutting_is_run_again_more_gently(pause):
    # Only the second run gets to epoch 17, and by then a loop in a library would have had plenty.
    edits = {
        "for epoch in range(3):": "done = []\nfor epoch in range(1000):",
        "sampler.set_epoch(epoch)": f"""
            sampler.set_epoch(epoch)
            done.append(epoch)
            done[epoch]
            __import__("time").sleep({pause} if epoch == 17 else 0)
        """,
    }
    report = check_script(write("classic", edits), nodes=1)
    assert report.exit_code == 0 and "several-writers" in report["passed"], str(report)


def test_a_save_at_long_intervals_is_reached():
    edits = {
        "for epoch in range(3):": "epoch = -1\nwhile True:\n    epoch += 1",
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
        ("import os; os.environ['SLURM_PROCID']", "if srun does, slurm"),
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
        ("import time; time.sleep(600)", "no step was taken in 3 s"),
    ],
)
def test_what_cannot_be_checked_exits_2_and_passes_nothing(cli, text, advice):
    Path("train.py").write_text(text)
    timeout = 3 if "sleep" in text else 120
    code, output, _ = cli("check", "--nodes=1", f"--timeout={timeout}", "--json=r.json", "train.py")
    report = json.loads(Path("r.json").read_text())
    assert code == 2 and advice in output, output
    assert report["passed"] == [] and len(report["not_checked"]) == len(NAMES)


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
def test_bad_input_gets_one_line(cli, words, advice):
    Path("train.py").touch()
    code, output, errors = cli("check", *words)
    assert (code, output, errors.count("\n")) == (2, "", 1) and advice in errors


def test_the_scripts_arguments_in_the_wrong_place_are_explained(cli):
    code, _, errors = cli("check", "train.py", "--epochs", "3")
    assert code == 2 and "--epochs 3. The script's own go after --." in errors


def test_the_scripts_own_address_is_never_used():
    with socket.create_server(("127.0.0.1", 0)) as somebody_else:
        address = f"tcp://127.0.0.1:{somebody_else.getsockname()[1]}"
        place = 'rank=int(os.environ["RANK"]), world_size=2'
        edits = {'group("nccl")': f'group("nccl", init_method="{address}", {place})'}
        assert check_script(write("classic", edits), nodes=1).exit_code == 0
        somebody_else.setblocking(False)
        with pytest.raises(BlockingIOError):
            somebody_else.accept()


def test_trackers_are_switched_off_whatever_the_script_asks():
    Path("wandb.py").write_text("def init(mode=None): return mode\ndef login(): raise OSError\n")
    track = """
        import os, wandb
        assert os.environ["WANDB_MODE"] == wandb.init(mode="online") == "disabled"
        assert wandb.login() and os.environ["MLFLOW_TRACKING_URI"].startswith("file:")
    """
    report = check_script(write("by_hand", {SAVE: track}), nodes=1)
    assert report.exit_code == 0, str(report)


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL, "timeout"])
@pytest.mark.slow
def test_no_process_and_no_folder_is_left(ending, tmp_path):
    Path("train.py").write_text(
        "import subprocess, time\n"
        "subprocess.Popen(['sleep', '600'], start_new_session=True)\ntime.sleep(600)\n"
    )
    with tempfile.TemporaryDirectory() as temp:
        limit = 25 if ending == "timeout" else 600
        checker = subprocess.Popen(
            [sys.executable, "-m", "ddp_tutorial", "check", f"--timeout={limit}", "train.py"],
            env={**os.environ, "TMPDIR": temp},
            # A shell's background job ignores Ctrl-C, and its children inherit that.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )

        def family():
            found = psutil.Process(checker.pid).children(recursive=True)
            return found if sum(each.name() == "sleep" for each in found) == 4 else None

        processes = eventually(family)
        if ending != "timeout":
            checker.send_signal(ending)
        assert checker.wait(60) == {signal.SIGINT: 130, signal.SIGKILL: -9, "timeout": 2}[ending]
        eventually(lambda: not any(is_alive(process.pid) for process in processes))
        eventually(lambda: not list(Path(temp).glob("ddp-check-*")))


@pytest.mark.slow
def test_what_is_kept_does_not_grow_with_the_run():
    from ddp_tutorial.checking.checker import observe
    from ddp_tutorial.checking.plan import Cutting, Plan

    sizes = []
    for epochs in (20, 80):
        script = Path(write("classic", {"range(3)": f"range({epochs})"})).absolute()
        with observe(Plan(script, (), 1, 2, "torchrun", 120, cutting=Cutting.NEVER)) as run:
            assert run.all_ended_well
            kinds = {kind.__name__: len(events) for kind, events in run.ranks[0].by_kind.items()}
            sizes.append((kinds["Step"], kinds["Reading"]))
    assert sizes[0] == sizes[1]


def test_the_manual_lists_every_rule_and_the_readme_shows_a_real_report():
    manual = (ROOT / "docs/check.md").read_text()
    assert all(f"`{name}`" in manual for name in NAMES)

    template = (ROOT / "scripts/templates/train_ddp.py").read_text()
    Path("train.py").write_text(template.replace("sampler.set_epoch(epoch)", "pass"))
    finding_and_lists = str(check_script("train.py")).rpartition("\n\n")[0]
    assert finding_and_lists in (ROOT / "README.md").read_text()
