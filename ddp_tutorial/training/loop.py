"""One epoch of training. It knows nothing about ranks."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import nn

from ddp_tutorial.errors import UsageError

LossFunction = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]
cross_entropy_per_sample = partial(nn.functional.cross_entropy, reduction="none")


@dataclass(frozen=True)
class Epoch:
    loss: float  # The mean over the samples.
    steps: int
    losses: list[float] = field(repr=False)  # One a step.

    def __str__(self) -> str:
        return f"Steps: {self.steps} | Loss: {self.loss:.4f}"


def train_epoch(
    model: nn.Module,
    loader: Iterable,
    optimizer: torch.optim.Optimizer,
    device: torch.device | str,
    *,
    loss_fn: LossFunction = cross_entropy_per_sample,
) -> Epoch:
    """Take one optimizer step for each batch of `loader`."""
    model.train()
    losses, sizes = [], []
    for images, labels in loader:
        images, labels = images.to(device), labels.to(device)
        optimizer.zero_grad()
        loss = loss_fn(model(images), labels).mean()
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())  # Not .item(): that would wait for the GPU at every step.
        sizes.append(len(labels))
    if not losses:
        raise UsageError("The loader gave no batch. Use more data or a smaller batch.")
    values = torch.stack(losses).tolist()
    mean = sum(value * size for value, size in zip(values, sizes)) / sum(sizes)
    return Epoch(mean, len(values), values)
