"""Judges for lessons 01 to 05."""

import os
from collections.abc import Callable
from itertools import chain
from typing import Any

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler

from ddp_tutorial.notebook.exercises.judging import (
    PATIENCE,
    RANKS,
    compare,
    gradients,
    inputs_of,
    judge,
    on_ranks,
    require,
    same,
    small_model,
    weights,
)
from ddp_tutorial.notebook.launcher import launch
from ddp_tutorial.world import World


@judge
def one_step(answer: Callable) -> str:
    def observe(_: World) -> tuple:
        model, images, labels = small_model(), inputs_of(0), torch.tensor([0, 1, 1, 0, 1])
        torch.nn.functional.cross_entropy(model(images), labels).backward()  # An earlier step's.
        before, gradient = weights(model), gradients(model)
        answer(model, torch.optim.SGD(model.parameters(), lr=1), images, labels)
        return before - weights(model), gradient

    ((moved, gradient),) = on_ranks(observe, 1)
    compare(
        moved,
        gradient,
        (2 * gradient, "The step is twice too long: the last step's gradient was never cleared."),
        (5 * gradient, "The step is 5 times too long for 5 samples: a sum, where a mean belongs."),
        (0 * gradient, "The weights did not move. Is step() missing, or zero_grad() too late?"),
        otherwise="The weights moved, but not down the gradient of the cross-entropy.",
    )
    return "The weights moved by exactly the learning rate times the gradient."


@judge
def steps_in_an_epoch(answer: Any) -> str:
    data: Any = range(1000)
    (steps,) = on_ranks(lambda _: len(list(DataLoader(data, 64))), 1)
    compare(
        answer,
        steps,
        (15, "That leaves 40 samples unused. A loader drops them only with drop_last=True."),
        (15.625, "There is no such thing as part of a step. What becomes of the last 40 samples?"),
        otherwise="A real loader took another number of steps than {got}.",
    )
    return "Fifteen full batches, and a short one of 40."


@judge
def global_mean(answer: Callable) -> str:
    values = [[9.0], [1.0, 3.0], [0.0, 1.0, 4.0]]
    compare(
        on_ranks(lambda world: answer(torch.tensor(values[world.rank]))),
        [3] * 3,
        ([38 / 9] * 3, "That is the mean of the ranks' means, but their counts differ."),
        ([9, 2, 5 / 3], "Each rank returned the mean of its own values only."),
        ([18, 9, 6], "The sum is over all ranks, but the count is each rank's own."),
        ([6] * 3, "You divided by the number of ranks, not by the number of values."),
        otherwise="The values 9 | 1, 3 | 0, 1, 4 have the mean 3, but the ranks returned {got}.",
    )
    return "Sums and counts can be all-reduced. Means cannot."


@judge
def swap(answer: Callable) -> str:
    compare(
        on_ranks(lambda world: answer(torch.full((3,), world.rank + 1.0)), 2),
        [[2] * 3, [1] * 3],
        ([[1] * 3, [2] * 3], "Each rank returned its own tensor, not the one that it received."),
        ([[3] * 3] * 2, "Both ranks have the sum. Each should have the other's tensor."),
        otherwise="The ranks held 1s and 2s, and returned {got}.",
    )
    return "One of the two calls no longer waits, so the circle is broken."


@judge
def average_gradients(answer: Callable) -> str:
    def observe(world: World) -> tuple:
        model = small_model()
        model(inputs_of(world.rank)).square().sum().backward()
        before = gradients(model)
        answer(model)
        return before, gradients(model), same(weights(model), weights(small_model()))

    befores, afters, kept = zip(*on_ranks(observe))
    before, after = torch.stack(befores), torch.stack(afters)
    mean = before.mean(dim=0).expand_as(before)
    require(all(kept), "You changed the weights. Average `parameter.grad`, not `parameter`.")
    compare(
        after,
        mean,
        (mean * RANKS, f"Your gradients are {RANKS} times too large: summed, not averaged."),
        (mean * RANKS / 2, f"You divide by 2, but this job has {RANKS} ranks. Ask for the size."),
        (mean / RANKS, f"Your gradients are {RANKS} times too small: you divided twice."),
        (before, "The gradients did not change. `all_reduce` works in place on `parameter.grad`."),
        (before / RANKS, "Each rank divided its own gradient, but the ranks never added them up."),
        (before[0].expand_as(before), "All have rank 0's gradient: the others' data is ignored."),
        otherwise="Not every gradient is the mean. Does every rank get it, for every parameter?",
    )
    return f"All {RANKS} ranks hold the mean of the {RANKS} gradients."


