"""Stopping `fit` in every way, and resuming."""

import json
import os
import random
import resource
import shutil
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pytest
import torch
from torch.distributed import distributed_c10d as c10d
from torch.utils.data import Subset

from ddp_tutorial import (
    RankError,
    UsageError,
    fit,
    launch,
    load_images,
    stream_shards,
    write_shards,
)
from ddp_tutorial.training import lock, snapshot
from support import eventually, load
from support.stored_runs import LAST_SAVED_STEP, RANKS, stored_run
from support.training import Augmented, assert_same, outcomes, train, without_timings

DATA = Subset(load_images(), range(1003))
SNAPSHOT = Path("out/snapshot.pt")
SLOW = pytest.mark.slow


def signal_at(step, number=signal.SIGTERM, rank=0):
    def hook(world, now):
        if (world.rank, now) == (rank, step):
            os.killpg(0, number)  # The rank and its loader workers, as torchrun does.

    return hook


def logged(folder="out"):
    return [json.loads(line) for line in Path(folder, "log.jsonl").read_text().splitlines()]


@SLOW
def test_twenty_kills_change_nothing():
    run = partial(train, Augmented(600), noisy=True, epochs=12, save_every_steps=3)
    uninterrupted = launch(run, nprocs=3)[0]
    rng = random.Random(0)
    for target in sorted(rng.sample(range(1, 130), 20)):
        victim, delay = rng.randrange(3), rng.uniform(0, 0.02)

        def hook(world, step, target=target, victim=victim, delay=delay):
            if world.rank == victim and step >= target:
                threading.Timer(delay, os.kill, (os.getpid(), signal.SIGKILL)).start()
                time.sleep(600 * (step > target + 8))  # However late the timer is.

        with pytest.raises(RankError, match="SIGKILL"):
            launch(partial(run, out="out", hook=hook), nprocs=3)
    assert 100 < load(SNAPSHOT)["step"] < 144
    for resumed in launch(partial(run, out="out"), nprocs=3):
        assert_same(resumed, uninterrupted)
    assert without_timings(logged()) == without_timings(uninterrupted[1])
    assert sorted(os.listdir("out")) == [".lock", "log.jsonl", "snapshot.pt"]


@pytest.mark.parametrize(
    "number, rank", [(signal.SIGTERM, 0), pytest.param(signal.SIGUSR1, 2, marks=SLOW)]
)
def test_a_signal_to_one_rank_and_its_workers_stops_all(number, rank):
    run = partial(train, Augmented(600), noisy=True, num_workers=2, precision="fp16")
    stopped = outcomes(partial(run, out="out", hook=signal_at(2, number, rank)), 3)
    assert stopped == ["SystemExit: 143"] * 3
    assert 2 <= load(SNAPSHOT)["step"] == len(logged()) < 12 and load(SNAPSHOT)["scaler"]
    assert_same(launch(partial(run, out="out"), nprocs=3)[0], launch(run, nprocs=3)[0])


def test_a_second_signal_does_not_cut_the_save_short():
    def run():
        sync = os.fsync

        def hook(world, step):
            if step == 3:
                os.fsync = lambda file: (os.kill(os.getpid(), signal.SIGTERM), sync(file))
                os.kill(os.getpid(), signal.SIGTERM)

        return train(DATA, out="out", hook=hook)

    assert outcomes(run, 2) == ["SystemExit: 143"] * 2
    assert load(SNAPSHOT)["step"] >= 3


@pytest.mark.parametrize("micro_batches", [1, 3])
def test_stop_on_three_ranks_and_resume_on_two(micro_batches):
    run = partial(train, DATA, accumulation_steps=micro_batches)
    outcomes(partial(run, out="out", hook=signal_at(2)), 3)
    resumed = launch(partial(run, out="out"), nprocs=2)[0]
    assert_same(resumed, train(DATA), 1e-5)
    assert resumed[1][0]["ranks"] == 3 and resumed[1][-1]["ranks"] == 2


