"""The mathematics of `fit`."""

import copy
import fcntl
import os
import pty
import struct
import sys
import termios
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, Subset, TensorDataset, default_collate

from ddp_tutorial import UsageError, evaluate, fit, launch, load_images, make_model, process_group
from ddp_tutorial.training import metrics
from support.training import Augmented, assert_same, tiny, train

DATA = Subset(load_images(), range(1003))


# 1,003 samples leave a last batch of 3 with 50, of 1 with 167, and of 2 with 91.
@pytest.mark.parametrize(
    "batch, ranks_and_micro_batches",
    [(50, [(1, 4), (2, 4)]), (167, [(2, 1), (3, 4)]), (91, [(2, 4), (3, 1)])],
)
def test_ranks_and_accumulation_do_not_change_the_result(batch, ranks_and_micro_batches):
    alone = train(DATA, global_batch_size=batch)
    assert sum(record["samples"] for record in alone[1]) == 2 * 1003
    for ranks, micro_batches in ranks_and_micro_batches:
        run = partial(train, DATA, global_batch_size=batch, accumulation_steps=micro_batches)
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
            dtypes = set()
            start.register_forward_hook(lambda _module, _inputs, output: dtypes.add(output.dtype))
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
            return start.state_dict(), dtypes

    weights, dtypes = launch(with_fit)[0]
    torch.testing.assert_close(weights, plain.state_dict(), atol=tolerance, rtol=0)
    assert dtypes == {
        {"fp32": torch.float32, "fp16": torch.half, "bf16": torch.bfloat16}[precision]
    }


def test_accumulation_makes_one_all_reduce_per_step():
    def count(micro_batches):
        with torch.profiler.profile() as profile:
            train(DATA, accumulation_steps=micro_batches, epochs=1, global_batch_size=200)
        return sum(event.name == "gloo:all_reduce" for event in profile.events())

    # Six steps, and at most six syncs of the logged loss. Without no_sync there would be over 24.
    assert 6 < launch(count, 4)[0] <= 12


def test_with_no_process_group_it_trains_in_place_and_evaluates():
    model, test_set, seen = make_model(), load_images(split="test"), []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.03, momentum=0.9)
    options = {"test_set": test_set, "on_epoch": lambda n, epoch: seen.append((n, epoch.steps))}
    log = fit(model, load_images(), optimizer, epochs=3, global_batch_size=64, **options)
    assert [record["step"] for record in log if "test_accuracy" in record] == [32, 64, 96]
    assert log[-1]["test_accuracy"] == evaluate(model, test_set).accuracy > 0.6
    assert seen == [(0, 32), (1, 32), (2, 32)] and os.listdir() == []


def test_the_log_has_the_throughput_and_the_data_wait(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    fake_time = SimpleNamespace(perf_counter=lambda: clock.now, monotonic=lambda: 0.0)
    monkeypatch.setattr(metrics, "time", fake_time)

    def spend(seconds):
        clock.now += seconds

    def slow_collate(samples):
        spend(1)
        return default_collate(samples)

    model, data, optimizer = tiny(samples=48)
    optimizer.register_step_post_hook(lambda *_: spend(3))
    options = {"collate_fn": slow_collate, "test_set": data, "on_epoch": lambda *_: spend(100)}
    log = fit(model, data, optimizer, epochs=2, global_batch_size=8, **options)

    # A step of 8 samples takes 4 seconds, 1 of them loading. Evaluation and on_epoch do not count.
    timed = [record for record in log if "samples_per_second" in record]
    assert [record["step"] for record in timed] == [1, 3, 6, 12]
    assert {record["samples_per_second"] for record in timed} == {2}
    assert {record["data_wait_fraction"] for record in timed} == {0.25}


def test_sparse_gradients_match_a_plain_loop():
    torch.manual_seed(0)
    model = nn.Embedding(5, 3, sparse=True)
    plain = copy.deepcopy(model)
    tokens, labels = torch.tensor([0, 3, 3, 4]), torch.tensor([0, 1, -100, 2])
    nn.functional.cross_entropy(plain(tokens), labels).backward()
    torch.optim.SGD(plain.parameters(), lr=0.5).step()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    fit(model, TensorDataset(tokens, labels), optimizer, epochs=1, global_batch_size=4)
    torch.testing.assert_close(model.weight, plain.weight)


def test_the_progress_bar_shows_on_a_terminal_only(capsys, monkeypatch):
    train(DATA)
    assert capsys.readouterr() == ("", "")
    screen, terminal = pty.openpty()
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", 24, 80, 0, 0))
    with open(terminal, "w") as stream:
        monkeypatch.setattr(sys, "stderr", stream)
        train(DATA, epochs=1)
        assert b"Epoch 0" in os.read(screen, 4096)


def test_batch_norm_on_a_single_sample_is_rejected_unless_that_batch_is_dropped():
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
        ({"loss_fn": nn.CrossEntropyLoss()}, "one loss per sample"),
        ({"data": DataLoader(DATA)}, "dataset with len"),
        ({"data": []}, "too few for one batch"),
        ({"data": [{"x": 1}]}, "pair"),
    ],
)
def test_bad_arguments(options, message):
    options = copy.copy(options)
    with pytest.raises(UsageError, match=message):
        train(options.pop("data", DATA), **options)


def test_a_wrapped_model_is_rejected():
    with process_group(device="cpu"), pytest.raises(UsageError, match="unwrapped model"):
        model = DistributedDataParallel(make_model())
        fit(model, DATA, torch.optim.SGD(model.parameters()), epochs=1, global_batch_size=8)
