"""One epoch of a plain training loop. It knows nothing about ranks."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field

import torch
from torch import nn

from ddp_tutorial.errors import UsageError
from ddp_tutorial.training.losses import Criterion, LossFunction, cross_entropy_per_sample


@dataclass(frozen=True)
class Epoch:
    loss: float  # The mean over the samples, or over the labels if a sample has several.
    steps: int
    losses: list[float] = field(repr=False)  # The loss of each step.

    def __str__(self) -> str:
        return f"Steps: {self.steps} | Loss: {self.loss:.4f}"


def summarise_epoch(losses: list[float], counts: list[float]) -> Epoch:
    """Weight each step's loss by its count. A step whose labels were all ignored has a NaN loss."""
    total = sum(loss * count for loss, count in zip(losses, counts) if count)
    mean_loss = total / sum(counts) if any(counts) else math.nan
    step_losses = [loss if count else math.nan for loss, count in zip(losses, counts)]
    return Epoch(mean_loss, len(step_losses), step_losses)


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
    criterion = Criterion(loss_fn)
    step_losses = []
    step_counts = []
    for inputs, labels in loader:
        inputs = inputs.to(device)
        labels = labels.to(device)
        optimizer.zero_grad()
        losses, mask = criterion(model(inputs), labels)
        if mask is None:
            count = torch.tensor(len(labels))
            loss = losses.mean()
        else:  # Leave ignored labels, such as padding, out of the denominator.
            count = mask.sum()
            loss = losses.sum() / count.clamp(min=1)
        loss.backward()
        optimizer.step()
        step_losses.append(loss.detach())  # .item() would wait for the GPU at every step.
        step_counts.append(count)
    if not step_losses:
        raise UsageError("The loader gave no batch. Use more data or a smaller batch size.")
    return summarise_epoch(torch.stack(step_losses).tolist(), torch.stack(step_counts).tolist())
