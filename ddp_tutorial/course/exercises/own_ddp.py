"""The judge of lesson 11's large exercise: a DDP class, in four stages, beside torch's."""

import copy
import math
import tempfile
import time
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from ddp_tutorial.course.exercises.grading import (
    NotYet,
    Wrong,
    compare,
    grader,
    gradients,
    inputs_of,
    on_ranks,
    require,
    same,
    watching_calls,
)
from ddp_tutorial.course.exercises.results import tensor_from
from ddp_tutorial.world import World

SECONDS_TO_CATCH_UP = 4  # For a backward pass of a millisecond, on a very busy machine.


def odd_model() -> nn.Module:
    """Seven parameters, so that no size of bucket but 1 and 7 comes out even."""
    first, second, third = nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 4, bias=False)
    return nn.Sequential(first, nn.Tanh(), second, nn.Tanh(), third, nn.Linear(4, 2))


def frozen_model() -> nn.Module:
    model: Any = odd_model()
    model[2].requires_grad_(False)
    model.register_buffer("statistics", torch.randn(3))
    return model


def tied_model() -> nn.Module:
    model: Any = odd_model()
    model[4].weight = model[0].weight
    return model


class TwoBranches(nn.Module):
    """Ranks take the branches in different orders, so their gradients come in different orders."""

    def __init__(self) -> None:
        super().__init__()
        self.branches = nn.ModuleList([nn.Linear(4, 4), nn.Linear(4, 4)])

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        order = (1, 0) if dist.get_rank() == 1 else (0, 1)
        outputs = {number: self.branches[number](inputs) for number in order}
        return outputs[0] + 3 * outputs[1].tanh()


MODELS = {
    "a model of seven parameters": odd_model,
    "a model with a frozen layer": frozen_model,
    "a model with tied weights": tied_model,
}


class Pair:
    """The learner's wrapper and torch's, round two copies of a model that differs by rank."""

    def __init__(self, answer: Callable, build: Callable, bucket_size: int) -> None:
        torch.manual_seed(dist.get_rank())
        self.bare = build()
        self.theirs = DistributedDataParallel(copy.deepcopy(self.bare))
        self.ours = answer(self.bare, bucket_size)
        if not isinstance(self.ours, nn.Module):
            raise Wrong("MyDDP(module, bucket_size) must give an nn.Module.")
        self.trainable = sum(weight.requires_grad for weight in self.bare.parameters())
        self.passes = 0

    def backward(self, quietly: bool = False) -> int:
        """One pass through both. Returns the number of all-reduces that the learner's made."""
        self.passes += 1
        inputs = inputs_of(100 * self.passes + dist.get_rank())
        with self.theirs.no_sync() if quietly else nullcontext():
            self.theirs(inputs).square().mean().backward()
        calls: list[str] = []
        with watching_calls(calls.append), self.ours.no_sync() if quietly else nullcontext():
            self.ours(inputs).square().mean().backward()
        return calls.count("all_reduce")

    def compare_and_clear(self, which: str) -> None:
        right = gradients(self.theirs)
        compare(
            gradients(self.bare),
            right,
            (right * dist.get_world_size(), "The gradients are sums. Divide by the world size."),
            otherwise=f"On {which}, the gradients after backward pass {self.passes} are not "
            "torch's. Is every one averaged, and back in its `.grad`, before backward() returns?",
        )
        self.bare.zero_grad()
        self.theirs.zero_grad()


def on_all_ranks(condition: bool) -> bool:
    """Ranks that left a stage at different points would hang, or blame each other."""
    verdict = torch.tensor(int(condition))
    dist.all_reduce(verdict, op=dist.ReduceOp.MIN)
    return bool(verdict)


def same_start(answer: Callable) -> None:
    for build in MODELS.values():
        pair = Pair(answer, build, 1)
        right = pair.theirs.module.state_dict()
        for name, tensor in pair.bare.state_dict().items():
            require(
                on_all_ranks(torch.equal(tensor, right[name])),
                f"Not every rank has rank 0's `{name}`. Frozen parameters and buffers count too.",
            )
        outputs = tensor_from(pair.ours(inputs_of(0)), "the module's outputs from forward")
        require(same(outputs, pair.bare(inputs_of(0))), "forward must return the module's outputs.")


