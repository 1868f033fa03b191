"""NaN and inf fail the job and never reach a file, unless they belong there."""

import math
from pathlib import Path

import pytest

from support import load
from support.templates import (
    AWKWARD_MODEL,
    DDP,
    RESUMABLE,
    SINGLE,
    STREAMING,
    TINY_DATA,
    edited,
    error_on_warm_ranks,
    files_in,
    on_warm_ranks,
    ranks_for,
    slow,
)

# A term that is added to the loss leaves the gradients finite, so only the loss itself can show it.
SPOIL = """
models, loss_terms = [], []
plain_model, plain_loss = build_model, compute_loss

def build_model():
    models.append(plain_model())
    return models[0]

def compute_loss(outputs, targets):
    return plain_loss(outputs, targets) + sum(loss_terms)

def spoil(place, value, step, optimizer):
    is_last_rank = int(os.environ["RANK"]) == int(os.environ["WORLD_SIZE"]) - 1
    if step == 7 and place == "loss" and is_last_rank:
        loss_terms.append(value)
    if step == 8 and place != "loss":
        bias = models[0][-1].bias
        tensors = {
            "weights": bias.data,
            "buffer": models[0][4].running_var,
            "optimizer": optimizer.state[bias]["momentum_buffer"],
        }
        tensors[place][3] = value
"""


def assert_stopped_by(name, place, value, *flags):
    """Spoil the last of eight steps, in a folder that holds an earlier model."""
    Path("out").mkdir()
    Path("out/model.pt").write_text("an earlier model")
    hook = f"spoil({place!r}, float({value!r}), step, optimizer)"
    script = edited(name, AWKWARD_MODEL + SPOIL, TINY_DATA, hook)
    ranks = ranks_for(name) if place == "loss" else 1
    flags = (*flags, "--epochs", 2, "--batch-size", 64 // ranks, "--out", "out")
    error = error_on_warm_ranks(script, *flags, ranks=ranks)
    assert (f"The loss is {value}" if place == "loss" else "has produced NaN or inf") in error
    assert Path("out/model.pt").read_text() == "an earlier model"


@pytest.mark.parametrize(
    "name, place, value",
    [
        (RESUMABLE, "loss", "inf"),
        slow(RESUMABLE, "loss", "nan"),
        (RESUMABLE, "weights", "-inf"),
        (RESUMABLE, "buffer", "nan"),
        (RESUMABLE, "optimizer", "inf"),
        slow(RESUMABLE, "optimizer", "nan"),
        slow(STREAMING, "loss", "inf"),
    ],
)
def test_a_spoilt_step_fails_the_job_and_keeps_the_last_good_snapshot(name, place, value):
    assert_stopped_by(name, place, value, "--save-every", 2)
    snapshot = load("out/snapshot.pt")
    assert snapshot["progress"][:2] == (1, 2)
    momenta = [state["momentum_buffer"] for state in snapshot["optimizer"]["state"].values()]
    for tensor in [*snapshot["model"].values(), *load("out/best.pt").values(), *momenta]:
        assert tensor.isfinite().all()
    metrics = Path("out/metrics.jsonl").read_text()
    assert "NaN" not in metrics and "Infinity" not in metrics


@pytest.mark.parametrize(
    "name, place, value",
    [
        (DDP, "loss", "nan"),
        (DDP, "weights", "nan"),
        slow(DDP, "buffer", "inf"),
        slow(SINGLE, "loss", "inf"),
        slow(SINGLE, "weights", "inf"),
    ],
)
def test_a_spoilt_step_fails_the_job_and_saves_no_model(name, place, value):
    assert_stopped_by(name, place, value)
    assert set(files_in("out")) == {"model.pt"}


def test_a_metric_that_is_not_finite_fails_the_job_and_is_never_the_best():
    metric = "\ndef compute_metric(outputs, targets):\n    return outputs.abs().sum() / 0, 1\n"
    script = edited(RESUMABLE, metric, TINY_DATA)
    assert "The accuracy is inf" in error_on_warm_ranks(script, "--out", "out", ranks=1)
    assert set(files_in("out")) == {"metrics.jsonl", "snapshot.pt"}


def test_a_mask_of_minus_inf_and_batches_with_only_ignored_labels_are_fine():
    # Only three samples have a label, so at least five of the eight batches have none.
    edits = """
plain_model, plain_data = build_model, build_data

def build_model():
    model = plain_model()
    model.register_buffer("causal_mask", torch.full((4, 4), -math.inf).triu(1))
    return model

def build_data():
    train_set, test_set = plain_data()
    train_set.tensors[1][3:] = IGNORE_INDEX
    return train_set, test_set
"""
    on_warm_ranks(edited(RESUMABLE, data=TINY_DATA + edits), "--epochs", 1, "--out", "out")
    weights = load("out/model.pt")
    assert weights.pop("causal_mask")[0, 1] == -math.inf
    assert all(tensor.isfinite().all() for tensor in weights.values())


NAN_GRADIENTS = """
plain_model = build_model

def build_model():
    model = plain_model()
    model[-1].bias.register_hook(lambda gradient: gradient * float("nan"))
    return model
"""


@pytest.mark.parametrize("name", [DDP, slow(RESUMABLE)])
def test_an_fp16_run_that_skips_every_step_fails(name):
    script = edited(name, NAN_GRADIENTS, TINY_DATA)
    flags = ("--precision", "fp16", "--epochs", 1, "--batch-size", 4, "--out", "out")
    assert "The gradients are always NaN or inf" in error_on_warm_ranks(script, *flags)
    assert "model.pt" not in files_in("out")
