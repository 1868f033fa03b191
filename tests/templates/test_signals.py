"""SIGINT, SIGTERM and SIGUSR1 save a snapshot and fail the job, whichever process receives them."""

import multiprocessing
import os
import signal
from pathlib import Path

import psutil
import pytest

from ddp_tutorial import launch
from ddp_tutorial.launching.shell import Job
from support import ONE_NODE, eventually, is_alive, linux, load, words
from support.resuming import (
    AUGMENTED_DATA,
    EPOCHS,
    assert_equals_uninterrupted_run,
    train_to_end,
    write_script,
)
from support.templates import (
    RESUMABLE,
    STREAMING,
    TINY_DATA,
    call_main,
    edited,
    error_on_warm_ranks,
    files_in,
    slow,
)

WORKERS = ("--workers", 1)
SEND_SIGNAL = """
import psutil, subprocess

def send_signal(name, receiver):
    rank_1 = os.environ["RANK"] == "1"
    workers = [child.pid for child in psutil.Process().children(recursive=True)]
    Path(f"workers of rank {os.environ['RANK']}").write_text(" ".join(map(str, workers)))
    pids = {
        "one rank": [os.getpid()] if rank_1 else [],
        "one worker": workers[:1] if rank_1 else [],
        "every process": [*workers, os.getpid()],
    }[receiver]
    for pid in pids:  # Send it from another process, as a terminal or a scheduler does.
        subprocess.run(f"kill -s {name.removeprefix('SIG')} {pid}", shell=True, check=True)
"""


def stop_with(signal_name, receiver, capsys, name=RESUMABLE, data=AUGMENTED_DATA):
    """Send the signal after step 5, and check that the job saves, fails and leaves no worker."""
    # A worker passes a signal on in a thread of its own, so the later steps give it time to.
    send = f"send_signal({signal_name!r}, {receiver!r})"
    hook = f"{send} if step == 5 else time.sleep(0.2 * (step > 5))"
    script = write_script(name, hook, data + SEND_SIGNAL)

    def run_in_a_child():
        """`launch` would kill whatever a rank leaves behind, before the test could see it."""
        flags = (*EPOCHS, *WORKERS, "--out", "out")
        rank = multiprocessing.Process(target=call_main, args=(script, *flags))
        rank.start()
        rank.join()
        workers = Path(f"workers of rank {os.environ['RANK']}").read_text().split()
        return rank.exitcode, [is_alive(int(pid)) for pid in workers]

    assert launch(run_in_a_child, timeout=120) == [(1, [False])] * 2
    assert capsys.readouterr().out.count("Stopped by a signal") == 2
    position = load("out/snapshot.pt")["progress"][:2]
    assert position >= (0, 5) if receiver == "one worker" else position == (0, 5)
    assert "model.pt" not in files_in("out")


@linux
@pytest.mark.parametrize(
    "signal_name, receiver",
    [
        slow("SIGINT", "one rank"),
        slow("SIGINT", "one worker"),
        slow("SIGINT", "every process"),
        slow("SIGTERM", "one worker"),  # The tests of resuming send SIGTERM to one rank.
        ("SIGTERM", "every process"),
        slow("SIGUSR1", "one rank"),
        ("SIGUSR1", "one worker"),
        slow("SIGUSR1", "every process"),
    ],
)
def test_a_signal_saves_a_snapshot_and_leaves_no_worker(signal_name, receiver, capsys):
    stop_with(signal_name, receiver, capsys)


@linux
@pytest.mark.slow
def test_the_streaming_template_saves_after_a_signal_to_every_process(capsys):
    stop_with("SIGUSR1", "every process", capsys, name=STREAMING)


@linux
def test_it_stops_and_resumes_where_workers_start_from_a_fork_server_by_default(capsys):
    """That is Python 3.14's default. A fork server cannot receive a lambda, and dies on SIGTERM."""
    as_on_python_3_14 = """
multiprocessing.set_start_method("forkserver", force=True)
data_without_lambda = build_data
def build_data():
    train_set, test_set = data_without_lambda()
    train_set.transform = lambda image: image
    return train_set, test_set
"""
    data = AUGMENTED_DATA + as_on_python_3_14
    stop_with("SIGTERM", "every process", capsys, data=data)
    train_to_end(*WORKERS, data=data)
    assert_equals_uninterrupted_run(*WORKERS)


def test_ctrl_c_saves_a_snapshot_although_it_has_also_ended_tee():
    ctrl_c = """
def ctrl_c():
    reader, writer = os.pipe()
    os.dup2(writer, 1)
    os.close(reader)
    os.kill(os.getpid(), signal.SIGINT)
"""
    script = edited(RESUMABLE, ctrl_c, TINY_DATA, after_step="if step == 3: ctrl_c()")
    assert "Stopped by a signal" in error_on_warm_ranks(script, "--out", "out", ranks=1)
    assert load("out/snapshot.pt")["progress"][:2] == (0, 3)


@pytest.mark.slow
@pytest.mark.parametrize(
    "signum, option",
    [
        (signal.SIGINT, ""),
        (signal.SIGTERM, ""),
        (signal.SIGUSR1, "--signals-to-handle=SIGTERM,SIGINT,SIGHUP,SIGQUIT,SIGUSR1"),
        (signal.SIGUSR1, ""),  # This kills torchrun, and never reaches the ranks.
    ],
    ids=["SIGINT", "SIGTERM", "handled SIGUSR1", "unhandled SIGUSR1"],
)
def test_a_signal_to_torchrun_saves_fails_the_job_and_leaves_no_process(signum, option):
    script = write_script(after_step="print('stepped'); time.sleep(0.2)")
    with Job() as job:
        flags = words(*EPOCHS, *WORKERS, "--out", "out")
        agent = job.start(f"{ONE_NODE} --nproc-per-node=2 {option} {script} {flags}")
        job.wait_for("stepped(.|\n)*stepped(.|\n)*stepped")
        descendants = [child.pid for child in psutil.Process(agent.pid).children(recursive=True)]
        agent.send_signal(signum)
        job.wait_for("Stopped by a signal", timeout=60)
        job.finish(fails=True)
        eventually(lambda: not any(map(is_alive, descendants)))
    epoch, step, _ = load("out/snapshot.pt")["progress"]
    assert len(descendants) >= 4
    assert (epoch, step) > (0, 0)
    assert "model.pt" not in files_in("out")
    train_to_end(*WORKERS)
    assert_equals_uninterrupted_run(*WORKERS)


LOSE_THE_LAUNCHER = """
os.environ["TORCHELASTIC_RUN_ID"] = "job"
data_of_an_orphan = build_data

def build_data():
    os.getppid = lambda: 1
    return data_of_an_orphan()
"""


def test_a_rank_that_loses_torchrun_while_it_loads_its_data_stops():
    script = edited(RESUMABLE, data=TINY_DATA + LOSE_THE_LAUNCHER)
    assert "Stopped by a signal" in error_on_warm_ranks(script, "--out", "out", ranks=1)
    assert load("out/snapshot.pt")["progress"][:2] == (0, 1)
