"""Judges for lessons 11 to 13."""

from collections.abc import Callable
from typing import Any

import torch
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.parallel import DistributedDataParallel

from ddp_tutorial.notebook.exercises.judging import (
    RANKS,
    compare,
    gradients,
    inputs_of,
    judge,
    on_ranks,
    require,
    small_model,
)
from ddp_tutorial.world import World


@judge
def throughput(answer: Callable) -> str:
    seconds = [1.0, 4.0, 1.0]
    compare(
        on_ranks(lambda world: answer(100, seconds[world.rank])),
        [75] * 3,
        ([100, 25, 100], "Each rank reports its own speed, not the job's."),
        ([225] * 3, "You added up the ranks' speeds, but the quick ones wait for the slow one."),
        ([150] * 3, "You used the mean time. The job is done when its slowest rank is."),
        ([25] * 3, "The time is right, but those are one rank's samples."),
        ([50] * 3, "You added up the times, but the ranks work side by side."),
        otherwise="Three ranks did 100 samples each, in 1, 4 and 1 seconds. You said {got}.",
    )
    return "All the samples, over the slowest rank's time."


def one_process_gradient(inputs: list[torch.Tensor]) -> torch.Tensor:
    model = small_model()
    model(torch.cat(inputs)).square().mean().backward()
    return gradients(model)


@judge
def accumulate_quietly(answer: Callable) -> str:
    def observe(world: World) -> tuple:
        model, messages = DistributedDataParallel(small_model()), []

        def count(group, bucket):  # type: ignore[no-untyped-def]  # DDP refuses other annotations.
            messages.append(bucket.index())
            return allreduce_hook(group, bucket)

        model.register_comm_hook(None, count)
        answer(model, list(inputs_of(world.rank, 8).chunk(4)))
        return len(messages), gradients(model)

    messages, gradient = on_ranks(observe)[0]
    right = one_process_gradient([inputs_of(rank, 8) for rank in range(RANKS)])
    require(messages > 0, "Nothing was all-reduced. The last piece must be outside no_sync().")
    require(messages == 1, f"{messages} all-reduces. Both forward and backward go in no_sync().")
    compare(
        gradient,
        right,
        (4 * right, "The gradient is 4 times too large: backward() adds, so divide each loss."),
        otherwise="One all-reduce, but not the whole batch's gradient. Does it come last?",
    )
    return "The whole batch's gradient, for one all-reduce."


@judge
def replicas_agree(answer: Callable) -> str:
    def observe(world: World) -> list[bool]:
        model: Any = small_model()
        when_equal = bool(answer(model))
        model[2].bias.data[1] += 0.01 * (world.rank == 2)
        # The second call shows whether the first one wiped out the difference.
        return [when_equal, bool(answer(model)), bool(answer(model))]

    equal, unequal, again = zip(*on_ranks(observe))
    require(all(equal), "The replicas were equal, and you said that they differ.")
    require(not all(unequal), "Rank 2's very last weight differed, and nobody noticed.")
    require(not any(unequal), f"The ranks said {unequal}. All must know, or they will part ways.")
    require(not any(again), "Your check overwrote the weights. Work on a copy.")
    return "Worth calling every thousand steps in a real job."


@judge
def loss_for_backward(answer: Callable) -> str:
    inputs = [inputs_of(rank, count) for rank, count in enumerate((1, 4, 7))]

    def observe(world: World) -> torch.Tensor:
        model = DistributedDataParallel(small_model())
        answer(model(inputs[world.rank]).square().mean(dim=1)).backward()
        return gradients(model)

    right = one_process_gradient(inputs)
    of_means = torch.stack([one_process_gradient([own]) for own in inputs]).mean(dim=0)
    compare(
        on_ranks(observe)[0],
        right,
        (of_means, "Still a mean of means: rank 0's one token counts as much as rank 2's seven."),
        (right / RANKS, "Too small by the world size: DDP will divide by that as well."),
        (right * 4, "That is a sum over tokens. Divide by the number of tokens on all ranks."),
        otherwise="The gradient is not that of the mean over all 12 tokens.",
    )
    return "Every token has the same say, whichever rank it is on."


@judge
def my_slice_of_the_mean(answer: Callable) -> str:
    held = [torch.arange(6.0) * (rank + 1) ** 2 for rank in range(RANKS)]
    mean = torch.stack(held).mean(dim=0)
    compare(
        on_ranks(lambda world: answer(held[world.rank])),
        mean.chunk(RANKS),
        ((mean * RANKS).chunk(RANKS), "Those are slices of the sum. Divide by the world size."),
        ([mean] * RANKS, "Every rank has the whole mean, so nothing was saved. Keep one slice."),
        ([own.chunk(RANKS)[n] for n, own in enumerate(held)], "No rank heard from the others."),
        otherwise="Rank r should hold the r-th third of the mean, but the ranks hold {got}.",
    )
    return "That is what FSDP2 does after each block's backward pass."


@judge
def whole_from_slices(answer: Callable) -> str:
    slices = torch.arange(6.0).chunk(RANKS)
    compare(
        on_ranks(lambda world: answer(slices[world.rank].clone())),
        [torch.arange(6.0)] * RANKS,
        ([torch.tensor([6.0, 9.0])] * RANKS, "You added the slices up. Lay them side by side."),
        ([torch.stack(slices)] * RANKS, "The right numbers, in rows. Join them end to end."),
        ([slices[-1].repeat(RANKS)] * RANKS, "Your list holds one buffer three times over."),
        otherwise="Every rank should hold 0 to 5, but the ranks hold {got}.",
    )
    return "That is what FSDP2 does before each block runs."
