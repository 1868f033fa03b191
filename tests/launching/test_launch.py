"""`launch`: results, failures, hangs and clean-up."""

import contextlib
import ctypes
import io
import multiprocessing
import os
import random
import signal
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
import torch.distributed as dist

from ddp_tutorial import HangError, RankError, UsageError, launch, process_group
from ddp_tutorial.launching import launcher, processes
from ddp_tutorial.launching.shell import run
from ddp_tutorial.machine import usable_cores
from support import eventually, is_alive, linux, words

with_both_starters = pytest.mark.parametrize(
    "starter", ["default", pytest.param("spawn", marks=pytest.mark.slow)], indirect=True
)


@pytest.fixture
def starter(request, monkeypatch):
    """With "spawn", ranks start as they do on macOS: as new interpreters, with no fork server."""
    if request.param == "spawn":
        monkeypatch.setattr(processes, "USE_FORK_SERVER", False)
    return request.param


def test_results_come_in_rank_order_even_when_large_and_late():
    def result():
        rank = int(os.environ["RANK"])
        time.sleep(0.1 * (2 - rank))
        return torch.full((5_000_000,), float(rank))

    results = launch(result, nprocs=3)
    assert [(len(r), r.min(), r.max()) for r in results] == [(5_000_000, n, n) for n in range(3)]


@with_both_starters
def test_ranks_inherit_the_working_directory_environment_and_path(starter, tmp_path, monkeypatch):
    if starter == "default":
        launch(lambda: None)  # Start the fork server before the changes below.
    folder = tmp_path / "mon été"
    folder.mkdir()
    (folder / "late_module.py").write_text("VALUE = 7")
    monkeypatch.chdir(folder)
    monkeypatch.syspath_prepend(folder)
    monkeypatch.setenv("LATE", "é")
    monkeypatch.delenv("HOME")
    monkeypatch.setenv("TORCH_DISTRIBUTED_DEBUG", "DETAIL")

    def inspect_rank():
        variables = os.environ["LATE"], os.environ.get("HOME"), dist.get_debug_level().name
        return os.getcwd(), __import__("late_module").VALUE, *variables

    assert launch(inspect_rank, nprocs=1) == [(str(folder), 7, "é", None, "DETAIL")]


def test_unseeded_ranks_draw_different_numbers():
    def draw():
        return torch.rand(1, dtype=torch.float64).item(), np.random.rand(), random.random()

    torch.manual_seed(0)
    for numbers_from_one_rng in zip(*launch(draw), *launch(draw)):
        assert len(set(numbers_from_one_rng)) == 4


@with_both_starters
def test_dataloader_workers_get_a_local_class_and_exit_with_their_rank(starter):
    class Pids(torch.utils.data.IterableDataset):
        def __iter__(self):
            while True:
                yield os.getpid()

    def die_with_a_worker():
        batches = iter(torch.utils.data.DataLoader(Pids(), num_workers=1))
        Path("worker").write_text(str(next(batches).item()))
        os.kill(os.getpid(), signal.SIGKILL)

    # "forkserver" is the default from Python 3.14, and cannot give a worker a local class.
    previous_method = multiprocessing.get_start_method(allow_none=True)
    multiprocessing.set_start_method("forkserver", force=True)
    try:
        with pytest.raises(RankError, match="SIGKILL"):
            launch(die_with_a_worker, nprocs=1)
    finally:
        multiprocessing.set_start_method(previous_method, force=True)
    eventually(lambda: not is_alive(int(Path("worker").read_text())))


def test_torchs_special_modules_can_be_pickled():
    def inspect_rank():
        return torch.backends.cudnn.benchmark, torch.ops.aten.neg(torch.tensor(1)).item()

    assert launch(inspect_rank) == [(False, -1)] * 2


def test_lines_are_labelled_and_never_interleaved(capsys):
    def print_many_lines():
        rank = os.environ["RANK"]
        for _ in range(300):
            for _ in range(3):
                print(rank * 3000, end="", flush=True)
            print()
        os.write(2, b"from C \xff\n")
        print("unfinished", end="")

    launch(print_many_lines)
    lines = capsys.readouterr().out.splitlines()
    for rank in "01":
        own = [line[9:] for line in lines if line.startswith(f"[rank {rank}] ")]
        assert own == [rank * 9000] * 300 + ["from C \ufffd", "unfinished"]
    assert len(lines) == 604


