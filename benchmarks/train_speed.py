"""`fit` against the other ways to train on a user's own Dataset, on two ranks of one core each.

python benchmarks/train_speed.py [ROUNDS]

Every contender gets the same Dataset class, model and optimizer.
"""

import os
import statistics
import sys
import tempfile
import time
from functools import partial

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, Dataset, DistributedSampler

from ddp_tutorial import evaluate, fit, launch, load_images, make_model

SAMPLE = load_images()
BATCH = 32
SAMPLES = {"mlp": 60_000, "cnn": 8_192}  # In an epoch: a second or two of work.
EPOCHS = 3  # The first is a warm-up.


class OwnDataset(Dataset):
    """As a user would write it. `fit` has no shortcut for this class."""

    def __init__(self, samples):
        rows = torch.arange(samples) % len(SAMPLE)
        self.images, self.labels = SAMPLE.pixels[rows] / 255, SAMPLE.labels[rows]

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        return self.images[index], self.labels[index]


def start(name, policy=os.SCHED_OTHER):
    """Peers get the scheduling that torchrun would give them, and `fit` what process_group does."""
    os.sched_setscheduler(0, policy, os.sched_param(0))
    torch.set_num_threads(1)
    torch.manual_seed(0)
    model = make_model(name)
    return model, torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)


def timed_epochs(model, optimizer, loader, backward=torch.Tensor.backward):
    ends = []
    for epoch in range(EPOCHS):
        if isinstance(loader.sampler, DistributedSampler):
            loader.sampler.set_epoch(epoch)
        for images, labels in loader:
            optimizer.zero_grad()
            backward(nn.functional.cross_entropy(model(images), labels))
            optimizer.step()
        ends.append(time.perf_counter())
    return ends


def bare_ddp(name, data, batch, tuned):
    model, optimizer = start(name, os.SCHED_BATCH if tuned else os.SCHED_OTHER)
    dist.init_process_group("gloo")
    wrapped = DistributedDataParallel(model, gradient_as_bucket_view=tuned)
    loader = DataLoader(data, batch, sampler=DistributedSampler(data))
    return model, timed_epochs(wrapped, optimizer, loader)


def with_accelerate(name, data, batch):
    from accelerate import Accelerator

    model, optimizer = start(name)
    accelerator = Accelerator(cpu=True)
    prepared = accelerator.prepare(model, optimizer, DataLoader(data, batch, shuffle=True))
    return model, timed_epochs(*prepared, accelerator.backward)


def with_fabric(name, data, batch):
    from lightning_fabric import Fabric

    model, optimizer = start(name)
    fabric = Fabric(accelerator="cpu", devices=2, strategy="ddp")
    fabric.launch()
    wrapped, optimizer = fabric.setup(model, optimizer)
    loader = fabric.setup_dataloaders(DataLoader(data, batch, shuffle=True))
    return model, timed_epochs(wrapped, optimizer, loader, fabric.backward)


def with_fit(name, data, batch):
    """With its log, and with synced snapshots before and after each on_epoch."""
    model, optimizer = start(name, os.SCHED_BATCH)
    dist.init_process_group("gloo")
    ends = []
    with tempfile.TemporaryDirectory() as out:
        fit(
            model,
            data,
            optimizer,
            epochs=EPOCHS,
            global_batch_size=batch * dist.get_world_size(),
            out=out,
            on_epoch=lambda *_: ends.append(time.perf_counter()),
        )
    return model, ends


def fit_over_tuned_loop(name, pairs=15):
    """The gap is smaller than the noise between launches, so they take turns in one launch."""
    data = OwnDataset(SAMPLES[name])
    model, optimizer = start(name, os.SCHED_BATCH)
    bare, bare_optimizer = start(name, os.SCHED_BATCH)
    dist.init_process_group("gloo")
    bare = DistributedDataParallel(bare, gradient_as_bucket_view=True)
    loader = DataLoader(data, BATCH, sampler=DistributedSampler(data))
    ratios, began = [], time.perf_counter()

    def bare_epoch(epoch, _):
        nonlocal began
        middle = time.perf_counter()
        loader.sampler.set_epoch(epoch)
        for images, labels in loader:
            bare_optimizer.zero_grad()
            nn.functional.cross_entropy(bare(images), labels).backward()
            bare_optimizer.step()
        ratios.append((time.perf_counter() - middle) / (middle - began))
        began = time.perf_counter()

    with tempfile.TemporaryDirectory() as out:
        options = {"epochs": 1 + pairs, "global_batch_size": 2 * BATCH, "out": out}
        fit(model, data, optimizer, on_epoch=bare_epoch, **options)
    return ratios[1:]


CONTENDERS = {
    "plain DDP loop": partial(bare_ddp, tuned=False),
    "Accelerate": with_accelerate,
    "Lightning Fabric": with_fabric,
    "tuned loop": partial(bare_ddp, tuned=True),
    "`fit`": with_fit,
}


def measure(contender, name, batch=BATCH, ranks=2):
    """The slower rank's samples per second, and the trained model's loss."""

    def on_each_rank():
        data = OwnDataset(SAMPLES[name])
        model, ends = contender(name, data, batch)
        weights = nn.utils.parameters_to_vector(model.parameters())
        total = weights.detach().clone()
        dist.all_reduce(total)
        assert dist.get_world_size() == ranks and torch.equal(total, weights * ranks)
        return len(data) * (EPOCHS - 1) / (ends[-1] - ends[0]), evaluate(model, SAMPLE).loss

    return min(launch(on_each_rank, nprocs=ranks, quiet=True))


def summary(values, form=",.0f"):
    return f"{statistics.median(values):{form}} ({min(values):{form}} to {max(values):{form}})"


def main(rounds):
    speeds = {(label, name): [] for name in SAMPLES for label in CONTENDERS}
    losses, scaling = {}, {1: [], 2: []}
    for _ in range(rounds):
        for label, name in speeds:
            speed, losses[label, name] = measure(CONTENDERS[label], name)
            speeds[label, name].append(speed)
        for ranks in scaling:
            speed, _ = measure(with_fit, "cnn", 128, ranks)
            scaling[ranks].append(speed)

    print("| Samples per second | MLP | `fit` is | Loss | CNN | `fit` is | Loss |")
    print("|---" * 7 + "|")
    for label in CONTENDERS:
        cells = []
        for name in SAMPLES:
            # Accelerate shuffles in another order, so its loss can only be close.
            allowed = 0.25 if label == "Accelerate" else 0.03
            assert abs(losses[label, name] / losses["`fit`", name] - 1) < allowed, (label, losses)
            ours, theirs = speeds["`fit`", name], speeds[label, name]
            ratio = statistics.median(ours) / statistics.median(theirs)
            cells += [summary(theirs), f"{ratio:.2f}×", f"{losses[label, name]:.3f}"]
        print(f"| {label} | {' | '.join(cells)} |")

    gain = statistics.median(scaling[2]) / statistics.median(scaling[1])
    print(f"\nThe CNN at batch 128 per rank: {summary(scaling[1])} on one rank, ", end="")
    print(f"{summary(scaling[2])} on two, {gain:.2f}×.")
    for name in SAMPLES:
        ratios = launch(fit_over_tuned_loop, name, quiet=True)[0]
        print(f"`fit` over the tuned loop, in turns, {name}: {summary(ratios, '.2f')}.")


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 5)
