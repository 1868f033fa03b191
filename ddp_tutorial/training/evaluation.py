"""Evaluation that counts every sample exactly once, on any number of ranks."""

import itertools
import math
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.random import fork_rng
from torch.utils.data import DataLoader

from ddp_tutorial.data.batches import BatchSource, CollateFunction, Collator, stack_samples
from ddp_tutorial.data.map_style import require_map_style
from ddp_tutorial.data.randomness import preserve_rng_states
from ddp_tutorial.errors import UsageError
from ddp_tutorial.training.argument_checks import require_unsharded
from ddp_tutorial.training.losses import (
    BatchLoss,
    Criterion,
    LossFunction,
    cross_entropy_per_sample,
    inputs_and_labels,
    make_batch_loss,
)
from ddp_tutorial.training.replica import broadcast_from_rank_0, writable_buffers
from ddp_tutorial.training.tensors import to_device
from ddp_tutorial.world import from_every_rank, rank_and_size

EVAL_BATCH_SIZE = 128


@dataclass(frozen=True)
class Evaluation:
    loss: float
    accuracy: float  # NaN unless each sample has one logit per class and a class index as label.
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
    batch_size: int = EVAL_BATCH_SIZE,
    loss_fn: LossFunction = cross_entropy_per_sample,
    batch_loss: BatchLoss | None = None,
    collate_fn: CollateFunction | None = None,
) -> Evaluation:
    """Evaluate `model` on the whole of `dataset`. All ranks call it, and all get the same result.

    The model may be bare, compiled or wrapped in DDP. Every rank uses rank 0's buffers. The loss is
    NaN if all labels are ignored. With `batch_loss`, the accuracy is NaN, and the count is the sum
    of the counts that it returned.
    """
    compute_loss = make_batch_loss(loss_fn, batch_loss)
    criterion = Criterion(loss_fn)
    batches = local_eval_batches(dataset, batch_size, collate_fn)
    require_unsharded(model)
    model = getattr(model, "_orig_mod", model)  # This unwraps torch.compile.
    # DDP's forward() may communicate, which hangs when ranks have different numbers of batches.
    if isinstance(model, DistributedDataParallel):
        model = model.module
    device = next(model.parameters(), torch.empty(0)).device

    totals = torch.zeros(4, dtype=torch.float64, device=device)
    with evaluation_mode(model), closing(batches):
        for batch in batches:
            batch = to_device(batch, device)
            if batch_loss:
                total, count = compute_loss(model, batch)
                sums: tuple = total, count, math.nan, count
            else:
                sums = evaluate_batch(model, batch, criterion)
            for index, value in enumerate(sums):
                totals[index] += value
    _, world_size = rank_and_size()
    if world_size > 1:
        dist.all_reduce(totals)

    loss_sum, loss_count, correct, samples = totals.tolist()
    if loss_count == 0:
        return Evaluation(math.nan, math.nan, 0)
    return Evaluation(loss_sum / loss_count, correct / samples, round(samples))


def evaluate_batch(model: nn.Module, batch: Any, criterion: Criterion) -> tuple[Any, Any, Any, Any]:
    """Return the loss sum, its count, the correct samples and the samples that have a label."""
    inputs, labels = inputs_and_labels(batch)
    outputs = model(inputs)
    losses, mask = criterion.unreduced(outputs, labels)
    has_label = mask.reshape(len(labels), -1).any(dim=1)
    correct: Any = math.nan
    are_logits = torch.is_tensor(outputs) and outputs.ndim == 2 and outputs.size(1) > 1
    if are_logits and labels.ndim == 1 and not labels.is_floating_point():
        is_out_of_range = has_label & ((labels < 0) | (labels >= outputs.size(1)))
        correct = (has_label & (outputs.argmax(dim=1) == labels)).sum().double()
        # argmax treats NaN as the largest logit, so such a prediction could count as correct.
        is_meaningless = is_out_of_range.any() | outputs.isnan().any()
        correct = correct.where(~is_meaningless, math.nan)
    return losses.double().sum(), mask.sum(), correct, has_label.sum()


def local_eval_batches(
    dataset: Any, batch_size: int, collate_fn: CollateFunction | None
) -> Generator:
    """Return this rank's batches. A bad dataset is rejected at once, not at the first batch."""
    if isinstance(dataset, BatchSource):
        local_batches = dataset.local_batches(dataset.epoch, Collator(collate_fn))
        return (local_batch.micro_batches[0] for local_batch in local_batches)
    require_map_style(dataset, "The test set")
    if len(dataset) == 0 or batch_size < 1:
        raise UsageError("Evaluation needs at least one sample, and a batch size of at least 1.")
    rank, world_size = rank_and_size()
    # Ranks take whole batches in turn, unpadded, so the batches do not depend on the world size.
    starts = range(0, len(dataset), batch_size)[rank::world_size]
    batch_sampler = (list(range(start, min(start + batch_size, len(dataset)))) for start in starts)
    loader = DataLoader(
        dataset,
        batch_sampler=batch_sampler,
        collate_fn=collate_fn or stack_samples,
        generator=torch.Generator(),  # Otherwise the loader would advance the global RNG.
    )
    return (batch for batch in loader)


@contextmanager
def evaluation_mode(model: nn.Module) -> Iterator[None]:
    """Switch to eval() with rank 0's buffers, such as BatchNorm's statistics, then restore both."""
    _, world_size = rank_and_size()
    modes = [(module, module.training) for module in model.modules()]
    buffers = writable_buffers(model) if world_size > 1 else []
    local_values = [buffer.clone() for buffer in buffers]
    broadcast_from_rank_0(buffers)
    model.eval()
    try:
        yield
    finally:
        for module, training in modes:
            module.training = training
        for buffer, values in zip(buffers, local_values):
            buffer.copy_(values)


def make_evaluator(
    model: nn.Module,
    test_set: Any,
    loss_fn: LossFunction,
    batch_loss: BatchLoss | None,
    collate_fn: CollateFunction | None,
) -> Callable[[], dict[str, float]]:
    """Return what `fit` calls after each epoch. Try one batch now, so that a bug costs no epoch."""
    device = next(model.parameters()).device

    def try_one_batch() -> None:
        compute_loss = make_batch_loss(loss_fn, batch_loss)
        with closing(local_eval_batches(test_set, EVAL_BATCH_SIZE, collate_fn)) as batches:
            for batch in itertools.islice(batches, 1):
                compute_loss(model, to_device(batch, device))

    def test_metrics() -> dict[str, float]:
        with preserve_rng_states():
            result = evaluate(
                model, test_set, loss_fn=loss_fn, batch_loss=batch_loss, collate_fn=collate_fn
            )
        metrics = {"test_loss": result.loss, "test_accuracy": result.accuracy}
        return {name: value for name, value in metrics.items() if math.isfinite(value)}

    gpus = [device] if device.type == "cuda" else []
    with torch.no_grad(), preserve_rng_states(), fork_rng(gpus), evaluation_mode(model):
        from_every_rank(try_one_batch)
    return test_metrics
