"""A small run that uses every feature, for the tests of `fit`."""

import itertools
import os
import random
import signal

import numpy as np
import torch
from torch import nn
from torch.utils.data import Dataset, Subset, TensorDataset

from ddp_tutorial import UsageError, fit, launch, load_images, process_group


class Augmented(Dataset):
    """Draws from the global RNGs of torch, NumPy and Python."""

    def __init__(self, count):
        self.images = Subset(load_images(), range(count))

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        image, label = self.images[index]
        return image + 0.1 * (torch.rand(1) + np.random.rand() + random.random()), label


class AddNoise(nn.Module):
    def forward(self, inputs):
        return inputs + 0.01 * (np.random.randn() + random.gauss(0, 1)) * self.training


def train(data, *, noisy=False, hook=None, width=32, lr=0.05, **options):
    """Returns the weights and the log. `data` may be a function, to call inside the group."""
    with process_group(device="cpu", timeout=60) as world:
        torch.manual_seed(world.rank)  # fit must give the ranks the same start.
        extras = [nn.BatchNorm1d(width), nn.Dropout(0.2), AddNoise()] if noisy else []
        layers = [nn.Linear(784, width), *extras, nn.GELU(), nn.Linear(width, 10)]
        model = nn.Sequential(nn.Flatten(), *layers)
        optimizer = torch.optim.SGD(model.parameters(), lr=lr, momentum=0.9)
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: np.exp(-step / 100))
        if hook:
            optimizer.register_step_post_hook(lambda *_: hook(world, scheduler.last_epoch + 1))
        options = {"epochs": 2, "global_batch_size": 50, "scheduler": scheduler, **options}
        log = fit(model, data() if callable(data) else data, optimizer, **options)
        return model.state_dict(), log


def assert_same(ours, theirs, tolerance=0.0):
    torch.testing.assert_close(ours[0], theirs[0], atol=tolerance, rtol=0)
    assert [record["step"] for record in ours[1]] == list(range(1, len(theirs[1]) + 1))
    losses = [[record["loss"] for record in log] for _, log in (ours, theirs)]
    torch.testing.assert_close(*losses, atol=tolerance, rtol=0)


def without_timings(log):
    """The log without the keys that differ from run to run."""
    timings = {"samples_per_second", "data_wait_fraction"}
    return [{key: record[key] for key in record.keys() - timings} for record in log]


def outcomes(run, nprocs):
    """How `run` ended on every rank, not only the first to fail."""

    def attempt():
        try:
            return run()
        except (UsageError, SystemExit) as error:
            return f"{type(error).__name__}: {error}"

    return launch(attempt, nprocs=nprocs, timeout=120)


def tiny(samples=24, lr=0.1):
    """A model, data and an optimizer, in the order that `fit` takes them."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.1), nn.Tanh(), nn.Linear(8, 3))
    data = TensorDataset(torch.randn(samples, 4), torch.randint(3, (samples,)))
    return model, data, torch.optim.SGD(model.parameters(), lr, momentum=0.9)


def plain_batches(samples, size, epochs):
    """The indices of each of `fit`'s global batches."""
    for epoch in range(epochs):
        order = torch.randperm(samples, generator=torch.Generator().manual_seed(epoch))
        yield from order.split(size)


def on_ranks(function, nprocs):
    def in_group():
        with process_group(device="cpu", timeout=60):
            return function()

    return launch(in_group, nprocs=nprocs, timeout=120)


def kill_in_step(optimizer, step):
    """Kill this process in its `step`-th optimizer step, counted from 1."""
    steps = itertools.count(1)
    optimizer.register_step_post_hook(
        lambda *_: os.kill(os.getpid(), signal.SIGKILL) if next(steps) == step else None
    )
