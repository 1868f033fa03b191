"""--workers, --precision and --compile take effect on the CPU. No test here measures time."""

import re

import pytest
import torch

from support import load
from support.resuming import stop_after, train_to_end
from support.templates import (
    DDP,
    RESUMABLE,
    SINGLE,
    STREAMING,
    TINY_DATA,
    assert_same_model,
    edited,
    on_warm_ranks,
    slow,
)


@pytest.mark.parametrize(
    "name, flags, in_worker",
    [
        (DDP, [], False),
        (DDP, ["--workers", 1], True),
        slow(SINGLE, ["--workers", 1], True),
        slow(RESUMABLE, ["--workers", 1], True),
    ],
)
def test_workers_load_both_datasets_and_are_off_by_default_on_a_cpu(name, flags, in_worker, capsys):
    data = """
class Reporting(torch.utils.data.Subset):
    def __getitems__(self, indices):
        print(len(self), "samples, in a worker:", torch.utils.data.get_worker_info() is not None)
        return super().__getitems__(indices)

plain_data = build_data
def build_data():
    return [Reporting(dataset, range(len(dataset))) for dataset in plain_data()]
"""
    on_warm_ranks(edited(name, data=TINY_DATA + data), "--epochs", 1, *flags, ranks=1)
    reports = re.findall(r"(\d+) samples, in a worker: (True|False)", capsys.readouterr().out)
    assert set(reports) == {("256", str(in_worker)), ("20", str(in_worker))}


@pytest.mark.parametrize(
    "name, flags, dtype",
    [
        (DDP, [], "float32"),
        (DDP, ["--precision", "bf16"], "bfloat16"),
        (DDP, ["--precision", "fp16"], "float16"),
        slow(RESUMABLE, ["--precision", "bf16"], "bfloat16"),
        slow(STREAMING, ["--precision", "fp16"], "float16"),
    ],
)
def test_the_model_computes_in_the_given_precision_and_is_saved_in_fp32(name, flags, dtype, capsys):
    model = """
def build_model():
    model = nn.Sequential(nn.Flatten(), nn.Linear(28 * 28, 10))
    model.register_forward_hook(lambda _, __, logits: print(model.training, logits.dtype))
    return model
"""
    on_warm_ranks(edited(name, model, TINY_DATA), *flags, "--epochs", 2, "--out", "out", ranks=1)
    output = capsys.readouterr().out
    seen = set(re.findall(r"(True|False) torch\.(\w+)", output))
    assert seen == {("True", dtype), ("False", dtype)}
    first_loss, second_loss = map(float, re.findall(r"Loss: (\S+)", output))
    assert second_loss < 0.7 * first_loss
    assert {tensor.dtype for tensor in load("out/model.pt").values()} == {torch.float32}


def test_fp16_survives_an_overflow_and_resumes_with_its_loss_scale():
    overflowing_loss = """
plain_loss = compute_loss
def compute_loss(outputs, targets):
    return 30 * plain_loss(outputs, targets)
"""
    flags = ("--precision", "fp16", "--lr", 0.001)
    options = {"ranks": 1, "data": TINY_DATA + overflowing_loss}
    stop_after(2, *flags, **options)
    assert load("out/snapshot.pt")["scaler"]["scale"] < 2**16, "The scale should have been lowered."
    for out in ("out", "reference"):
        train_to_end(*flags, out=out, **options)
    assert_same_model("out", "reference")
    assert load("out/snapshot.pt")["scaler"] == load("reference/snapshot.pt")["scaler"]


@pytest.mark.parametrize("name", [RESUMABLE, slow(STREAMING)])
def test_compile_runs_every_step_through_a_graph_and_saves_plain_weights(name, capsys):
    # The default backend would spend a minute in the C++ compiler.
    cheap_backend = """
import functools

def reporting_backend(graph, _example_inputs):
    def run(*inputs):
        print("Running a graph", "to train" if torch.is_grad_enabled() else "to evaluate")
        return graph(*inputs)

    return run

torch.compile = functools.partial(torch.compile, backend=reporting_backend)
"""
    script = edited(name, cheap_backend, TINY_DATA)
    on_warm_ranks(script, "--epochs", 1, "--out", "eager", ranks=1)
    assert "Running a graph" not in capsys.readouterr().out
    on_warm_ranks(script, "--epochs", 1, "--compile", "--out", "compiled", ranks=1)
    assert capsys.readouterr().out.count("Running a graph to train") == 8
    assert_same_model("compiled", "eager")
    for file_name in ("best.pt", "snapshot.pt"):
        saved = load(f"compiled/{file_name}")
        assert saved.get("model", saved).keys() == load("eager/model.pt").keys()
