"""Resumed runs compared with uninterrupted ones, with dropout, BatchNorm and augmentation."""

import functools
import os
import re
import runpy
import shutil
import signal
from pathlib import Path

import psutil
import pytest
import torch

from ddp_tutorial import RankError, launch
from ddp_tutorial.launching.shell import Job, run
from support import ONE_NODE, ROOT, eventually, is_alive, load, torchrun, words
from support.templates import (
    AWKWARD_DATA,
    AWKWARD_MODEL,
    assert_same_model,
    edited,
    kill_rank_1_once,
    on_warm_ranks,
    slow,
    two_restarting_nodes,
)

RESUMABLE = "train_resumable.py"
STREAMING = "train_streaming.py"
EPOCHS = ("--epochs", 2)  # On two ranks, an epoch has 16 steps.


def write_script(name=RESUMABLE, after_step="", data=AWKWARD_DATA):
    return edited(name, AWKWARD_MODEL, data, after_step, "with_hook.py" if after_step else None)


def stop_after(step, *flags, out="out", name=RESUMABLE, ranks=2, data=AWKWARD_DATA):
    """Train until the last rank, and no other, receives SIGTERM after this many steps."""
    send_signal = f"if (step, rank) == ({step}, {ranks - 1}): os.kill(os.getpid(), signal.SIGTERM)"
    script = write_script(name, send_signal, data)
    with pytest.raises(RankError, match="Stopped by a signal"):
        on_warm_ranks(script, *EPOCHS, *flags, "--out", out, ranks=ranks)


def train_to_end(*flags, out="out", name=RESUMABLE, ranks=2, data=AWKWARD_DATA):
    on_warm_ranks(write_script(name, data=data), *EPOCHS, *flags, "--out", out, ranks=ranks)


@functools.cache
def uninterrupted_weights(*flags, **options):
    train_to_end(*flags, out="reference", **options)
    return load("reference/model.pt")


def assert_equals_uninterrupted_run(*flags, atol=0, **options):
    expected = uninterrupted_weights(*flags, **options)
    torch.testing.assert_close(load("out/model.pt"), expected, atol=atol, rtol=0)


def resume_positions(output):
    """The epoch and the step of each resume."""
    found = re.findall(r"Resuming from out/snapshot.pt at epoch (\d+), step (\d+)", output)
    return [(int(epoch), int(step)) for epoch, step in found]


@pytest.mark.parametrize(
    "name, ranks, workers",
    [
        (RESUMABLE, 2, 0),
        slow(RESUMABLE, 1, 2),
        slow(STREAMING, 1, 0),
        slow(STREAMING, 2, 2),
    ],
)
def test_a_run_stopped_three_times_equals_an_uninterrupted_one(name, ranks, workers, capsys):
    flags = ("--workers", workers)
    steps_per_epoch = 32 // ranks
    # Stop in the middle of an epoch, then at its last step, and then at the next one's first step.
    for steps in (5, steps_per_epoch - 5, 1):
        stop_after(steps, *flags, name=name, ranks=ranks)
    train_to_end(*flags, name=name, ranks=ranks)
    resumed_output = capsys.readouterr().out
    assert resume_positions(resumed_output) == [(0, 5), (0, steps_per_epoch), (1, 1)]

    train_to_end(*flags, out="reference", name=name, ranks=ranks)
    assert_same_model("out", "reference")
    metrics = re.compile(r"(?:Epoch \d \||Test accuracy).*")
    assert metrics.findall(resumed_output) == metrics.findall(capsys.readouterr().out)


def test_numpy_augmentation_in_workers_resumes_exactly():
    data = "import numpy\n" + AWKWARD_DATA.replace("random.random()", "numpy.random.rand()")
    stop_after(21, "--workers", 1, data=data)
    train_to_end("--workers", 1, data=data)
    assert_equals_uninterrupted_run("--workers", 1, data=data)


