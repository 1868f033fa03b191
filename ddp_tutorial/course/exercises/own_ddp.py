"""The grader of lesson 11's MyDDP. It compares the class with torch's DDP, in four stages."""

import copy
import math
import tempfile
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from ddp_tutorial.course.exercises.grading import (
    RANKS,
    NotYet,
    Wrong,
    compare,
    grader,
    gradients,
    is_close,
    on_ranks,
    random_batch,
    require,
    trace_dist_calls,
)
from ddp_tutorial.course.exercises.results import tensor_from
from ddp_tutorial.world import World

# In seconds. The backward pass takes a millisecond, but the machine may be very busy.
OVERLAP_TIMEOUT = 4


def plain_model() -> nn.Module:
    """It has seven parameters, a prime number, so that the last bucket is rarely full."""
    return nn.Sequential(
        nn.Linear(4, 4),
        nn.Tanh(),
        nn.Linear(4, 4),
        nn.Tanh(),
        nn.Linear(4, 4, bias=False),
        nn.Linear(4, 2),
    )


def frozen_model() -> nn.Module:
    model: Any = plain_model()
    model[2].requires_grad_(False)
    model.register_buffer("statistics", torch.randn(3))
    return model


def tied_model() -> nn.Module:
    model: Any = plain_model()
    model[4].weight = model[0].weight
    return model


class TwoBranches(nn.Module):
    """Rank 1 runs the branches in reverse, so its gradients become ready in a different order."""

    def __init__(self) -> None:
        super().__init__()
        self.branches = nn.ModuleList([nn.Linear(4, 4), nn.Linear(4, 4)])

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        order = (1, 0) if dist.get_rank() == 1 else (0, 1)
        outputs = {index: self.branches[index](inputs) for index in order}
        return outputs[0] + 3 * outputs[1].tanh()


MODELS = {
    "a model with seven parameters": plain_model,
    "a model with a frozen layer": frozen_model,
    "a model with tied weights": tied_model,
}


class Comparison:
    """The learner's wrapper and torch's DDP, on two copies of a model that differs by rank."""

    def __init__(self, answer: Callable, build_model: Callable, bucket_size: int) -> None:
        torch.manual_seed(dist.get_rank())
        self.module = build_model()
        self.torch_ddp = DistributedDataParallel(copy.deepcopy(self.module))
        self.my_ddp = answer(self.module, bucket_size)
        if not isinstance(self.my_ddp, nn.Module):
            raise Wrong("MyDDP(module, bucket_size) must be an nn.Module.")
        self.num_gradients = sum(parameter.requires_grad for parameter in self.module.parameters())
        self.num_buckets = math.ceil(self.num_gradients / bucket_size)
        self.num_passes = 0

    def backward(self, sync: bool = True) -> int:
        """Run a forward and backward pass through both, and count the learner's all-reduces."""
        self.num_passes += 1
        inputs = random_batch(100 * self.num_passes + dist.get_rank())
        with nullcontext() if sync else self.torch_ddp.no_sync():
            self.torch_ddp(inputs).square().mean().backward()
        calls: list[str] = []
        context = nullcontext() if sync else self.my_ddp.no_sync()
        require(
            isinstance(context, AbstractContextManager),
            "no_sync() must return something that a `with` statement can use. Write it with "
            "`yield`, and decorate it with @contextlib.contextmanager.",
        )
        with trace_dist_calls(calls.append), context:
            self.my_ddp(inputs).square().mean().backward()
        return calls.count("all_reduce")

    def compare_and_zero_grad(self, description: str) -> None:
        expected = gradients(self.torch_ddp)
        world_size = dist.get_world_size()
        advice = (
            "Is every gradient averaged, and copied back into its `.grad`, before backward() "
            "returns?"
        )
        if isinstance(self.module, TwoBranches):
            advice = (
                "All-reduces are matched by their order. So fix each bucket's parameters in "
                "advance, and hold a full bucket back until all the earlier ones have been sent."
            )
        compare(
            gradients(self.module),
            expected,
            (
                expected * world_size,
                "The gradients are summed, not averaged. Divide by the world size.",
            ),
            *[
                (
                    expected * world_size / divisor,
                    f"You divide the gradients by {divisor}, but this check ran on {world_size} "
                    "ranks. Use dist.get_world_size().",
                )
                for divisor in (2, RANKS)
            ],
            otherwise=f"On {description}, the gradients after backward pass {self.num_passes} "
            f"differ from those of torch's DDP. {advice}",
        )
        self.module.zero_grad()
        self.torch_ddp.zero_grad()


def true_on_all_ranks(condition: bool) -> bool:
    """Lets all ranks fail together. If only one raised, the others would hang or lose a peer."""
    flag = torch.tensor(int(condition))
    dist.all_reduce(flag, op=dist.ReduceOp.MIN)
    return bool(flag)


def check_initial_broadcast(answer: Callable) -> None:
    for build_model in MODELS.values():
        comparison = Comparison(answer, build_model, bucket_size=1)
        require(
            getattr(comparison.my_ddp, "module", None) is comparison.module,
            "Store `module` as `self.module`. That is where scripts look for the unwrapped model, "
            "for example to save it.",
        )
        expected = comparison.torch_ddp.module.state_dict()
        for name, tensor in comparison.module.state_dict().items():
            require(
                true_on_all_ranks(torch.equal(tensor, expected[name])),
                f"Not every rank has rank 0's `{name}`. Broadcast every parameter, frozen or not, "
                "and every buffer.",
            )
        inputs = random_batch(0)
        outputs = tensor_from(comparison.my_ddp(inputs), "the module's outputs from forward")
        require(
            is_close(outputs, comparison.module(random_batch(0))),
            "forward must return the wrapped module's outputs.",
        )


