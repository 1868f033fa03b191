"""The mathematics of `fit`."""

import copy
import fcntl
import os
import pty
import struct
import sys
import termios
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, Subset, TensorDataset

from ddp_tutorial import UsageError, evaluate, fit, launch, load_images, make_model, process_group
from support.training import Augmented, assert_same, train

DATA = Subset(load_images(), range(1003))


# 1,003 samples leave a last batch of 3 with 50, of 1 with 167, and of 2 with 91.
@pytest.mark.parametrize("batch", [50, 167, 91])
def test_ranks_and_accumulation_do_not_change_the_result(batch):
    alone = train(DATA, global_batch_size=batch)
    assert sum(record["samples"] for record in alone[1]) == 2 * 1003
    for ranks, pieces in [(1, 4), (2, 1), (2, 4), (3, 1), (3, 4)]:
        run = partial(train, DATA, global_batch_size=batch, accumulation_steps=pieces)
        for result in launch(run, nprocs=ranks):
            assert_same(result, alone, 1e-5)


def test_augmentation_is_the_same_on_any_ranks_and_workers():
    alone = train(Augmented(200))
    assert_same(launch(partial(train, Augmented(200), num_workers=2), nprocs=3)[0], alone, 1e-5)


@pytest.mark.parametrize("precision, tolerance", [("fp32", 1e-6), ("fp16", 2e-3), ("bf16", 1e-2)])
def test_it_equals_a_plain_loop_with_clipping(precision, tolerance):
    torch.manual_seed(0)
    inputs, targets = torch.randn(21, 5), torch.randn(21, 2)
    start, plain = nn.Linear(5, 2), nn.Linear(5, 2)
    plain.load_state_dict(start.state_dict())
    optimizer = torch.optim.SGD(plain.parameters(), lr=0.5)
    for batch in torch.randperm(21, generator=torch.Generator().manual_seed(7)).split(8):
        optimizer.zero_grad()
        (0.1 * nn.functional.mse_loss(plain(inputs[batch]), targets[batch])).backward()
        assert nn.utils.clip_grad_norm_(plain.parameters(), 0.05) > 0.05
        optimizer.step()

    def with_fit():
        with process_group(device="cpu"):
            kinds = set()
            start.register_forward_hook(lambda _module, _inputs, output: kinds.add(output.dtype))
            fit(
                start,
                TensorDataset(inputs, targets),
                torch.optim.SGD(start.parameters(), lr=0.5),
                epochs=1,
                global_batch_size=8,
                seed=7,
                loss_fn=lambda output, target: 0.1 * (output - target) ** 2,
                clip_norm=0.05,
                precision=precision,
            )
            return start.state_dict(), kinds

    weights, kinds = launch(with_fit)[0]
    torch.testing.assert_close(weights, plain.state_dict(), atol=tolerance, rtol=0)
    assert kinds == {{"fp32": torch.float32, "fp16": torch.half, "bf16": torch.bfloat16}[precision]}


def test_accumulation_makes_one_all_reduce_a_step():
    def count(pieces):
        with torch.profiler.profile() as profile:
            train(DATA, accumulation_steps=pieces, epochs=1, global_batch_size=200)
        return sum(event.name == "gloo:all_reduce" for event in profile.events())

    # Six steps, and at most as many meetings. Without no_sync there would be 24 and more.
    assert 6 < launch(count, 4)[0] <= 12


def test_with_no_process_group_it_trains_in_place_and_evaluates():
    model, test_set, seen = make_model(), load_images(split="test"), []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.03, momentum=0.9)
    options = {"test_set": test_set, "on_epoch": lambda n, epoch: seen.append((n, epoch.steps))}
    log = fit(model, load_images(), optimizer, epochs=3, global_batch_size=64, **options)
    assert [record["step"] for record in log if "test_accuracy" in record] == [32, 64, 96]
    assert log[-1]["test_accuracy"] == evaluate(model, test_set).accuracy > 0.6
    assert seen == [(0, 32), (1, 32), (2, 32)] and os.listdir() == []


def test_the_progress_bar_shows_on_a_terminal_only(capsys, monkeypatch):
    train(DATA)
    assert capsys.readouterr() == ("", "")
    screen, terminal = pty.openpty()
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", 24, 80, 0, 0))
    with open(terminal, "w") as stream:
        monkeypatch.setattr(sys, "stderr", stream)
        train(DATA, epochs=1)
        assert b"Epoch 0" in os.read(screen, 4096)


def test_batch_norm_is_refused_a_lone_sample_unless_it_is_dropped():
    with pytest.raises(UsageError, match="BatchNorm needs two.*drop_last=True"):
        train(DATA, noisy=True, global_batch_size=167)
    assert len(train(DATA, noisy=True, global_batch_size=167, drop_last=True)[1]) == 12


@pytest.mark.parametrize(
    "options, message",
    [
        ({"global_batch_size": 0}, "global_batch_size is 0"),
        ({"epochs": 1.5}, "epochs is 1.5"),
        ({"save_every_steps": 0}, "save_every_steps is 0"),
        ({"precision": "int8"}, "Unknown precision"),
        ({"loss_fn": nn.CrossEntropyLoss()}, "one loss a sample"),
        ({"data": DataLoader(DATA)}, "data set with len"),
        ({"data": []}, "make no batch"),
        ({"data": [{"x": 1}]}, "pair"),
    ],
)
def test_bad_arguments(options, message):
    options = copy.copy(options)
    with pytest.raises(UsageError, match=message):
        train(options.pop("data", DATA), **options)


def test_a_wrapped_model_is_refused():
    with process_group(device="cpu"), pytest.raises(UsageError, match="bare model"):
        model = DistributedDataParallel(make_model())
        fit(model, DATA, torch.optim.SGD(model.parameters()), epochs=1, global_batch_size=8)