def require_split(hands: list[list[int]], count: int) -> None:
    require(hands[0] != hands[1], "All ranks have the same samples: the data is not split.")
    require(
        sorted(sum(hands, [])) == list(range(count)),
        "Some samples appear twice, or never. All ranks must shuffle in the same way, then deal.",
    )


@judge
def my_samples(answer: Callable) -> str:
    def observe(_: World) -> list[list[int]]:
        return [[int(sample) for sample in answer(60, epoch)] for epoch in (0, 1)]

    first, second = map(list, zip(*on_ranks(observe)))
    for hands in (first, second):
        require_split(hands, 60)
    require(len(set(map(len, first))) == 1, "The ranks' shares are not of one size.")
    require(first != second, "Both epochs have the same order. Let the epoch into the seed.")
    return "Every sample once, in equal shares, in a new order. You have written a sampler."


@judge
def batches_for(answer: Callable) -> str:
    def observe(_: World) -> list[list[int]]:
        torch.manual_seed(0)
        return [batch.tolist() for batch in answer(range(60), 12, 2)]

    ranks = on_ranks(observe)
    half = len(ranks[0]) // 2
    first = [list(chain(*batches[:half])) for batches in ranks]
    second = [list(chain(*batches[half:])) for batches in ranks]
    require_split(first, 60)
    require(first != second, "Both epochs have the same order: the sampler needs set_epoch.")
    size = len(ranks[0][0])
    require(
        size == 4, f"Each rank takes {size} samples, so the global batch is {size * RANKS}, not 12."
    )
    return "Split, reshuffled, and with the same global batch on any number of ranks."


@judge
def steps_on_four_ranks(answer: Any) -> str:
    def observe(_: World) -> int:
        data: Any = range(1003)
        return sum(1 for _ in DataLoader(data, 50, sampler=DistributedSampler(data)))

    compare(
        answer,
        on_ranks(observe, 4)[0],
        (21, "That is one process's epoch. Each of the four ranks reads only its share."),
        (5, "Close. Each rank gets 251 samples, and the loader does not drop the last one."),
        otherwise="Four real ranks took another number of steps than {got}.",
    )
    return "251 samples each: five full batches, and a batch of one."


@judge
def my_duties(answer: Callable) -> str:
    def observe(world: World) -> Any:
        place = {"LOCAL_RANK": world.rank % 2, "GROUP_RANK": world.rank // 2, "LOCAL_WORLD_SIZE": 2}
        os.environ.update({name: str(value) for name, value in place.items()})
        gpu, saves = answer()
        return gpu, saves

    gpus, savers = zip(*on_ranks(observe, 4))
    compare(
        gpus,
        [0, 1, 0, 1],
        ([0, 1, 2, 3], "Ranks 2 and 3 ask for GPUs 2 and 3, on a node that has only 0 and 1."),
        otherwise="The four ranks chose the GPUs {got}. Each needs its own, as an int.",
    )
    compare(
        savers,
        [True, False, False, False],
        ([True, False, True, False], "One rank on every node saves, all to the same file."),
        otherwise="Rank 0 alone should save, but the ranks said {got}. Variables are text.",
    )
    return "The local rank picks the GPU, and the rank picks who saves."


@judge
def rank_variables(answer: Callable) -> str:
    def ask() -> tuple:
        variables = answer(*divmod(int(os.environ["RANK"]), 2), 3, 2)
        return tuple(int(variables[name]) for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK"))

    def join(ranks: tuple) -> None:
        dist.init_process_group("gloo", rank=ranks[int(os.environ["RANK"])], world_size=6)
        dist.barrier()

    ranks, sizes, local_ranks = zip(*launch(ask, nprocs=6, timeout=PATIENCE))
    compare(
        sizes,
        [6] * 6,
        ([3] * 6, "WORLD_SIZE counts ranks, not nodes."),
        ([2] * 6, "WORLD_SIZE counts the ranks of all nodes, not of one."),
        otherwise="Three nodes of two ranks gave the world sizes {got}.",
    )
    require(
        sorted(ranks) == list(range(6)), f"The ranks are {ranks}. They must be 0 to 5, once each."
    )
    compare(local_ranks, [0, 1] * 3, otherwise="The local ranks are {got}.")
    launch(join, ranks, nprocs=6, timeout=60)
    return "Six processes formed a group with your numbers."