def check_hooks(answer: Callable) -> None:
    for description, build_model in MODELS.items():
        comparison = Comparison(answer, build_model, bucket_size=1)
        all_reduces = comparison.backward()
        if all_reduces == 0 and build_model is plain_model:
            raise NotYet("backward() does not call all_reduce yet.")
        comparison.compare_and_zero_grad(description)
        comparison.backward()
        comparison.compare_and_zero_grad(description)


def check_buckets(answer: Callable) -> None:
    comparison = Comparison(answer, plain_model, bucket_size=3)
    if comparison.backward() == comparison.num_gradients:
        raise NotYet("Each gradient still has an all-reduce of its own.")
    branching = {"a model whose gradients arrive in a different order on rank 1": TwoBranches}
    for description, build_model in (MODELS | branching).items():
        for bucket_size in (2, 3, 100):
            comparison = Comparison(answer, build_model, bucket_size)
            for _ in range(2):
                all_reduces = comparison.backward()
                require(
                    all_reduces == comparison.num_buckets,
                    f"On {description}, {comparison.num_gradients} gradients in buckets of "
                    f"{bucket_size} need {comparison.num_buckets} all-reduces. "
                    f"Your class made {all_reduces}.",
                )
                comparison.compare_and_zero_grad(description)


def check_overlap(answer: Callable, marker: Path) -> None:
    """Check that communication overlaps with the backward pass, without timing either.

    Rank 1 starts its backward pass only when rank 0's has reached the first layer. Rank 0 gets
    there only if it does not wait for the all-reduces that it has started.
    """
    comparison = Comparison(answer, plain_model, bucket_size=2)
    calls: list[str] = []
    started_early = []

    def on_first_layer_backward(_: torch.Tensor) -> None:
        started_early.append("all_reduce" in calls)
        if dist.get_rank() == 0:
            marker.touch()

    def add_backward_hook(_layer: nn.Module, _inputs: tuple, outputs: torch.Tensor) -> None:
        outputs.register_hook(on_first_layer_backward)

    comparison.module[0].register_forward_hook(add_backward_hook)
    loss = comparison.my_ddp(random_batch(dist.get_rank())).square().mean()
    dist.barrier()
    deadline = time.monotonic() + OVERLAP_TIMEOUT
    while dist.get_rank() == 1 and not marker.exists() and time.monotonic() < deadline:
        time.sleep(0.005)
    did_not_block = dist.get_rank() != 1 or marker.exists()
    with trace_dist_calls(calls.append):
        loss.backward()
    require(
        true_on_all_ranks(all(started_early)),
        "No all-reduce had started when backward() reached the first layer, so nothing overlaps. "
        "Put the last parameters in the first bucket, and start each bucket as soon as it is full.",
    )
    require(
        true_on_all_ranks(did_not_block),
        "backward() blocked while a bucket was being all-reduced, so nothing overlaps. Pass "
        "async_op=True, and wait only after the last gradient is ready.",
    )


def check_no_sync(answer: Callable) -> None:
    for description, build_model in MODELS.items():
        comparison = Comparison(answer, build_model, bucket_size=3)
        if not hasattr(comparison.my_ddp, "no_sync"):
            raise NotYet("The class has no no_sync method yet.")
        for _ in range(2):
            all_reduces = comparison.backward(sync=False) + comparison.backward(sync=False)
            require(all_reduces == 0, f"{all_reduces} all-reduces were made under no_sync().")
            all_reduces = comparison.backward()
            require(
                all_reduces == comparison.num_buckets,
                f"The backward pass after no_sync() should make {comparison.num_buckets} "
                f"all-reduces. It made {all_reduces}.",
            )
            comparison.compare_and_zero_grad(description)


@grader
def MyDDP(answer: Callable) -> str:
    def run(_: World, checks: list[Callable]) -> None:
        for check in checks:
            check(answer)

    with tempfile.TemporaryDirectory() as folder:
        marker = Path(folder, "reached_first_layer")
        stages: dict[str, list[Callable]] = {
            "same initial weights": [check_initial_broadcast],
            "gradient hooks": [check_hooks],
            "buckets and overlap": [check_buckets, partial(check_overlap, marker=marker)],
            "no_sync": [check_no_sync],
        }
        # Each stage starts its own ranks, so that a crash or a hang also names its stage.
        for passed, (name, checks) in enumerate(stages.items()):
            heading = f"{passed} of {len(stages)} stages pass. Stage {passed + 1}, {name}:"
            try:
                on_ranks(run, checks)
                if check_hooks in checks:  # This is where a hard-coded world size shows.
                    on_ranks(run, checks, ranks=2)
            except NotYet as missing:
                raise NotYet(f"{heading} {missing}") from None
            except Wrong as wrong:
                raise Wrong(f"{heading} {wrong}") from None
    return (
        "All four stages pass. Your gradients match those of torch's DDP, and are all-reduced in "
        "buckets while backward() runs."
    )