def test_the_rank_that_failed_first_is_reported_and_not_its_peers():
    def fail(failing_rank):
        dist.init_process_group("gloo")
        try:
            if dist.get_rank() == failing_rank:
                raise ValueError("the real cause")
            dist.barrier()
        finally:
            dist.destroy_process_group()
            time.sleep(0.2 * (int(os.environ["RANK"]) == failing_rank))

    for failing_rank in (0, 1, 2):
        with pytest.raises(RankError, match="the real cause") as caught:
            launch(fail, failing_rank, nprocs=3)
        assert caught.value.rank == failing_rank and "by peer" not in str(caught.value)


@pytest.mark.parametrize(
    "starter, exit_abruptly, message",
    [
        ("default", lambda: os.kill(os.getpid(), signal.SIGKILL), "killed by SIGKILL"),
        ("default", lambda: ctypes.string_at(0), r"(?s)killed by SIGSEGV.*ctypes.string_at\(0\)"),
        ("default", lambda: os._exit(0), "exited with code 0 before"),
        ("default", lambda: sys.exit(3), "SystemExit: 3"),
        pytest.param(
            "spawn",
            lambda: ctypes.string_at(0),
            r"(?s)killed by SIGSEGV.*ctypes.string_at\(0\)",
            marks=pytest.mark.slow,
        ),
    ],
    indirect=["starter"],
    ids=["sigkill", "segfault", "os._exit", "sys.exit", "segfault in a spawned rank"],
)
def test_a_rank_that_dies_is_named(starter, exit_abruptly, message):
    def die():
        with process_group(device="cpu") as world:
            if world.rank == 1:
                exit_abruptly()
            else:
                dist.barrier()

    with pytest.raises(RankError, match=message) as caught:
        launch(die)
    assert caught.value.rank == 1


def test_a_failed_rank_that_is_slow_to_exit_is_still_reported(monkeypatch):
    class SlowToFlush(io.StringIO):
        def flush(self):
            time.sleep(600)

    def fail():
        with process_group(device="cpu") as world:
            if world.rank == 0:
                while not list(Path(tempfile.gettempdir()).glob("ddp-launch-*/1.error")):
                    time.sleep(0.01)
                raise RuntimeError("Connection closed by peer")
            sys.stderr = SlowToFlush()
            raise ValueError("the real cause")

    monkeypatch.setenv("TMPDIR", os.getcwd())
    monkeypatch.setattr(tempfile, "tempdir", os.getcwd())
    monkeypatch.setattr(launcher, "ROOT_CAUSE_TIMEOUT", 0.2)
    with pytest.raises(RankError, match="rank 1 failed first"):
        launch(fail, timeout=60)


def test_a_failure_does_not_wait_for_busy_peers():
    with pytest.raises(RankError, match="ZeroDivisionError"):
        launch(lambda: time.sleep(9999 / int(os.environ["RANK"])))


@linux  # On macOS, gloo does not tell a rank that its peer has gone.
def test_a_rank_that_returned_early_is_named():
    def leave_early():
        with process_group(device="cpu") as world:
            if world.rank == 0:
                dist.barrier()

    with pytest.raises(RankError, match="Rank 1 had already returned"):
        launch(leave_early)


def test_a_hang_is_reported_even_if_ranks_hold_the_gil_or_flood_their_output():
    def busy():
        while os.environ["RANK"] == "0":
            print("flood")
        sum(range(10**15))  # holds the GIL

    with pytest.raises(HangError, match=r"(?s)Rank 0 is at.*Rank 1 is at.*# holds the GIL"):
        launch(busy, timeout=1)


@linux
def test_everything_listens_on_loopback_only():
    launcher_pid = os.getpid()

    def listeners():
        dist.init_process_group("gloo")
        both = psutil.Process().net_connections() + psutil.Process(launcher_pid).net_connections()
        dist.barrier()
        return {tuple(c.laddr) for c in both if c.status == "LISTEN"}, os.environ["MASTER_PORT"]

    for addresses, port in launch(listeners):
        assert ("127.0.0.1", int(port)) in addresses and len(addresses) >= 2
        assert {host for host, _ in addresses} <= {"127.0.0.1", "::1"}


@pytest.mark.slow
@linux  # Sixty spawned ranks would not fit in memory.
def test_thirty_concurrent_launches_do_not_interfere():
    def add(number):
        dist.init_process_group("gloo")
        total = torch.tensor(number)
        dist.all_reduce(total)
        return total.item()

    with ThreadPoolExecutor(30) as pool:
        totals = list(pool.map(lambda number: launch(add, number), range(30)))
    assert totals == [[2 * number] * 2 for number in range(30)]


