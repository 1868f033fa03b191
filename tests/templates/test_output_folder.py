"""No job destroys an earlier model, or writes into the folder of a job that is still running."""

import multiprocessing
import os
import signal
from pathlib import Path

import pytest

from ddp_tutorial import launch
from support import eventually, linux, load
from support.templates import (
    DDP,
    RESUMABLE,
    SINGLE,
    STREAMING,
    TINY_DATA,
    call_main_alone,
    edited,
    error_on_warm_ranks,
    files_in,
    on_warm_ranks,
    ranks_for,
    slow,
)

ONE_EPOCH = ("--epochs", 1, "--out", "out")


def write_earlier_results(*names):
    Path("out").mkdir()
    for name in names:
        Path("out", name).write_text(f"the earlier {name}")


@pytest.mark.parametrize("name", [slow(SINGLE), DDP])
def test_earlier_models_are_kept(name, capsys):
    write_earlier_results("model.pt", "model.1.pt")
    on_warm_ranks(edited(name, data=TINY_DATA), *ONE_EPOCH, ranks=ranks_for(name))
    assert Path("out/model.1.pt").read_text() == "the earlier model.1.pt"
    assert Path("out/model.2.pt").read_text() == "the earlier model.pt"
    assert "Kept the earlier model.pt as out/model.2.pt" in capsys.readouterr().out
    assert "1.weight" in load("out/model.pt")


def test_a_run_without_a_snapshot_keeps_the_results_of_an_earlier_run():
    write_earlier_results("model.pt", "best.pt", "metrics.jsonl")
    on_warm_ranks(edited(RESUMABLE, data=TINY_DATA), *ONE_EPOCH)
    assert Path("out/model.1.pt").read_text() == "the earlier model.pt"
    assert Path("out/best.1.pt").read_text() == "the earlier best.pt"
    assert Path("out/metrics.1.jsonl").read_text() == "the earlier metrics.jsonl"
    assert load("out/best.pt").keys() == load("out/model.pt").keys()


def test_a_kill_during_a_save_leaves_no_half_written_model_and_keeps_the_earlier_one():
    write_earlier_results("model.pt")
    die_while_writing = """
import signal
plain_save = torch.save

def save_and_die(contents, file):
    plain_save(contents, file)
    if not isinstance(file, io.BytesIO):
        file.truncate(1000)
        os.kill(os.getpid(), signal.SIGKILL)

torch.save = save_and_die
"""
    script = edited(DDP, die_while_writing, TINY_DATA)
    assert "SIGKILL" in error_on_warm_ranks(script, *ONE_EPOCH, ranks=1)
    models = [contents for name, contents in files_in("out").items() if name.endswith(".pt")]
    assert models == [b"the earlier model.pt"]


@pytest.mark.parametrize("name", [slow(SINGLE), slow(DDP), RESUMABLE, slow(STREAMING)])
def test_a_second_job_in_the_same_folder_is_refused(name):
    without_waiting = """
plain_acquire = FileLock.acquire
FileLock.acquire = lambda lock, timeout: plain_acquire(lock, timeout=0)
"""
    first_script = edited(
        name,
        data=TINY_DATA,
        after_step="while not os.path.exists('refused'): open('training', 'w'); time.sleep(0.01)",
    )
    second_script = edited(name, without_waiting, TINY_DATA, path="second.py")

    def two_jobs():
        if os.environ["RANK"] == "0":
            return call_main_alone(first_script, *ONE_EPOCH)
        eventually(Path("training").exists)
        before = files_in("out")
        with pytest.raises(SystemExit, match="Another job is writing to out. Change --out"):
            call_main_alone(second_script, "--epochs", 2, "--seed", 1, "--out", "out")
        assert files_in("out") == before
        Path("refused").touch()

    launch(two_jobs, timeout=120)
    assert "1.weight" in load("out/model.pt")


@linux
def test_the_folder_is_free_after_a_kill_although_the_jobs_workers_outlive_it(capsys):
    kill = """
def kill_only_the_rank():
    assert multiprocessing.active_children()
    os.kill(os.getpid(), signal.SIGKILL)
"""
    # At the epoch's last step the worker is idle, and takes seconds to notice that it is alone.
    dying = edited(RESUMABLE, kill, TINY_DATA, "if step == 8: kill_only_the_rank()", "dying.py")
    script = edited(RESUMABLE, data=TINY_DATA)
    flags = (*ONE_EPOCH, "--workers", 1, "--save-every", 3)

    def kill_and_run_again():
        """The first job is a child, because `launch` would kill its workers together with it."""
        job = multiprocessing.Process(target=call_main_alone, args=(dying, *flags))
        job.start()
        job.join()
        assert job.exitcode == -signal.SIGKILL
        call_main_alone(script, *flags)

    launch(kill_and_run_again, nprocs=1)
    output = capsys.readouterr().out
    assert "at epoch 0, step 6" in output and "Test accuracy" in output
