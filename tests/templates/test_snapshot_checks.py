"""A snapshot that is damaged, finished or from another run never passes for this run's progress."""

import functools
from pathlib import Path

import pytest

from support import load
from support.resuming import resume_positions, stop_after, train_to_end, write_script
from support.templates import (
    RESUMABLE,
    STREAMING,
    TINY_DATA,
    error_on_warm_ranks,
    files_in,
    on_warm_ranks,
    replace_once,
    slow,
)


@functools.cache
def files_of_a_stopped_run(name):
    stop_after(11, out="original", name=name, ranks=1, data=TINY_DATA)
    return files_in("original")


def stopped_run(name=RESUMABLE):
    """Put a run that has stopped in its second epoch into out/, and return its script."""
    Path("out").mkdir()
    for file_name, contents in files_of_a_stopped_run(name).items():
        Path("out", file_name).write_bytes(contents)
    return write_script(name, data=TINY_DATA)


def refusal(script, *flags, ranks=1):
    """The script must fail and leave the run's files as they are. Return its message."""

    def results():  # The streaming template packs its shards again at every start.
        return {name: data for name, data in files_in("out").items() if not name.endswith(".tar")}

    before = results()
    message = error_on_warm_ranks(script, *flags, "--out", "out", ranks=ranks)
    assert results() == before
    assert "out/snapshot.pt" in message and "change --out" in message
    return message


def flip_one_bit_of_the_momentum(contents):
    states = load("out/snapshot.pt")["optimizer"]["state"].values()
    momentum = max((state["momentum_buffer"] for state in states), key=lambda t: t.numel())
    position = contents.index(momentum.numpy().tobytes()) + 1000
    return contents[:position] + bytes([contents[position] ^ 1]) + contents[position + 1 :]


def mark_a_tensor_as_a_folder(contents):
    """No checksum covers this bit of the zip's directory, and torch then skips the tensor."""
    entry = contents.rindex(b"PK\x01\x02", 0, contents.rindex(b"/data/0"))
    return contents[: entry + 38] + b"\x10" + contents[entry + 39 :]


@pytest.mark.parametrize(
    "name, damage",
    [
        (RESUMABLE, mark_a_tensor_as_a_folder),
        (RESUMABLE, flip_one_bit_of_the_momentum),
        (RESUMABLE, lambda contents: contents[:-100]),
        slow(RESUMABLE, lambda contents: b""),
        slow(RESUMABLE, lambda contents: contents[:5000] + contents[5001:]),
    ],
    ids=["a folder", "one bit", "truncated", "empty", "a byte missing"],
)
def test_a_damaged_snapshot_is_refused(name, damage):
    script = stopped_run(name)
    snapshot = Path("out/snapshot.pt")
    snapshot.write_bytes(damage(snapshot.read_bytes()))
    assert "is damaged" in refusal(script)


@pytest.mark.parametrize(
    "name, flags, ranks, message",
    [
        (RESUMABLE, ["--lr", 0.5], 1, "--lr is 0.03, not 0.5"),
        (RESUMABLE, ["--seed", 1], 1, "--seed is 0, not 1"),
        (RESUMABLE, ["--batch-size", 8], 1, "global batch size is 32, not 8"),
        (RESUMABLE, [], 2, "global batch size is 32, not 64"),
        slow(RESUMABLE, ["--precision", "bf16"], 1, "--precision is fp32, not bf16"),
        slow(STREAMING, ["--lr", 0.5], 1, "--lr is 0.03, not 0.5"),
        slow(STREAMING, ["--seed", 1], 1, "--seed is 0, not 1"),
        slow(STREAMING, ["--batch-size", 8], 1, "--batch-size is 32, not 8"),
        slow(STREAMING, [], 2, "number of ranks is 1, not 2"),
    ],
)
def test_other_flags_are_refused(name, flags, ranks, message):
    assert message in refusal(stopped_run(name), *flags, ranks=ranks)


@pytest.mark.parametrize(
    "old, new, message",
    [
        ("images = patterns[labels] +", "images = patterns[labels] + 0.5 *", "other inputs"),
        ("labels[:4096])", "labels[:4096].roll(1))", "other targets"),
        slow("train_set[:256]", "train_set[:257]", "number of samples is 256, not 257"),
        ("momentum=0.9", "momentum=0.9, weight_decay=0.01", "weight_decay is 0, not 0.01"),
        ("gamma=0.9", "gamma=0.5", "gamma is 0.9, not 0.5"),
        slow("torch.optim.SGD", "torch.optim.RMSprop", "optimizer is SGD, not RMSprop"),
    ],
)
def test_other_data_and_edited_hyperparameters_are_refused(old, new, message):
    script = stopped_run()
    replace_once(script, old, new)
    assert message in refusal(script)


def test_a_dataset_with_its_own_rng_resumes_but_not_with_other_labels(capsys):
    data = """
class Noisy(TensorDataset):
    rng = np.random.default_rng()

    def __getitem__(self, index):
        image, label = super().__getitem__(index)
        return image * self.rng.uniform(0.5, 1.5), label

plain_data = build_data
def build_data():
    train_set, test_set = plain_data()
    return Noisy(*train_set.tensors), test_set
"""
    stop_after(3, ranks=1, data=TINY_DATA + data)
    script = write_script(data=TINY_DATA + data)
    replace_once(script, "labels[:4096])", "labels[:4096] // 2)")
    assert "other targets" in refusal(script)
    train_to_end(ranks=1, data=TINY_DATA + data)
    assert resume_positions(capsys.readouterr().out) == [(0, 3)]


@pytest.mark.parametrize("name", [RESUMABLE, slow(STREAMING)])
def test_a_finished_run_says_so_and_reports_no_result_for_an_edited_model(name, capsys):
    script = stopped_run(name)
    on_warm_ranks(script, "--epochs", 2, "--out", "out", ranks=1)
    assert "Test accuracy" in capsys.readouterr().out
    before = files_in("out")
    replace_once(script, "nn.Dropout(0.3)", "nn.Dropout(0.1)")
    on_warm_ranks(script, "--epochs", 2, "--out", "out", ranks=1)
    output = capsys.readouterr().out
    assert "already finished --epochs 2, so nothing was trained" in output
    assert "accuracy" not in output
    assert set(files_in("out")) == set(before)
    for result in ("best.pt", "metrics.jsonl", "model.pt", "snapshot.pt"):
        assert Path("out", result).read_bytes() == before[result]
