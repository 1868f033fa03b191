"""Judges for lesson 03."""

from collections.abc import Callable

import torch
from torch import nn

from ddp_tutorial.notebook.exercises import Wrong
from ddp_tutorial.notebook.launcher import launch
from ddp_tutorial.world import process_group

RANKS = 3  # Not the lesson's two, so that a fixed "/ 2" shows.


def gradients_around(answer: Callable) -> tuple[torch.Tensor, torch.Tensor, bool]:
    with process_group(device="cpu"):
        model = nn.Sequential(nn.Linear(4, 3), nn.Tanh(), nn.Linear(3, 2)).double()
        model(torch.randn(5, 4).double()).square().sum().backward()

        def gradients() -> torch.Tensor:
            held = [torch.zeros_like(p) if p.grad is None else p.grad for p in model.parameters()]
            return torch.cat([gradient.flatten() for gradient in held])

        before, weights = gradients(), nn.utils.parameters_to_vector(model.parameters())
        answer(model)
        kept = torch.equal(weights, nn.utils.parameters_to_vector(model.parameters()))
        return before, gradients(), kept


def average_gradients(answer: Callable) -> str:
    befores, afters, kept = zip(*launch(gradients_around, answer, nprocs=RANKS, timeout=8))
    before, after = torch.stack(befores), torch.stack(afters)
    mean = before.mean(dim=0)
    if not all(kept):
        raise Wrong("You changed the weights. Average `parameter.grad`, not `parameter`.")
    if torch.allclose(after, mean):
        return f"All {RANKS} ranks hold the mean of the {RANKS} gradients."
    for pattern, meaning in (
        (mean * RANKS, f"Your gradients are {RANKS} times too large: summed, not averaged."),
        (mean * RANKS / 2, f"You divide by 2, but this job has {RANKS} ranks. Ask for the size."),
        (mean / RANKS, f"Your gradients are {RANKS} times too small: you divided twice."),
        (before, "The gradients did not change. `all_reduce` works in place on `parameter.grad`."),
        (before / RANKS, "Each rank divided its own gradient, but the ranks never added them up."),
        (before[0], "Every rank has rank 0's gradient, so the others' data is ignored."),
    ):
        if torch.allclose(after, pattern):
            raise Wrong(meaning)
    if torch.allclose(after[0], mean):
        raise Wrong("Only rank 0 has the mean. Every rank takes the step, so all need it.")
    if torch.isclose(after, mean).all(dim=0).any():
        raise Wrong("Some parameters are averaged and some are not. Loop over all of them.")
    raise Wrong("The gradients changed, but not to the mean. Sum them over the ranks, then divide.")
