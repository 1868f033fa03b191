"""`fit` where Python does not fork its loader workers: on macOS, and on Linux from Python 3.14.

`launch` makes its ranks fork theirs, so each rank here chooses a start method for itself.
"""

import multiprocessing
import os
import signal
import threading
from functools import partial
from pathlib import Path

import pytest
from torch.utils.data import Subset
from tqdm import tqdm

from ddp_tutorial import launch, load_images, stream_shards, write_shards
from support import eventually, is_alive, load
from support.training import Augmented, assert_same, outcomes, train


def train_under(method, data, **options):
    multiprocessing.set_start_method(method, force=True)
    # tqdm's own lock would start Python's resource tracker early. A node may lack tqdm.
    tqdm.set_lock(threading.RLock())
    return train(data, noisy=True, epochs=1, **options)


@pytest.mark.slow
@pytest.mark.parametrize(
    "method, number", [("spawn", signal.SIGTERM), ("forkserver", signal.SIGUSR1)]
)
def test_a_signal_to_a_rank_and_its_workers_saves_and_the_run_resumes(method, number):
    def signal_everything(world, step):
        if (world.rank, step) == (1, 2):
            (worker,) = multiprocessing.active_children()
            os.killpg(0, number)
            worker.join(1)  # Batches that it has made already would hide its death.
            assert worker.is_alive()

    run = partial(train_under, method, Augmented(600), num_workers=1, out="out")
    assert outcomes(partial(run, hook=signal_everything), 2) == ["SystemExit: 143"] * 2
    assert 2 <= load("out/snapshot.pt")["step"] < 12
    assert_same(launch(run)[0], launch(partial(train_under, "fork", Augmented(600)))[0])


@pytest.mark.slow
@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_workers_end_with_a_killed_rank(method):
    def die(world, step):
        (worker,) = multiprocessing.active_children()
        Path("worker").write_text(str(worker.pid))
        os.kill(os.getpid(), signal.SIGKILL)

    def rank_in_a_child():
        """`launch` would end the workers of a rank of its own, as torchrun does not."""
        if not (child := os.fork()):
            try:
                train_under(method, Augmented(600), num_workers=1, hook=die)
            finally:
                os._exit(1)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL
        return eventually(lambda: not is_alive(int(Path("worker").read_text())))

    assert launch(rank_in_a_child, nprocs=1) == [True]


@pytest.mark.slow
def test_a_stream_gives_spawned_workers_the_same_batches():
    write_shards(Subset(load_images(), range(300)), "shards", 77)
    stream = partial(stream_shards, "shards", global_batch_size=50, num_workers=2)
    spawned, forked = (launch(train_under, how, stream, nprocs=1)[0] for how in ("spawn", "fork"))
    assert_same(spawned, forked)


def test_workers_are_forked_where_a_fork_server_is_only_the_default():
    class CannotBePickled(Augmented):
        pass

    def as_on_python_3_14():
        multiprocessing.get_all_start_methods = lambda: ["forkserver", "fork", "spawn"]
        return train_under("forkserver", CannotBePickled(100), num_workers=1)

    without_workers = launch(train_under, "fork", Augmented(100), nprocs=1)[0]
    assert_same(launch(as_on_python_3_14, nprocs=1)[0], without_workers)