def hooks(answer: Callable) -> None:
    for which, build in MODELS.items():
        pair = Pair(answer, build, 1)
        if not pair.backward() and build is odd_model:
            raise NotYet("backward() makes no all_reduce so far.")
        pair.compare_and_clear(which)
        pair.backward()
        pair.compare_and_clear(which)


def buckets(answer: Callable) -> None:
    if Pair(answer, odd_model, 3).backward() == 7:
        raise NotYet("Each parameter still has a message of its own.")
    branching = {"a model whose gradients come in another order on rank 1": TwoBranches}
    for which, build in (MODELS | branching).items():
        for bucket_size in (2, 3, 100):
            pair = Pair(answer, build, bucket_size)
            expected = math.ceil(pair.trainable / bucket_size)
            for _ in range(2):
                messages = pair.backward()
                require(
                    messages == expected,
                    f"On {which}, {pair.trainable} gradients in buckets of {bucket_size} make "
                    f"{expected} all-reduces. Yours made {messages}.",
                )
                pair.compare_and_clear(which)


def overlap(answer: Callable, marker: Path) -> None:
    """Rank 1 holds back until rank 0 is at its first layer, which rank 0 reaches only if it does
    not wait for the buckets that it has sent."""
    pair = Pair(answer, odd_model, 2)
    calls: list[str] = []
    sent_early = []

    def at_first_layer(_: torch.Tensor) -> None:
        sent_early.append("all_reduce" in calls)
        if dist.get_rank() == 0:
            marker.touch()

    def watch_first_layer(_layer: nn.Module, _inputs: tuple, outputs: torch.Tensor) -> None:
        outputs.register_hook(at_first_layer)

    pair.bare[0].register_forward_hook(watch_first_layer)
    loss = pair.ours(inputs_of(dist.get_rank())).square().mean()
    dist.barrier()
    deadline = time.monotonic() + SECONDS_TO_CATCH_UP
    while dist.get_rank() == 1 and not marker.exists() and time.monotonic() < deadline:
        time.sleep(0.005)
    went_on = dist.get_rank() != 1 or marker.exists()
    with watching_calls(calls.append):
        loss.backward()
    require(
        on_all_ranks(all(sent_early)),
        "Nothing was sent before the first layer's turn, so nothing overlaps. Put the last "
        "parameters in the first bucket, and send each bucket as soon as you can.",
    )
    require(
        on_all_ranks(went_on),
        "backward() stood still while a bucket was on its way, so nothing overlaps. Pass "
        "async_op=True, and wait only after the last gradient.",
    )


def no_sync(answer: Callable) -> None:
    for which, build in MODELS.items():
        pair = Pair(answer, build, 3)
        if not hasattr(pair.ours, "no_sync"):
            raise NotYet("The class has no no_sync so far.")
        for _ in range(2):
            quiet = pair.backward(quietly=True) + pair.backward(quietly=True)
            require(quiet == 0, f"{quiet} all-reduces were made under no_sync().")
            messages, expected = pair.backward(), math.ceil(pair.trainable / 3)
            require(
                messages == expected,
                f"The pass after no_sync() should make {expected} all-reduces. It made {messages}.",
            )
            pair.compare_and_clear(which)


@grader
def MyDDP(answer: Callable) -> str:
    def observe(_: World, marker: Path) -> str | None:
        stages: dict[str, list[Callable]] = {
            "the same start": [same_start],
            "hooks": [hooks],
            "buckets that overlap": [buckets, partial(overlap, marker=marker)],
            "no_sync": [no_sync],
        }
        for passed, (name, trials) in enumerate(stages.items()):
            heading = f"{passed} of {len(stages)} stages pass. Stage {passed + 1}, {name}:"
            try:
                for trial in trials:
                    trial(answer)
            except NotYet as missing:
                return f"{heading} {missing}"
            except Wrong as fault:
                raise Wrong(f"{heading} {fault}") from None
        return None

    with tempfile.TemporaryDirectory() as folder:
        unfinished = on_ranks(observe, Path(folder, "at the first layer"))[0]
    if unfinished:
        raise NotYet(unfinished)
    return "All four stages: torch's gradients, in as few messages, sent during backward()."
