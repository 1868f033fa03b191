"""Inspects the autograd graph to find which parameters a loss reaches, and how it was scaled."""

import math
import re
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from ddp_tutorial.checking.events import Loss
from ddp_tutorial.instrumenting.wording import Location

SCALED_AT = "ddp-tutorial: scaled at"
TORCH_REDUCTIONS = {1: "mean", 2: "sum"}
SCALE_PRESERVING = ("Neg", "ToCopy", "View", "Squeeze", "Unsqueeze", "Clone", "Alias", "_DDPSink")
FUNCTIONAL_COLLECTIVE = re.compile("c10d|CppNode")
MAX_DEPTH = 24


def nodes_of(roots: Iterable[Any]) -> Iterator[Any]:
    seen = set()
    pending = [root.grad_fn if torch.is_tensor(root) else root.node for root in roots]
    while pending:
        node = pending.pop()
        if node is None or node in seen:
            continue
        seen.add(node)
        yield node
        pending += [child for child, _ in node.next_functions]


def find_grad_accumulators(roots: Iterable[Any]) -> list[Any]:
    """Return the graph's AccumulateGrad nodes, each of which adds to one `.grad`."""
    return [node for node in nodes_of(roots) if type(node).__name__ == "AccumulateGrad"]


def may_have_functional_collective(roots: Iterable[Any]) -> bool:
    """These collectives run in C++, so only the graph shows them."""
    return any(FUNCTIONAL_COLLECTIVE.search(node.name()) for node in nodes_of(roots))


def describe_loss(loss: Any, grad_output: Any, location: Location) -> Loss:
    """Describe the loss. If it is a sum of terms, describe the term with the largest scale."""
    if not torch.is_tensor(loss) or loss.numel() != 1:
        return Loss(location, "", 1.0)
    scale = abs(float(grad_output)) if torch.is_tensor(grad_output) else 1.0
    return dominant_term(loss.grad_fn, Loss(location, "", scale), 0)


def dominant_term(node: Any, loss: Loss, depth: int) -> Loss:
    if node is None or depth > MAX_DEPTH:
        return loss
    name = type(node).__name__.partition("Backward")[0]
    inputs = [child for child, _ in node.next_functions if child is not None]
    if name in ("Mul", "Div") and len(inputs) == 1:
        factor = constant_factor(node, name)
        if factor is None:
            return loss
        loss = loss._replace(scale=loss.scale * factor)
        if location := node.metadata.get(SCALED_AT):
            loss = loss._replace(
                scaled_at=(*loss.scaled_at, location), factors=(*loss.factors, factor)
            )
    elif name == "Mean":
        return loss._replace(reduction="mean")
    elif name == "Sum":
        return as_sum(node, loss)
    elif hasattr(node, "_saved_reduction"):
        reduction = TORCH_REDUCTIONS.get(node._saved_reduction, "")
        return as_sum(node, loss) if reduction == "sum" else loss._replace(reduction=reduction)
    elif name not in ("Add", "Sub", *SCALE_PRESERVING):
        return loss
    terms = [dominant_term(child, loss, depth + len(inputs)) for child in inputs]
    return max(terms, key=lambda term: term.scale, default=loss)


def as_sum(node: Any, loss: Loss) -> Loss:
    """Describe a summed loss. If it has been scaled, express the scale relative to the mean."""
    if loss.scale == 1:
        return loss._replace(reduction="sum")
    try:
        if hasattr(type(node), "_saved_total_weight"):  # This count excludes ignored labels.
            terms = float(node._saved_total_weight)
        elif hasattr(type(node), "_saved_self_sym_sizes"):
            terms = math.prod(node._saved_self_sym_sizes)
        else:
            terms = node._saved_self.numel()
    except (RuntimeError, AttributeError):
        return loss._replace(reduction="sum")
    return loss._replace(reduction="divided sum", scale=loss.scale * terms)


def constant_factor(node: Any, name: str) -> float | None:
    is_first = node.next_functions[0][0] is not None
    if name == "Div" and not is_first:
        return None
    try:
        constant = abs(float(node._saved_other if is_first else node._saved_self))
    # The constant is not a scalar, or has been freed.
    except (RuntimeError, ValueError, TypeError, AttributeError):
        return None
    if name == "Mul":
        return constant
    return 1 / constant if constant else None
