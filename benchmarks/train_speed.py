"""`fit` against the other ways to train the same model on two ranks of one core each.

python benchmarks/train_speed.py [ROUNDS]
"""

import os
import statistics
import sys
import tempfile
import time
from functools import partial

import torch
import torch.distributed as dist
from PIL import Image
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, Dataset, DistributedSampler, TensorDataset

from ddp_tutorial import evaluate, fit, launch, load_images, make_model

SAMPLE = load_images()
PIXELS, LABELS = SAMPLE.pixels.repeat(4, 1, 1, 1), SAMPLE.labels.repeat(4)
EPOCHS = {"mlp": 5, "cnn": 2}  # The first is a warm-up.
TUNING = (
    "tensor data set",
    "whole batches",
    "fused SGD",
    "channels last",
    "bucket view",
    "SCHED_BATCH",
)


class Pictures(Dataset):
    """What torchvision's FashionMNIST does with transform=ToTensor()."""

    def __init__(self):
        from torchvision.transforms import ToTensor

        self.transform = ToTensor()

    def __len__(self):
        return len(LABELS)

    def __getitem__(self, index):
        return self.transform(Image.fromarray(PIXELS[index, 0].numpy())), int(LABELS[index])


def start(name, tuning=()):
    policy = os.SCHED_BATCH if "SCHED_BATCH" in tuning else os.SCHED_OTHER
    os.sched_setscheduler(0, policy, os.sched_param(0))  # Peers get what torchrun would give them.
    torch.set_num_threads(1)
    torch.manual_seed(0)
    model = make_model(name)
    if "channels last" in tuning:
        model = model.to(memory_format=torch.channels_last)
    fused = "fused SGD" in tuning or None
    return model, torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9, fused=fused)


def timed_epochs(name, model, optimizer, batches_of, backward=torch.Tensor.backward):
    ends = []
    for epoch in range(EPOCHS[name]):
        for images, labels in batches_of(epoch):
            optimizer.zero_grad()
            backward(nn.functional.cross_entropy(model(images), labels))
            optimizer.step()
        ends.append(time.perf_counter())
    return ends


def bare_ddp(name, batch, tuning):
    model, optimizer = start(name, tuning)
    dist.init_process_group("gloo")
    wrapped = DistributedDataParallel(model, gradient_as_bucket_view="bucket view" in tuning)
    data = TensorDataset(PIXELS / 255, LABELS) if "tensor data set" in tuning else Pictures()
    sampler = DistributedSampler(data)

    def batches_of(epoch):
        sampler.set_epoch(epoch)
        if "whole batches" in tuning:
            parts = torch.tensor(list(sampler)).split(batch)
            return ((data.tensors[0].index_select(0, part), LABELS[part]) for part in parts)
        return DataLoader(data, batch, sampler=sampler)

    return model, timed_epochs(name, wrapped, optimizer, batches_of)


def with_accelerate(name, batch):
    from accelerate import Accelerator

    model, optimizer = start(name)
    accelerator = Accelerator(cpu=True)
    loader = DataLoader(TensorDataset(PIXELS / 255, LABELS), batch, shuffle=True)
    wrapped, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    return model, timed_epochs(name, wrapped, optimizer, lambda _: loader, accelerator.backward)


def with_fabric(name, batch):
    from lightning_fabric import Fabric

    model, optimizer = start(name)
    fabric = Fabric(accelerator="cpu", devices=2, strategy="ddp")
    fabric.launch()
    wrapped, optimizer = fabric.setup(model, optimizer)
    data = TensorDataset(PIXELS / 255, LABELS)
    loader = fabric.setup_dataloaders(DataLoader(data, batch, shuffle=True))
    return model, timed_epochs(name, wrapped, optimizer, lambda _: loader, fabric.backward)


def with_fit(name, batch):
    """With its log, and a synced snapshot after every epoch."""
    (model, optimizer), ends = start(name, TUNING), []
    dist.init_process_group("gloo")
    with tempfile.TemporaryDirectory() as out:
        fit(
            model,
            TensorDataset(PIXELS / 255, LABELS),
            optimizer,
            epochs=EPOCHS[name],
            global_batch_size=batch * dist.get_world_size(),
            out=out,
            on_epoch=lambda *_: ends.append(time.perf_counter()),
        )
    return model, ends