@pytest.mark.slow
def test_on_three_ranks_a_resumed_run_differs_only_by_rounding():
    stop_after(14, ranks=3)
    train_to_end(ranks=3)
    assert_equals_uninterrupted_run(ranks=3, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("signum", [signal.SIGTERM, signal.SIGUSR1])
def test_a_signal_to_torchrun_saves_fails_the_job_and_leaves_no_process(signum):
    script = write_script(after_step="print('step'); time.sleep(0.2)")
    signals_option = re.search(r"--signals-to-handle=[\w,]+", Path(script).read_text())[0]
    with Job() as job:
        flags = words(*EPOCHS, "--workers", 2, "--out", "out")
        agent = job.start(f"{ONE_NODE} --nproc-per-node=2 {signals_option} {script} {flags}")
        job.wait_for("step(.|\n)*step(.|\n)*step")
        descendants = [child.pid for child in psutil.Process(agent.pid).children(recursive=True)]
        agent.send_signal(signum)
        job.finish(fails=True)
        eventually(lambda: not any(map(is_alive, descendants)), 10)
    epoch, step, _ = load("out/snapshot.pt")["progress"]
    assert len(descendants) >= 6 and "Stopped by a signal" in job.output
    assert epoch == 0 and 0 < step < 16 and os.listdir("out") == ["snapshot.pt"]
    train_to_end("--workers", 2)
    assert_equals_uninterrupted_run("--workers", 2)


@pytest.mark.slow
def test_each_kill_costs_one_restart_even_if_a_rank_restarts_late():
    rank_0_is_late = "import time\ntime.sleep(1.5 * (os.environ['RANK'] == '0'))\n"
    kill = "if step == 11 and attempt < 2 and rank == attempt: os.kill(os.getpid(), 9)"
    script = write_script(after_step=kill, data=AWKWARD_DATA + rank_0_is_late)
    flags = (*EPOCHS, "--save-every", 7, "--out", "out")
    output = torchrun(2, "--max-restarts=2", script, *flags, timeout=300)
    assert resume_positions(output) == [(0, 7), (1, 0)]
    assert_equals_uninterrupted_run()


@pytest.mark.slow
def test_two_nodes_restart_although_their_restart_counts_differ():
    script = write_script(after_step=kill_rank_1_once(after=21))
    agents = two_restarting_nodes(script, *EPOCHS, "--out", "out")
    assert "at epoch 1, step 0" in run(*agents, timeout=300)
    assert_equals_uninterrupted_run()


def test_nodes_with_separate_disks_resume_from_the_newest_snapshot(capsys):
    stop_after(5)
    shutil.copytree("out", "other node")
    stop_after(15, out="other node")
    script = write_script()

    def main():
        out = "other node" if os.environ["RANK"] == "1" else "out"
        runpy.run_path(script)["main"]([*map(str, EPOCHS), "--out", out])

    launch(main)
    assert resume_positions(capsys.readouterr().out) == [(1, 4)]
    assert_equals_uninterrupted_run()


def test_it_resumes_on_another_number_of_ranks_with_the_same_global_batch_size():
    send_signal = "if step == 9: os.kill(os.getpid(), signal.SIGUSR1)"
    for ranks in (2, 4):
        with pytest.raises(RankError, match="Stopped by a signal"):
            script = edited(RESUMABLE, after_step=send_signal)
            on_warm_ranks(script, "--batch-size", 64 // ranks, "--out", "out", ranks=ranks)
    for out in ("out", "reference"):
        on_warm_ranks(edited(RESUMABLE), "--epochs", 1, "--batch-size", 64, "--out", out, ranks=1)
    assert_same_model("out", "reference", atol=1e-4)


@pytest.mark.parametrize("name", [RESUMABLE, slow(STREAMING)])
def test_changed_settings_are_rejected_but_more_epochs_are_accepted(name):
    script = write_script(name)
    on_warm_ranks(script, "--epochs", 1, "--out", "out")
    snapshot_before = Path("out/snapshot.pt").read_bytes()
    for flags, ranks in [(["--lr", 0.5], 2), (["--seed", 1], 2), (["--batch-size", 8], 2), ([], 1)]:
        with pytest.raises(RankError, match="out/snapshot.pt is for .* change --out"):
            on_warm_ranks(script, *flags, "--out", "out", ranks=ranks)
    assert Path("out/snapshot.pt").read_bytes() == snapshot_before
    train_to_end(name=name)
    assert_equals_uninterrupted_run(name=name)


def test_a_kill_during_a_save_keeps_the_previous_snapshot():
    stop_after(5)
    kill_in_save = "if (step, rank) == (1, 0): os.fsync = lambda _: os.kill(os.getpid(), 9)"
    with pytest.raises(RankError, match="SIGKILL"):
        on_warm_ranks(write_script(after_step=kill_in_save), *EPOCHS, "--out", "out")
    assert load("out/snapshot.pt")["progress"][:2] == (0, 5)
    train_to_end()
    assert sorted(os.listdir("out")) == ["model.pt", "snapshot.pt"]
    assert_equals_uninterrupted_run()


def test_a_snapshot_of_format_1_resumes(capsys):
    shutil.copytree(ROOT / "tests/formats/template-v1", "out")
    model_source = Path("out/model.txt").read_text()
    for out in ("out", "reference"):
        on_warm_ranks(edited(RESUMABLE, model_source), "--epochs", 1, "--out", out)
    assert resume_positions(capsys.readouterr().out) == [(0, 9)]
    assert_same_model("out", "reference", atol=1e-5)


@pytest.mark.slow
def test_a_split_made_with_pythons_random_is_the_same_on_all_ranks_and_after_a_restart():
    data = """
plain_data = build_data
def build_data():
    train_set, test_set = plain_data()
    return torch.utils.data.Subset(train_set, random.sample(range(4096), 1024)), test_set
"""
    stop_after(5, data=data)
    train_to_end(data=data)
    assert_equals_uninterrupted_run(data=data)
