"""The progress lines, metrics.jsonl and best.pt."""

import json
import re
from pathlib import Path

import pytest
import torch

from support import accuracy, load
from support.templates import (
    DDP,
    RESUMABLE,
    SINGLE,
    STREAMING,
    TINY_DATA,
    edited,
    error_on_warm_ranks,
    first_samples,
    kill_rank_1_once,
    on_warm_ranks,
    ranks_for,
    slow,
)

MEASUREMENTS = {"samples_per_second", "data_wait_fraction", "peak_memory_bytes"}


def records_in(folder):
    return [json.loads(line) for line in Path(folder, "metrics.jsonl").read_text().splitlines()]


@pytest.mark.parametrize("name", [slow(SINGLE), DDP])
def test_progress_lines_give_the_loss_and_the_throughput_within_an_epoch(name, capsys):
    ranks = ranks_for(name)
    flags = ("--epochs", 1, "--batch-size", 32 // ranks, "--log-every", 3)
    on_warm_ranks(edited(name, data=TINY_DATA), *flags, ranks=ranks)
    output = capsys.readouterr().out
    lines = re.findall(r"step (\d)/8 \| loss (\S+) \| [\d,]+ samples/s", output)
    assert [step for step, _ in lines] == ["3", "6", "8"]
    assert f"Epoch 0 | Steps: 8 | Loss: {lines[-1][1]}" in output


@pytest.mark.parametrize("name", [RESUMABLE, slow(STREAMING)])
def test_metrics_jsonl_records_the_loss_of_all_ranks_the_rate_and_the_measurements(name, capsys):
    report_loss = """
plain_loss = compute_loss
def compute_loss(outputs, targets):
    loss = plain_loss(outputs, targets)
    print("local loss", loss.item())
    return loss
"""
    script = edited(name, report_loss, TINY_DATA)
    on_warm_ranks(script, "--epochs", 2, "--log-every", 3, "--out", "out")
    output = capsys.readouterr().out
    local_losses = [re.findall(rf"rank {rank}.* local loss (\S+)", output) for rank in (0, 1)]
    losses = [(float(first) + float(second)) / 2 for first, second in zip(*local_losses)]
    records = records_in("out")
    for record in records:
        if "step" in record:
            measured = {key: record.pop(key) for key in MEASUREMENTS}
            assert measured["samples_per_second"] > 0
            assert 0 < measured["data_wait_fraction"] < 1
            assert 10**7 < measured["peak_memory_bytes"] < 10**11, "The unit should be bytes."
    assert records[-1].pop("test_accuracy") == pytest.approx(accuracy(output), abs=1e-4)
    assert 0 <= records[2].pop("test_accuracy") <= 1
    expected = [
        {"epoch": 0, "step": 3, "loss": sum(losses[:3]) / 3, "lr": 0.03},
        {"epoch": 0, "step": 4, "loss": losses[3], "lr": 0.03},
        {"epoch": 0, "epoch_loss": sum(losses[:4]) / 4},
        {"epoch": 1, "step": 3, "loss": sum(losses[4:7]) / 3, "lr": 0.027},
        {"epoch": 1, "step": 4, "loss": losses[7], "lr": 0.027},
        {"epoch": 1, "epoch_loss": sum(losses[4:]) / 4},
    ]
    assert records == [pytest.approx(record) for record in expected]
    assert len(re.findall(r"step \d \| loss \S+ \| [\d,]+ samples/s", output)) == 4


def test_steps_that_are_repeated_after_a_kill_are_recorded_once():
    flags = ("--epochs", 2, "--batch-size", 16, "--log-every", 1, "--save-every", 4)
    script = edited(RESUMABLE, data=TINY_DATA, after_step=kill_rank_1_once(after=15))
    assert "SIGKILL" in error_on_warm_ranks(script, *flags, "--out", "out")
    assert load("out/snapshot.pt")["progress"][:2] == (1, 4)
    assert records_in("out")[-1]["step"] == 6
    with open("out/metrics.jsonl", "a") as file:
        file.write('{"epoch": 1, "st')  # A kill can also cut a line short.

    histories = []
    for out in ("out", "reference"):
        on_warm_ranks(script, *flags, "--out", out)
        histories.append([record | dict.fromkeys(MEASUREMENTS) for record in records_in(out)])
    assert histories[0] == histories[1]


ERROR_RATE = """
METRIC_NAME = "error"
HIGHER_IS_BETTER = False

def compute_metric(outputs, targets):
    return (outputs.argmax(dim=1) != targets).sum(), len(targets)
"""


@pytest.mark.parametrize(
    "name, edits, key, best_of",
    [
        (RESUMABLE, "", "test_accuracy", max),
        (RESUMABLE, ERROR_RATE, "test_error", min),
        slow(STREAMING, "", "test_accuracy", max),
    ],
    ids=["higher is better", "lower is better", "streaming"],
)
def test_best_pt_holds_the_best_epoch_also_after_a_resume(name, edits, key, best_of):
    data = first_samples(512, 200)
    on_warm_ranks(edited(name, edits, data), "--epochs", 2, "--out", "out", ranks=1)
    second_epoch = load("out/model.pt")
    forget = "for parameter in optimizer.param_groups[0]['params']: parameter.data.zero_()"
    on_warm_ranks(edited(name, edits, data, forget), "--epochs", 3, "--out", "out", ranks=1)
    metrics = [record[key] for record in records_in("out") if key in record]
    assert len(metrics) == 3 and metrics.index(best_of(metrics)) == 1
    torch.testing.assert_close(load("out/best.pt"), second_epoch, atol=0, rtol=0)
    assert not load("out/model.pt")["1.weight"].any()
