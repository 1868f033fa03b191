"""A batch's loss as a sum and a count, so that batches of any size add up to the true mean."""

from collections.abc import Callable
from functools import partial, reduce
from numbers import Real
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

from ddp_tutorial.errors import UsageError
from ddp_tutorial.training.loss_checks import (
    LossWatcher,
    require_class_labels,
    require_no_batch_broadcast,
)

LossFunction = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]
BatchLoss = Callable[[nn.Module, Any], tuple[torch.Tensor, torch.Tensor | float]]
cross_entropy_per_sample = partial(F.cross_entropy, reduction="none")
DEFAULT_IGNORE_INDEX = -100  # Both torch and Hugging Face use it.


class LossSum(NamedTuple):
    total: torch.Tensor
    num_terms: torch.Tensor  # The number of samples, tokens or pixels that `total` sums over.


def make_batch_loss(loss_fn: LossFunction, batch_loss: BatchLoss | None) -> Callable[..., LossSum]:
    """Turn either way of giving a loss into one function of (model, batch)."""
    if batch_loss is None:
        return Criterion(loss_fn).loss_sum
    if loss_fn is not cross_entropy_per_sample:
        raise UsageError("batch_loss replaces loss_fn. Give only one of them.")
    return partial(call_batch_loss, batch_loss)


def call_batch_loss(batch_loss: BatchLoss, model: nn.Module, batch: Any) -> LossSum:
    match batch_loss(model, batch):
        case (torch.Tensor() as total, torch.Tensor() | Real() as count) if total.numel() == 1:
            if not isinstance(count, torch.Tensor):
                count = torch.full((), float(count), dtype=torch.float64, device=total.device)
            if count.numel() == 1:
                total = at_least_float32(total.reshape(()))
                count = count.detach().reshape(()).to(total.device)
                # The mean of an empty batch is NaN, and multiplying it by 0 leaves it NaN.
                return LossSum(total.where(count != 0, 0.0), count)
    raise UsageError(
        "batch_loss must return (loss_sum, count): the sum of the batch's losses as a scalar "
        "tensor, and the number of samples or tokens in that sum."
    )


def at_least_float32(losses: torch.Tensor) -> torch.Tensor:
    """A sum of 16-bit numbers would lose precision, or overflow."""
    return losses.to(torch.promote_types(losses.dtype, torch.float32))


def inputs_and_labels(batch: Any) -> tuple[Any, torch.Tensor]:
    match batch:
        case (inputs, torch.Tensor() as labels):
            return inputs, labels
    raise UsageError(
        "Each sample must be a pair (input, label) of tensors or numbers. "
        "For batches of another form, pass batch_loss."
    )


class Criterion:
    """A user's loss_fn(outputs, labels), checked, and with its ignored labels left uncounted."""

    def __init__(self, loss_fn: LossFunction) -> None:
        self.loss_fn = loss_fn
        # Only the first batch is checked, because the check may wait for the GPU.
        self.must_check_labels = loss_fn is cross_entropy_per_sample

    def loss_sum(self, model: nn.Module, batch: Any) -> LossSum:
        inputs, labels = inputs_and_labels(batch)
        losses, mask = self.unreduced(model(inputs), labels)
        return LossSum(losses.sum(), mask.count_nonzero())

    def unreduced(self, outputs: Any, labels: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Return a loss per class label, or else per sample, and a mask of those that count."""
        losses, mask = self(outputs, labels)
        # Language models often flatten their per-token losses into one dimension.
        if mask is not None and losses.ndim == 1 and len(losses) % len(labels) == 0:
            return at_least_float32(losses), mask
        if losses.ndim == 0 or losses.shape[:1] != labels.shape[:1]:
            raise UsageError(
                f"loss_fn returned shape {tuple(losses.shape)} for {len(labels)} samples. "
                'It must return one loss per sample: pass reduction="none", or use batch_loss.'
            )
        if mask is None:
            if losses.ndim > 1:
                losses = losses.flatten(1).mean(dim=1)
            mask = torch.ones_like(losses, dtype=torch.bool)
        return at_least_float32(losses), mask

    def __call__(
        self, outputs: Any, labels: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        """Return loss_fn's result and, if it has a loss per class label, which of them count."""
        if self.must_check_labels:
            require_class_labels(outputs, labels)
            self.must_check_labels = False
        with LossWatcher(outputs, labels) as watcher:
            losses = self.loss_fn(outputs, labels)
        ignored_masks = [
            mask.reshape(losses.shape)
            for mask in watcher.ignored_label_masks
            if mask.numel() == losses.numel()
        ]
        # The watcher cannot see inside TorchScript, so these two checks look at the result.
        if isinstance(self.loss_fn, torch.jit.ScriptModule | torch.jit.ScriptFunction):
            require_no_batch_broadcast(outputs, labels, losses)
        if losses.shape == labels.shape and not labels.is_floating_point():
            ignore_index = getattr(self.loss_fn, "ignore_index", None)
            if ignore_index is None:
                ignore_index = DEFAULT_IGNORE_INDEX
            ignored_masks.append(labels.long() == ignore_index)
        if not ignored_masks:
            return losses, None
        ignored = reduce(torch.logical_or, ignored_masks)
        # A label that still has a loss was not ignored: -100 may be a regression target.
        return losses, ~(ignored & (losses == 0))
