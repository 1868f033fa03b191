"""Training with train_streaming.py.

test_streaming_shards.py tests how it reads shards, and test_resumable.py tests the stopping and
resuming that it shares with train_resumable.py.
"""

import gzip
import os
import pickle
import runpy
from pathlib import Path

import pytest
import torch
import webdataset as wds

from ddp_tutorial import RankError, launch, load_images, write_shards
from support import accuracy, load
from support.shards import serving
from support.templates import AWKWARD_MODEL, assert_same_model, edited, on_warm_ranks, slow

NAME = "train_streaming.py"
SECRET = "MADEUPSECRET"
# This augmentation draws from all three global RNGs.
RANDOM_TRANSFORM = """
def transform(inputs, targets, training):
    return inputs + random.random() * np.random.rand() * torch.randn_like(inputs), targets
"""
RECORDING_TRANSFORM = """
def transform(inputs, targets, training):
    with open("training.txt" if training else "evaluation.txt", "a") as file:
        file.write(f"{round(100 * inputs.mean().item())}\\n")
    return inputs, targets
"""


@pytest.fixture(autouse=True)
def no_proxy(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")


def numbered_shards(*sizes, prefix="shards/", first=0, **extra):
    """Write shards of these sizes. Every pixel of a sample is its index divided by 100."""
    Path("shards").mkdir(exist_ok=True)
    shards = [f"{prefix}{number}.tar" for number in range(len(sizes))]
    for shard, indices in zip(shards, (first + torch.arange(sum(sizes))).split(sizes)):
        with wds.TarWriter(shard) as tar:
            for index in indices.tolist():
                pixels = torch.full((1, 28, 28), index / 100).numpy()
                tar.write({"__key__": str(index), "npy": pixels, "cls": index % 10, **extra})
    return shards


def recorded(name):
    """The indices of the samples that RECORDING_TRANSFORM has been given."""
    return sorted(map(int, Path(name).read_text().split()))


def steps_of_each_rank(shards, ranks, *flags, passes=((0, 0),), code=""):
    """Read each (epoch, first step) in `passes`, and return its steps on each rank.

    A step is the sample indices of a batch, and the weight of its loss.
    """
    script = edited(NAME, code)

    def read():
        template = runpy.run_path(script)
        args = template["parse_args"](list(map(str, flags)))
        device = torch.device("cpu")
        template["configure_workers"](args, device)
        template["init_distributed"](device)

        def steps(epoch, first_step):
            batches = template["epoch_batches"](shards, epoch, first_step, args, device)
            return [
                ((100 * inputs[:, 0, 0, 0]).round().int().tolist(), weight)
                for inputs, _, weight in batches
            ]

        return [steps(*start) for start in passes]

    return list(zip(*launch(read, nprocs=ranks, timeout=60)))


def counted_samples(steps):
    return sorted(index for indices, weight in steps if weight for index in indices)


@pytest.mark.parametrize(
    "sizes, ranks, workers",
    [((50, 3, 1), 2, 2), ((7,), 3, 0), slow((6, 6, 6), 2, 0), slow((4,) * 8, 2, 2)],
)
def test_all_ranks_take_the_same_steps_and_each_sample_counts_once(sizes, ranks, workers):
    shards = numbered_shards(*sizes)
    (steps,) = steps_of_each_rank(shards, ranks, "--batch-size=1", "--workers", workers)
    assert len({len(rank_steps) for rank_steps in steps}) == 1
    assert counted_samples(sum(steps, [])) == list(range(sum(sizes)))
    for step in zip(*steps):
        assert sum(weight for _, weight in step) == pytest.approx(ranks)


def test_the_workers_short_batches_are_merged():
    shards = numbered_shards(*[7] * 6)  # Each worker has one batch of 4, and 3 samples left over.
    (steps,) = steps_of_each_rank(shards, 2, "--batch-size=4", "--workers=3")
    for rank_steps in steps:
        assert [len(indices) for indices, _ in rank_steps] == [4] * 5  # That is 20 of 21 samples.
    assert len(set(counted_samples(sum(steps, [])))) == 40


def test_a_rank_gets_different_shards_in_each_epoch():
    shards = numbered_shards(*[2] * 12)
    passes = steps_of_each_rank(shards, 2, "--batch-size=1", passes=[(0, 0), (0, 0), (1, 0)])
    first, first_again, second = (counted_samples(steps[0]) for steps in passes)
    assert first == first_again != second


def test_an_epoch_can_begin_at_any_step():
    """The steps include a worker that runs out, merged batches and dummy batches."""
    shards = numbered_shards(13, 3, 5)
    passes = [(0, first_step) for first_step in range(10)]
    whole, *later = steps_of_each_rank(shards, 2, "--batch-size=2", "--workers=2", passes=passes)
    assert len(whole[0]) <= 9 and any(weight == 0 for _, weight in sum(whole, []))
    for first_step, steps in enumerate(later, start=1):
        assert list(steps) == [rank_steps[first_step:] for rank_steps in whole]


@pytest.mark.parametrize("workers", [slow(0), 2])
def test_skipped_batches_are_not_decoded(workers):
    shards = numbered_shards(*[8] * 4)
    flags = "--batch-size=2", "--workers", workers
    (steps,) = steps_of_each_rank(shards, 2, *flags, passes=[(0, 5)], code=RECORDING_TRANSFORM)
    assert len(steps[0]) == 3
    assert recorded("training.txt") == counted_samples(sum(steps, []))


def test_dummy_batches_do_not_change_the_gradient():
    numbered_shards(24)  # With only one shard, rank 1 never has a batch of its own.
    for ranks in (1, 2):
        options = "--shards", "shards", "--batch-size", 4, "--epochs", 1, "--out", ranks
        on_warm_ranks(edited(NAME), *options, ranks=ranks)
    assert_same_model(1, 2, atol=1e-6)


@pytest.mark.parametrize("workers", [0, slow(2)])
def test_it_resumes_exactly_before_and_after_one_rank_has_run_out(workers):
    numbered_shards(43, 3, 6, 7)  # One rank has at least 11 batches, and the other at most 3.
    options = "--shards", "shards", "--batch-size", 4, "--epochs", 2, "--workers", workers
    for steps, position in [(1, 1), (5, 6)]:
        send_signal = f"if step == {steps}: os.kill(os.getpid(), signal.SIGTERM)"
        script = edited(NAME, AWKWARD_MODEL, RANDOM_TRANSFORM, send_signal)
        with pytest.raises(RankError, match="Stopped by a signal"):
            on_warm_ranks(script, *options, "--out", "out")
        assert load("out/snapshot.pt")["progress"][:2] == (0, position)
    for out in ("out", "reference"):
        on_warm_ranks(edited(NAME, AWKWARD_MODEL, RANDOM_TRANSFORM), *options, "--out", out)
    assert_same_model("out", "reference")


# torchrun signals a rank's whole process group. This does so while the first batch is being read.
SIGNAL_WHILE_READING = """
RANK_PID = os.getpid()
plain_read_tar = read_tar

def read_tar(stream, name):
    for number, file in enumerate(plain_read_tar(stream, name)):
        if number == 30:
            os.killpg(RANK_PID, signal.SIGTERM)
        yield file
"""


@pytest.mark.parametrize(
    "prefix, workers",
    [("pipe:cat ", 0), slow("pipe:cat ", 1), slow("{url}/", 0), ("{url}/", 1)],
    ids=["pipe", "pipe in a worker", "URL", "URL in a worker"],
)
def test_a_signal_does_not_break_off_a_download(prefix, workers):
    (path,) = numbered_shards(120)  # This is much more than a pipe can hold.
    with serving() as server, pytest.raises(RankError, match="Stopped by a signal"):
        shard = prefix.format(url=server.url) + path
        flags = "--shards", shard, "--workers", workers, "--out", "out"
        on_warm_ranks(edited(NAME, SIGNAL_WHILE_READING), *flags, ranks=1)
    assert load("out/snapshot.pt")["progress"][:2] == (0, 1)


@pytest.mark.parametrize("test_sizes, workers", [((9, 1, 3), 2), slow((13,), 0)])
def test_each_test_sample_counts_once_and_is_not_augmented(test_sizes, workers, capsys):
    numbered_shards(8, 8)
    numbered_shards(*test_sizes, prefix="shards/test-", first=100)
    always_predicts_1 = """
def build_model():
    model = nn.Sequential(nn.Flatten(), nn.Linear(28 * 28, 10))
    model[1].bias.data[1] = 100
    return model
"""
    flags = "--shards", "shards", "--test-shards", "shards", "--workers", workers
    script = edited(NAME, always_predicts_1, RECORDING_TRANSFORM)
    on_warm_ranks(script, *flags, "--batch-size", 4, "--epochs", 1, "--lr", 0, "--out", "out")
    assert "Test accuracy: 0.1538 (2/13)" in capsys.readouterr().out  # Samples 101 and 111.
    assert recorded("evaluation.txt") == list(range(100, 113))
    assert set(recorded("training.txt")) == set(range(16))
    assert Path("out/best.pt").exists()


def test_without_test_shards_there_is_no_score(capsys):
    numbered_shards(8)
    script = edited(NAME, data="build_data = None\n")
    on_warm_ranks(script, "--shards", "shards", "--batch-size", 4, "--out", "out", ranks=1)
    output = capsys.readouterr().out
    assert "the model was not evaluated" in output and "accuracy" not in output
    assert Path("out/model.pt").exists() and not Path("out/best.pt").exists()


@pytest.mark.slow
def test_image_shards_as_a_folder_a_pattern_or_a_url(capsys):
    write_shards(load_images(), "mes images", 700)
    write_shards(torch.utils.data.Subset(load_images(split="test"), range(200)), "held out", 100)
    os.symlink("mes images", "served")
    script = edited(NAME, AWKWARD_MODEL)
    pattern = "shard-{000000..000002}.tar"
    with serving() as server:
        url = f"{server.url}/served/{pattern}"
        for out, shards in enumerate(["mes images", "mes images/", f"mes images/{pattern}", url]):
            flags = "--shards", shards, "--test-shards", "held out", "--epochs", 2, "--out", out
            on_warm_ranks(script, *flags)
            assert accuracy(capsys.readouterr().out) > 0.6
            assert_same_model(out, 0)


@pytest.mark.parametrize(
    "location",
    [
        "http://me:{token}@{host}/shards/{{0..1}}.tar?token={token}",
        slow("pipe:TOKEN={token} cat shards/{{0..1}}.tar"),
    ],
)
def test_a_renewed_token_resumes_and_is_in_no_file_or_message(location, capsys):
    numbered_shards(8, 8)
    numbered_shards(4, prefix="shards/test-")
    with serving() as server:
        host = server.url.removeprefix("http://")
        for epochs in (1, 2):
            shards = location.format(host=host, token=f"{SECRET}{epochs}")
            flags = "--shards", shards, "--test-shards", shards.replace("{0..1}", "test-0")
            options = "--batch-size", 4, "--epochs", epochs, "--out", "out"
            on_warm_ranks(edited(NAME), *flags, *options, ranks=1)
    output = "".join(capsys.readouterr())
    assert "at epoch 1, step 0" in output and SECRET not in output
    assert load("out/snapshot.pt")["progress"][0] == 2
    assert not any(SECRET.encode() in path.read_bytes() for path in Path("out").iterdir())


def test_changed_shards_are_refused_but_moved_ones_resume(capsys):
    def train(shards, epochs=2):
        flags = "--shards", shards, "--batch-size", 4, "--epochs", epochs, "--out", "out"
        on_warm_ranks(edited(NAME), *flags, ranks=1)

    def assert_refused(reason):
        with pytest.raises(RankError, match=f"out/snapshot.pt is for .*{reason}"):
            train("shards")
        assert Path("out/snapshot.pt").read_bytes() == snapshot

    numbered_shards(8, 8)
    train("shards", epochs=1)
    snapshot = Path("out/snapshot.pt").read_bytes()
    os.rename("shards", "moved")

    numbered_shards(8, 8, first=50)
    assert_refused("other inputs")
    numbered_shards(8, 12)
    assert_refused("total size of the shards")
    numbered_shards(8, 8)
    os.rename("shards/1.tar", "shards/2.tar")
    assert_refused("shards' names")
    numbered_shards(8, 8, 8)
    assert_refused("number of shards is 2, not 3")

    train("moved")
    assert "at epoch 1, step 0" in capsys.readouterr().out


class CreatesFolderWhenUnpickled:
    def __reduce__(self):
        return os.mkdir, ("unpickled",)


def test_a_pickle_in_a_shard_is_never_loaded():
    numbered_shards(8, 8, pkl=pickle.dumps(CreatesFolderWhenUnpickled()))
    on_warm_ranks(edited(NAME), "--shards", "shards", "--batch-size", 4, "--out", "out")
    assert Path("out/model.pt").exists() and not Path("unpickled").exists()


@pytest.mark.parametrize(
    "damage, error",
    [
        (lambda data: data[: len(data) // 2], "Cannot read shard shards/1.tar"),
        slow(lambda data: b"BROKEN".join(data.rsplit(b"\x93NUMPY", 1)), "sample 39 of shards/1"),
        slow(None, "There is no shard shards/1.tar"),
    ],
    ids=["cut shard", "damaged sample", "missing shard"],
)
def test_an_error_in_one_ranks_data_ends_the_job(damage, error):
    path = Path(numbered_shards(20, 20)[1])
    data = path.read_bytes()
    path.unlink()
    if damage:
        path.write_bytes(damage(data))
    with pytest.raises(RankError, match=error):
        flags = "--shards", "shards/{0..1}.tar", "--batch-size", 4, "--workers", 1
        on_warm_ranks(edited(NAME), *flags)
    assert not list(Path().rglob("model.pt"))


def test_gzipped_shards_in_a_folder_are_found(capsys):
    for shard, suffix in zip(map(Path, numbered_shards(8, 8, 8)), (".tar.gz", ".tgz")):
        shard.with_suffix(suffix).write_bytes(gzip.compress(shard.read_bytes()))
        shard.unlink()
    Path("shards/index.json").write_text("{}")
    on_warm_ranks(edited(NAME), "--shards", "shards", "--batch-size", 4, "--epochs", 1, ranks=1)
    output = capsys.readouterr().out
    assert "Training on 3 shards" in output and "Steps: 6 " in output
