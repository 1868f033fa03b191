"""train_streaming.py. Stopping and resuming it is mostly tested in test_resumable.py."""

import functools
import gzip
import http.server
import os
import pickle
import runpy
import threading
from pathlib import Path

import pytest
import torch
import webdataset as wds

from ddp_tutorial import RankError, launch, load_images, write_shards
from support import accuracy, load
from support.templates import AWKWARD_MODEL, assert_same_model, edited, on_warm_ranks, slow

NAME = "train_streaming.py"


def numbered_shards(*sizes, **extra):
    """Write shards of these sizes. Every pixel of a sample is its index divided by 100."""
    Path("shards").mkdir()
    for shard, indices in enumerate(torch.arange(sum(sizes)).split(sizes)):
        with wds.TarWriter(f"shards/{shard}.tar") as tar:
            for index in indices.tolist():
                pixels = torch.full((1, 28, 28), index / 100).numpy()
                tar.write({"__key__": str(index), "npy": pixels, "cls": index % 10, **extra})
    return [f"shards/{shard}.tar" for shard in range(len(sizes))]


def steps_of_each_rank(shards, ranks, *args, epoch=0):
    """For each rank, a list of (the sample indices in a batch, the batch's loss weight)."""
    script = edited(NAME)

    def read():
        template = runpy.run_path(script)
        options = template["parse_args"](list(map(str, args)))
        device = template["join_group"]()
        steps = []
        for inputs, _, weight in template["epoch_batches"](shards, epoch, options, device):
            indices = (100 * inputs[:, 0, 0, 0]).round().int().tolist()
            steps.append((indices, weight))
        return steps

    return launch(read, nprocs=ranks, timeout=60)


@pytest.mark.parametrize(
    "sizes, ranks, workers",
    [((50, 3, 1), 2, 2), ((7,), 3, 0), slow((6, 6, 6), 2, 0), slow((4,) * 8, 2, 2)],
)
def test_all_ranks_take_the_same_steps_and_each_sample_counts_once(sizes, ranks, workers):
    shards = numbered_shards(*sizes)
    steps = steps_of_each_rank(shards, ranks, "--batch-size=1", "--workers", workers)
    assert len({len(rank_steps) for rank_steps in steps}) == 1
    counted = []
    for rank_steps in steps:
        for indices, weight in rank_steps:
            if weight:
                counted += indices
    assert sorted(counted) == list(range(sum(sizes)))
    for step in zip(*steps):
        assert sum(weight for _, weight in step) == pytest.approx(ranks)


def test_a_rank_gets_different_shards_in_each_epoch():
    shards = numbered_shards(*[2] * 12)

    def samples_of_rank_0(epoch):
        steps = steps_of_each_rank(shards, 2, "--batch-size=1", epoch=epoch)[0]
        return sorted(indices for indices, _ in steps)

    first_epoch = samples_of_rank_0(0)
    assert samples_of_rank_0(0) == first_epoch
    assert samples_of_rank_0(1) != first_epoch


def test_dummy_batches_do_not_change_the_gradient():
    numbered_shards(24)  # With only one shard, rank 1 never has a batch of its own.
    for ranks in (1, 2):
        options = "--shards", "shards", "--batch-size", 4, "--epochs", 1, "--out", ranks
        on_warm_ranks(edited(NAME), *options, ranks=ranks)
    assert_same_model(1, 2, atol=1e-6)


def test_it_resumes_after_one_rank_has_run_out():
    numbered_shards(40, 8)
    options = "--shards", "shards", "--batch-size", 4, "--epochs", 2
    send_signal = "if step == 6: os.kill(os.getpid(), signal.SIGTERM)"
    script = edited(NAME, AWKWARD_MODEL, after_step=send_signal)
    with pytest.raises(RankError, match="Stopped by a signal"):
        on_warm_ranks(script, *options, "--out", "out")
    assert load("out/snapshot.pt")["progress"][:2] == (0, 6)
    for out in ("out", "reference"):
        on_warm_ranks(edited(NAME, AWKWARD_MODEL), *options, "--out", out)
    assert_same_model("out", "reference")


@pytest.fixture
def server():
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=os.getcwd())
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.mark.slow
def test_image_shards_as_a_folder_a_pattern_or_a_url(server, capsys, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    write_shards(load_images(), "mes images", 700)
    os.symlink("mes images", "served")
    own_test_set = """
from ddp_tutorial import load_images
def build_data():
    return None, load_images(split="test")
"""
    script = edited(NAME, AWKWARD_MODEL, own_test_set)
    pattern = "shard-{000000..000002}.tar"
    forms = ["mes images", "mes images/", f"mes images/{pattern}", f"{server}/served/{pattern}"]
    for out, shards in enumerate(forms):
        on_warm_ranks(script, "--shards", shards, "--epochs", 2, "--out", out)
        output = capsys.readouterr().out
        assert accuracy(output) > 0.6 and "testing on build_data()" in output
        assert_same_model(out, 0)


class CreatesFolderWhenUnpickled:
    def __reduce__(self):
        return os.mkdir, ("unpickled",)


def test_a_pickle_in_a_shard_is_never_loaded():
    numbered_shards(8, 8, pkl=pickle.dumps(CreatesFolderWhenUnpickled()))
    on_warm_ranks(edited(NAME), "--shards", "shards", "--batch-size", 4, "--out", "out")
    assert Path("out/model.pt").exists() and not Path("unpickled").exists()


@pytest.mark.parametrize("shards", [slow("nowhere"), "shards/{0..2}.tar", slow("empty/")])
def test_the_error_names_a_missing_shard(shards):
    numbered_shards(8, 8)
    Path("empty").mkdir()
    with pytest.raises(RankError, match="Error.*(nowhere|shards/2.tar|empty)"):
        on_warm_ranks(edited(NAME), "--shards", shards, "--batch-size", 4)
    assert not list(Path().rglob("model.pt"))


def test_gzipped_shards_in_a_folder_are_found(capsys):
    for shard, suffix in zip(map(Path, numbered_shards(8, 8, 8)), (".tar.gz", ".tgz")):
        shard.with_suffix(suffix).write_bytes(gzip.compress(shard.read_bytes()))
        shard.unlink()
    Path("shards/index.json").write_text("{}")
    on_warm_ranks(edited(NAME), "--shards", "shards", "--batch-size", 4, "--epochs", 1, ranks=1)
    output = capsys.readouterr().out
    assert "Training on 3 shards" in output and "Steps: 6 " in output