@linux
def test_ranks_share_the_cores_that_are_allowed(monkeypatch):
    def cores():
        return torch.get_num_threads(), os.sched_getaffinity(0)

    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    allowed = os.sched_getaffinity(0)
    assert launch(cores, nprocs=1) == [(usable_cores(), allowed)]
    assert launch(cores) == [(max(1, usable_cores() // 2), allowed)] * 2
    os.sched_setaffinity(0, {min(allowed)})
    try:
        assert launch(cores, nprocs=1) == [(1, {min(allowed)})]
    finally:
        os.sched_setaffinity(0, allowed)


def test_launches_leak_no_descriptor_and_no_thread():
    def open_resources():
        return psutil.Process().num_fds(), threading.active_count()

    launch(lambda: None)
    descriptors, threads = open_resources()
    for _ in range(3):
        launch(lambda: None)
        with pytest.raises(RankError):
            launch(lambda: 1 / 0)
    eventually(lambda: open_resources()[0] <= descriptors and open_resources()[1] <= threads, 10)


def test_what_cannot_be_pickled_is_named():
    lock = threading.Lock()
    with pytest.raises(UsageError, match="`lock`, which it uses, cannot be pickled"):
        launch(lambda: lock.locked())
    with pytest.raises(UsageError, match="argument 2 cannot be pickled"):
        launch(print, 1, lock)
    with pytest.raises(RankError, match="return value cannot be sent back"):
        launch(lambda: threading.Lock())


@pytest.mark.parametrize("bad", [{"nprocs": 0}, {"nprocs": 1.5}, {"timeout": 0}, {"fn": None}])
def test_bad_arguments(bad):
    with pytest.raises(UsageError):
        launch(**{"fn": print, **bad})


@pytest.mark.slow
@linux
def test_if_the_fork_server_dies_its_ranks_are_killed_and_it_is_replaced(tmp_path):
    def kill_server():
        (tmp_path / "pid").write_text(str(os.getpid()))
        os.kill(os.getppid(), signal.SIGKILL)
        time.sleep(600)

    with pytest.raises(RankError):
        launch(kill_server, nprocs=1)
    eventually(lambda: not is_alive(int((tmp_path / "pid").read_text())), 10)
    (tmp_path / "random.py").write_text("raise SystemExit('a file of the learner')")
    assert launch(lambda: 1) == [1, 1]


@pytest.mark.slow
def test_spawned_ranks_form_a_group_and_report_a_hang(monkeypatch):
    launcher_pid = os.getpid()

    def stuck():
        assert os.getppid() == launcher_pid
        with process_group(device="cpu") as world:
            if world.rank == 0:
                time.sleep(600)
            dist.barrier()

    monkeypatch.setattr(processes, "USE_FORK_SERVER", False)
    with pytest.raises(HangError, match=r"(?s)Rank 0 is at.*time.sleep.*inside barrier"):
        launch(stuck, timeout=4)


@pytest.mark.slow
def test_the_fork_server_and_reading_torch_settings_do_not_initialize_cuda():
    code = """if True:
        import os, torch
        os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
        torch.cuda._raw_device_count_nvml = lambda: 1  # As on a machine with a driver.
        torch._C._cuda_getDeviceCount = torch._C._cuda_init = lambda: os._exit(1)
        from ddp_tutorial.launching.forkserver import preload
        preload()
        from ddp_tutorial.launching.torch_settings import read_torch_settings
        torch.set_default_device("cuda")
        assert read_torch_settings()["device"].type == "cuda"
        print("untouched")
    """
    assert run(words("python", "-c", code)).endswith("untouched")


@pytest.mark.parametrize("plain_pytorch", [False, True])
def test_a_ddp_model_never_holds_the_last_reference_to_its_group(plain_pytorch):
    """If it did, freeing the model would join gloo's threads, which sometimes deadlocks."""

    def threads_ended_by_freeing_the_model():
        with contextlib.nullcontext() if plain_pytorch else process_group(device="cpu"):
            if plain_pytorch:
                dist.init_process_group("gloo")
            model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
            if plain_pytorch:
                dist.destroy_process_group()
        before = psutil.Process().num_threads()
        del model
        return before - psutil.Process().num_threads()

    assert launch(threads_ended_by_freeing_the_model) == [0, 0]