def test_with_a_folder_for_each_node_the_newest_snapshot_wins():
    def on_nodes(folders, **options):
        os.environ["LOCAL_RANK"] = "0"
        return train(
            DATA, noisy=True, drop_last=True, out=folders[int(os.environ["RANK"])], **options
        )

    def never_before_41(world, step):
        assert step > 40

    launch(partial(on_nodes, "ab", epochs=1))
    assert not Path("b").exists()
    launch(partial(on_nodes, "ba", epochs=2))
    assert (load("a/snapshot.pt")["step"], load("b/snapshot.pt")["step"]) == (20, 40)
    resumed = launch(partial(on_nodes, "ab", epochs=3, hook=never_before_41))
    assert_same(resumed[0], launch(partial(on_nodes, "cd", epochs=3))[0])
    assert without_timings(logged("a")) == without_timings(logged("c"))


def test_a_snapshot_is_broadcast_in_chunks():
    """Under NCCL, whatever is broadcast passes through every GPU's memory."""

    def resume():
        broadcast, sizes = c10d.broadcast, []

        def measured(tensor, *args, **options):
            sizes.append(tensor.nbytes)
            return broadcast(tensor, *args, **options)

        c10d.broadcast = measured  # Where broadcast_object_list finds it.
        train(DATA, out="out", width=2000, epochs=1, global_batch_size=1003)
        return sizes

    train(DATA, out="out", width=2000, epochs=1, global_batch_size=1003)
    for sizes in launch(resume):
        assert sum(sizes) > SNAPSHOT.stat().st_size > 3 * snapshot.BROADCAST_CHUNK_BYTES
        assert max(sizes) < snapshot.BROADCAST_CHUNK_BYTES + 1000


@pytest.mark.parametrize(
    "workers, resample_steps",
    [(2, None), pytest.param(0, None, marks=SLOW), pytest.param(2, 12, marks=SLOW)],
)
def test_a_stream_resumes_in_mid_epoch(workers, resample_steps):
    write_shards(Subset(DATA, range(590)), "shards", 77)
    options = {"num_workers": workers, "shuffle_buffer": 40, "resample_steps": resample_steps}
    stream = partial(stream_shards, "shards", global_batch_size=50, **options)
    run = partial(train, stream, noisy=True, save_every_steps=1)
    for step in (6, 20):  # The last snapshot is one step earlier: an odd one, so workers swap.
        with pytest.raises(RankError, match="SIGKILL"):
            launch(partial(run, out="out", hook=signal_at(step, signal.SIGKILL)), nprocs=3)
    assert all(
        "number of ranks is 3 in the snapshot" in text
        for text in outcomes(partial(run, out="out"), 2)
    )
    assert_same(launch(partial(run, out="out"), nprocs=3)[0], launch(run, nprocs=3)[0])


class Trap:
    def __reduce__(self):
        return os.mkdir, ("unpickled",)


def flip_a_bit(data):
    return data[:50_000] + bytes([data[50_000] ^ 1]) + data[50_001:]


@pytest.mark.parametrize(
    "damage, options, message",
    [
        (lambda path: os.truncate(path, 9000), {}, "truncated, damaged"),
        (lambda path: os.truncate(path, 0), {}, "truncated, damaged"),
        (lambda path: path.write_bytes(flip_a_bit(path.read_bytes())), {}, "truncated, damaged"),
        (lambda path: torch.save(load(path) | {"log": Trap()}, path), {}, "not a snapshot"),
        (lambda path: torch.save(load(path)["model"], path), {}, "not written by fit"),
        (lambda path: torch.save(load(path) | {"format": 2}, path), {}, "newer format 2"),
        (
            print,
            {"width": 16},
            "shape of 1.weight is (32, 784) in the snapshot but (16, 784) in this run",
        ),
        (
            print,
            {"global_batch_size": 40},
            "global batch size is 50 in the snapshot but 40 in this run",
        ),
        (print, {"seed": 1}, "seed is 0 in the snapshot"),
    ],
)
def test_a_wrong_snapshot_is_rejected_on_every_rank_and_left_alone(damage, options, message):
    train(DATA, out="out", epochs=1)
    damage(SNAPSHOT)
    before = SNAPSHOT.read_bytes(), logged()
    for outcome in outcomes(partial(train, DATA, out="out", **options), 2):
        assert outcome.startswith("UsageError") and message in outcome
    assert (SNAPSHOT.read_bytes(), logged()) == before and not Path("unpickled").exists()