def price_of_guarantees(name, copies, pairs=15):
    """`fit`'s speed over the tuned bare loop's, epoch by epoch.

    The gap is smaller than the noise between launches, so the two take turns in the same processes.
    """
    images, labels = PIXELS.repeat(copies, 1, 1, 1) / 255, LABELS.repeat(copies)
    (model, optimizer), (bare, bare_optimizer) = start(name, TUNING), start(name, TUNING)
    dist.init_process_group("gloo")
    bare = DistributedDataParallel(bare, gradient_as_bucket_view=True)
    ratios, began = [], time.perf_counter()

    def bare_epoch(*_):
        nonlocal began
        middle = time.perf_counter()
        for part in torch.randperm(len(labels))[dist.get_rank() :: 2].split(32):
            bare_optimizer.zero_grad()
            nn.functional.cross_entropy(bare(images.index_select(0, part)), labels[part]).backward()
            bare_optimizer.step()
        ratios.append((time.perf_counter() - middle) / (middle - began))
        began = time.perf_counter()

    with tempfile.TemporaryDirectory() as out:
        options = {"epochs": 1 + pairs, "global_batch_size": 64, "out": out, "on_epoch": bare_epoch}
        fit(model, TensorDataset(images, labels), optimizer, **options)
    return ratios[1:]


CONTENDERS = {
    "tutorial recipe": partial(bare_ddp, tuning=()),
    **{f"+ {last}": partial(bare_ddp, tuning=TUNING[: n + 1]) for n, last in enumerate(TUNING)},
    "Accelerate": with_accelerate,
    "Lightning Fabric": with_fabric,
    "`fit`": with_fit,
}


def measure(contender, name, batch=32, ranks=2):
    def on_each_rank():
        model, ends = contender(name, batch)
        weights = nn.utils.parameters_to_vector(p.contiguous() for p in model.parameters())
        total = weights.detach().clone()
        dist.all_reduce(total)
        assert dist.get_world_size() == ranks and torch.equal(total, weights * ranks)
        return len(LABELS) * (len(ends) - 1) / (ends[-1] - ends[0]), evaluate(model, SAMPLE).loss

    return min(launch(on_each_rank, nprocs=ranks, quiet=True))


def summary(speeds):
    return f"{statistics.median(speeds):,.0f} ({min(speeds):,.0f} to {max(speeds):,.0f})"


def main(rounds):
    results = {(label, name): [] for name in EPOCHS for label in CONTENDERS}
    scaling = {1: [], 2: []}
    for _ in range(rounds):
        for label, name in results:
            results[label, name].append(measure(CONTENDERS[label], name))
        for ranks, speeds in scaling.items():
            speeds.append(measure(with_fit, "cnn", 128, ranks)[0])
    print(
        "| Samples a second | MLP | `fit` is | Loss | CNN | `fit` is | Loss |\n" + "|---" * 7 + "|"
    )
    for label in CONTENDERS:
        cells = []
        for name in EPOCHS:
            (speeds, losses), (ours, our_losses) = (
                zip(*results[k, name]) for k in (label, "`fit`")
            )
            # Accelerate shuffles in another order, so its loss can only be close.
            assert abs(losses[0] / our_losses[0] - 1) < (0.2 if label == "Accelerate" else 0.03)
            ratio = statistics.median(ours) / statistics.median(speeds)
            cells += [summary(speeds), f"{ratio:.2f}×", f"{losses[0]:.3f}"]
        print(f"| {label} | {' | '.join(cells)} |")
    gain = statistics.median(scaling[2]) / statistics.median(scaling[1])
    print(f"\nThe CNN at batch 128 a rank: {summary(scaling[1])} on one rank, ", end="")
    print(f"{summary(scaling[2])} on two, {gain:.2f}×.")
    for name, copies in (("mlp", 4), ("cnn", 1)):
        ratios = launch(price_of_guarantees, name, copies)[0]
        spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
        print(
            f"`fit` over the tuned bare loop, {name}: {statistics.median(ratios):.2f} ({spread})."
        )


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 5)
