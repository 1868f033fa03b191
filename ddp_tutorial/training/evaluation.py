"""Evaluation that counts every sample once, on any number of ranks."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

from ddp_tutorial.errors import UsageError
from ddp_tutorial.training.loop import LossFunction, cross_entropy_per_sample
from ddp_tutorial.world import rank_and_size


@dataclass(frozen=True)
class Evaluation:
    loss: float
    accuracy: float  # NaN unless the labels are class numbers.
    count: int

    def __str__(self) -> str:
        if math.isnan(self.accuracy):
            return f"loss {self.loss:.4f} over {self.count} samples"
        return f"{self.accuracy:.4f} ({round(self.accuracy * self.count)}/{self.count})"


@torch.no_grad()
def evaluate(
    model: nn.Module,
    dataset: Any,
    *,
    batch_size: int = 128,
    loss_fn: LossFunction = cross_entropy_per_sample,
) -> Evaluation:
    """Score `model` on the whole of `dataset`. All ranks call it, and all get the same answer."""
    if len(dataset) == 0 or batch_size < 1:
        raise UsageError("Evaluation needs at least one sample, and a batch size of at least 1.")
    rank, size = rank_and_size()
    # The wrapper's forward() may communicate, which hangs when ranks run unequal numbers of them.
    model = getattr(model, "_orig_mod", model)  # torch.compile's own wrapper
    if isinstance(model, DistributedDataParallel):
        model = model.module
    device = next(model.parameters(), torch.empty(0)).device
    if hasattr(dataset, "__getitem__"):
        # Whole batches are dealt out, unpadded, so they are the same on any number of ranks.
        mine = [part.tolist() for part in torch.arange(len(dataset)).split(batch_size)[rank::size]]
        # With a generator of its own, the loader leaves training's random numbers alone.
        dataset = DataLoader(dataset, batch_sampler=mine, generator=torch.Generator())
    elif not hasattr(dataset, "set_epoch"):
        raise UsageError("Give evaluate a data set or stream_shards(...), not a DataLoader.")
    totals = torch.zeros(3, dtype=torch.float64, device=device)
    with evaluation_mode(model):
        for inputs, labels in dataset:
            outputs, labels = model(inputs.to(device)), labels.to(device)
            totals[0] += one_loss_a_sample(loss_fn(outputs, labels), len(labels)).double().sum()
            classifies = outputs.ndim == 2 and labels.ndim == 1 and not labels.is_floating_point()
            totals[1] += (outputs.argmax(dim=1) == labels).sum() if classifies else math.nan
            totals[2] += len(labels)
    if size > 1:
        dist.all_reduce(totals)
    loss_sum, correct, count = totals.tolist()
    return Evaluation(loss_sum / count, correct / count, int(count))


def one_loss_a_sample(losses: torch.Tensor, samples: int) -> torch.Tensor:
    if losses.shape[:1] != (samples,):
        raise UsageError(
            f"loss_fn gave shape {tuple(losses.shape)} for {samples} samples. "
            'It must give one loss a sample: pass reduction="none".'
        )
    return losses if losses.ndim == 1 else losses.flatten(1).mean(dim=1)


@contextmanager
def evaluation_mode(model: nn.Module) -> Iterator[None]:
    """Switch to eval() with rank 0's buffers (BatchNorm's statistics), then put both back."""
    modes = [(module, module.training) for module in model.modules()]
    own = [(buffer, buffer.clone()) for buffer in model.buffers() if rank_and_size()[1] > 1]
    for buffer, _ in own:
        dist.broadcast(buffer, src=0)
    model.eval()
    try:
        yield
    finally:
        for module, training in modes:
            module.training = training
        for buffer, values in own:
            buffer.copy_(values)