def test_state_that_could_not_be_loaded_again_is_never_saved():
    with pytest.raises(UsageError, match="cannot be loaded safely"):
        snapshot.write_snapshot({"model": Trap()}, Path("snapshot.pt"))
    assert os.listdir() == []


def test_a_full_disk_keeps_the_snapshot():
    def run():
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))
        return train(DATA, out="out")

    train(DATA, out="out", epochs=1)
    before = SNAPSHOT.read_bytes()
    assert all("Cannot write out/snapshot.pt" in outcome for outcome in outcomes(run, 2))
    assert SNAPSHOT.read_bytes() == before and len(os.listdir("out")) == 3


@pytest.mark.parametrize(
    "poison, message",
    [
        (lambda losses: losses * torch.nan, "The loss is nan at step 5"),
        (lambda losses: losses + (losses * 0).sqrt(), "A weight is not finite after step 5"),
    ],
)
def test_nan_on_one_rank_stops_all_and_keeps_the_last_good_snapshot(poison, message):
    def run():
        steps = iter(range(1, 999))

        def loss_fn(outputs, labels):
            losses = torch.nn.functional.cross_entropy(outputs, labels, reduction="none")
            return poison(losses) if (next(steps), os.environ["RANK"]) == (5, "1") else losses

        return train(DATA, out="out", loss_fn=loss_fn, save_every_steps=1)

    assert all(message in outcome for outcome in outcomes(run, 2))
    assert load(SNAPSHOT)["step"] == 4


def test_a_second_job_in_the_same_folder_is_rejected():
    def wait_for_the_other(world, step):
        Path("running").touch()
        eventually(Path("rejected").exists)

    def second():
        lock.LOCK_TIMEOUT = 0.2
        return train(DATA, out="out", lr=1.0)

    with ThreadPoolExecutor() as pool:
        first = pool.submit(launch, partial(train, DATA, out="out", hook=wait_for_the_other))
        eventually(Path("running").exists)
        errors = outcomes(second, 2)
        Path("rejected").touch()
    assert all("Another job is writing in out" in text for text in errors)
    assert_same((load(SNAPSHOT)["model"], logged()), first.result()[0])


def test_ranks_that_disagree_are_stopped():
    def run():
        return train(Subset(DATA, range(900 + int(os.environ["RANK"]))))

    assert all("samples is 900 on rank 0 but 901 on rank 1" in text for text in outcomes(run, 2))


def test_files_of_format_1_still_open():
    """The files under formats/ are never written again: they stand for what users have stored."""
    stored = shutil.copytree(Path(__file__).parents[1] / "formats/v1", Path("v1"))

    def run(out):
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Dropout(), torch.nn.Linear(16, 10))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2)
        stream = stream_shards(stored / "shards", global_batch_size=2)
        options = {"epochs": 2, "global_batch_size": 2, "scheduler": scheduler, "out": out}
        log = fit(model, stream, optimizer, **options)
        return model.state_dict(), log

    old_log = logged("v1/run")
    assert len(old_log) == 2 and load("v1/run/snapshot.pt")["format"] == 1
    resumed = run(stored / "run")
    assert resumed[1][:2] == old_log
    assert_same(resumed, run(None), 1e-6)


@pytest.mark.parametrize("kind", ["augmented", "stream"])
def test_a_mid_epoch_snapshot_of_format_1_reaches_the_weights_that_its_release_did(
    kind, capsys, monkeypatch
):
    # Each processor's fastest kernels round in their own way, so take those that all can run.
    monkeypatch.setenv("ATEN_CPU_CAPABILITY", "default")
    monkeypatch.setenv("MKL_CBWR", "COMPATIBLE")
    stored = Path(__file__).parents[1] / "formats/v1-mid-epoch"
    shutil.copytree(stored / kind, "out")
    resumed = launch(stored_run, kind, stored / "shards", "out", nprocs=RANKS)[0]
    (message,) = capsys.readouterr().out.splitlines()
    assert message.endswith(f"after step {LAST_SAVED_STEP} (epoch 1, batch 2)")
    # Equal to the bit only with the kernels that wrote them.
    torch.testing.assert_close(resumed, load("out/reached.pt"), atol=1e-5, rtol=0)
