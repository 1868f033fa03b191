"""Judges for lessons 03 and 04: the same gradient on every rank, from different samples."""

from collections.abc import Callable
from functools import partial
from itertools import chain, combinations
from typing import Any

import torch
from torch.utils.data import DataLoader, DistributedSampler

from ddp_tutorial.course.exercises.grading import (
    RANKS,
    Wrong,
    compare,
    grader,
    gradients,
    inputs_of,
    on_ranks,
    require,
    small_model,
    weights,
)
from ddp_tutorial.course.exercises.results import items_from, numbers_from, prediction_from
from ddp_tutorial.launching.reports import RankError
from ddp_tutorial.world import World

Shares = list[list[float]]  # One epoch's samples: a list for each rank.


@grader
def average_gradients(answer: Callable) -> str:
    def observe(world: World, hidden_layers: int, freeze: bool) -> tuple:
        model = small_model(hidden_layers)
        if freeze:
            model[2].requires_grad_(False)  # In the middle, so that `break` for `continue` shows.
        model(inputs_of(world.rank)).square().sum().backward()
        old_weights, before = weights(model), gradients(model)
        answer(model)
        require(
            torch.equal(weights(model), old_weights),
            "You changed the weights. Average `parameter.grad`, not `parameter`.",
        )
        untrained = [parameter for parameter in model.parameters() if not parameter.requires_grad]
        require(
            all(parameter.grad is None for parameter in untrained),
            "You gave a frozen parameter a gradient, so weight decay would move it. Skip it.",
        )
        return before, gradients(model)

    examine_averages(on_ranks(partial(observe, hidden_layers=1, freeze=False)))
    examine_averages(on_ranks(partial(observe, hidden_layers=2, freeze=False), ranks=2))
    frozen = "Right, until a layer is frozen. Its `grad` is None: skip it, and go on to the next."
    try:
        with_a_frozen_layer = on_ranks(partial(observe, hidden_layers=2, freeze=True), ranks=2)
    except RankError as error:
        raise Wrong(f"{frozen} Your code raised {error.summary}") from None
    examine_averages(with_a_frozen_layer, otherwise=frozen)
    return "Every rank holds the mean of all the ranks' gradients."


def examine_averages(
    ranks: list[tuple],
    otherwise: str = "Not every gradient is the mean. Does every rank get it, for every parameter?",
) -> None:
    size = len(ranks)
    before = torch.stack([own for own, _ in ranks])
    after = torch.stack([own for _, own in ranks])
    total = before.sum(dim=0).expand_as(before)
    compare(
        after,
        total / size,
        (total, f"Your gradients are {size} times too large: summed, not averaged."),
        (total / 2, f"You divide by 2, but this job has {size} ranks. Ask for the size."),
        (total / 3, f"You divide by 3, but this job has {size} ranks. Ask for the size."),
        (total / size**2, f"Your gradients are {size} times too small: you divided twice."),
        (before, "The gradients did not change. Leave the mean in `parameter.grad` itself."),
        (before / size, "Each rank divided its own gradient, but the ranks never added them up."),
        (before[0].expand_as(before), "All have rank 0's gradient: the others' data is ignored."),
        otherwise=otherwise,
    )


def require_split(shares: Shares, samples: range) -> None:
    size, count = len(shares), len(samples)
    for sample in chain(*shares):
        require(
            sample in samples,
            f"{sample} is not one of the samples, which are {samples[0]} to {samples[-1]}.",
        )
    lengths = [len(share) for share in shares]
    require(lengths != [count] * size, "Every rank has all the samples: the data is not split.")
    require(
        lengths == [count // size] * size,
        f"Of {count} samples, {size} ranks should get {count // size} each, but they got "
        f"{lengths}. Does your split follow the world size and the number of samples?",
    )
    require(shares[0] != shares[1], "Ranks 0 and 1 have the same share. Let the rank choose it.")
    require(
        sorted(chain(*shares)) == list(samples),
        "Some samples appear twice, or never. All ranks must shuffle in the same way, then deal.",
    )


def require_new_orders(epochs: list[Shares], advice: str) -> None:
    for first, second in combinations(range(len(epochs)), 2):
        require(
            epochs[first] != epochs[second],
            f"Epochs {first} and {second} have the same order. {advice}",
        )


@grader
def my_samples(answer: Callable) -> str:
    def observe(_: World, count: int) -> list[list[float]]:
        wanted = "this rank's sample numbers, in a list or a tensor"
        return [numbers_from(answer(count, epoch), wanted) for epoch in range(3)]

    for size, count in ((RANKS, 60), (2, 22)):
        epochs = [list(shares) for shares in zip(*on_ranks(observe, count, ranks=size))]
        for shares in epochs:
            require_split(shares, range(count))
        require_new_orders(epochs, "Let the epoch into the seed.")
    return "Every sample once, in equal shares, in a new order. You have written a sampler."


@grader
def batches_for(answer: Callable) -> str:
    def observe(_: World, samples: range, global_batch: int, epochs: int) -> list[list[float]]:
        wanted = "or yield this rank's batches, one after another"
        batches = items_from(answer(torch.tensor(samples), global_batch, epochs), wanted)
        return [numbers_from(batch, wanted) for batch in batches]

    # The samples do not start at 0, so that their places in the data set cannot pass for them.
    for size, samples, global_batch, epochs in (
        (RANKS, range(100, 160), 12, 2),
        (2, range(100, 140), 10, 3),
    ):
        ranks = on_ranks(observe, samples, global_batch, epochs, ranks=size)
        for batches in ranks:
            examine_batches(batches, size, len(samples), global_batch, epochs)
        steps = len(samples) // global_batch
        orders = [
            [list(chain(*batches[epoch * steps : (epoch + 1) * steps])) for batches in ranks]
            for epoch in range(epochs)
        ]
        for shares in orders:
            require_split(shares, samples)
        require(
            any(share != sorted(share) for share in chain(*orders)),
            "The samples are never shuffled. A sampler with shuffle=False ignores set_epoch.",
        )
        require_new_orders(orders, "The sampler needs set_epoch(epoch) before each one.")
    return "Split, reshuffled, and with the same global batch on any number of ranks."


def examine_batches(batches: list, size: int, count: int, global_batch: int, epochs: int) -> None:
    require(batches, "Your function gave no batches. Yield each one that the loader gives.")
    require(
        sum(map(len, batches)) != count * epochs,
        "Every rank reads all the samples: the data is not split. Does the loader have a sampler?",
    )
    taken = len(batches[0])
    require(
        taken * size == global_batch,
        f"Each of {size} ranks takes {taken} samples, so the global batch is {taken * size}, "
        f"not {global_batch}.",
    )
    steps = epochs * count // global_batch
    require(
        [len(batch) for batch in batches] == [taken] * steps,
        f"{epochs} epochs of {count} samples are {steps} steps, each with {taken} samples a rank. "
        f"You gave {len(batches)} batches, with {sum(map(len, batches))} samples in all.",
    )


@grader
def steps_on_four_ranks(answer: Any) -> str:
    data: Any = range(1003)
    sampler: Any = DistributedSampler(data, num_replicas=4, rank=0)
    compare(
        prediction_from(answer),
        len(DataLoader(data, batch_size=50, sampler=sampler)),
        (21, "That is one process's epoch. Each of the four ranks reads only its share."),
        (24, "That counts every rank's batches. The four ranks take each step together."),
        (5, "Close. Each rank gets 251 samples, and the loader does not drop the last one."),
        otherwise=f"A real loader on four ranks takes another number of steps than {answer}.",
    )
    return "251 samples each: five full batches, and a batch of one."
