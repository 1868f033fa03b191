"""Graders for lessons 03 and 04: averaging the gradients, and splitting the data."""

import time
from collections.abc import Callable
from functools import partial
from itertools import chain, combinations
from typing import Any

import torch
from torch.utils.data import DataLoader, DistributedSampler

from ddp_tutorial.course.exercises.grading import (
    RANKS,
    Crashed,
    Wrong,
    compare,
    grader,
    gradients,
    on_ranks,
    random_batch,
    require,
    simulate_hash_randomization,
    small_model,
    weights,
)
from ddp_tutorial.course.exercises.results import items_from, numbers_from, prediction_from
from ddp_tutorial.world import World

Split = list[list[float]]  # One epoch's samples, as a list for each rank.


@grader
def average_gradients(answer: Callable) -> str:
    def run(world: World, hidden_layers: int, freeze: bool) -> tuple:
        model = small_model(hidden_layers)
        if freeze:
            # Freezing a middle layer exposes a `break` that should be a `continue`.
            model[2].requires_grad_(False)
        model(random_batch(world.rank)).square().sum().backward()
        weights_before = weights(model)
        gradients_before = gradients(model)
        answer(model)
        require(
            torch.equal(weights(model), weights_before),
            "You changed the weights. Average `parameter.grad`, not `parameter`.",
        )
        require(
            any(parameter.grad is not None for parameter in model.parameters()),
            "Every `grad` is now None. all_reduce works in place and returns None, so do not "
            "assign its result.",
        )
        frozen = [parameter for parameter in model.parameters() if not parameter.requires_grad]
        require(
            all(parameter.grad is None for parameter in frozen),
            "You gave a frozen parameter a gradient, so weight decay would change it. Skip it.",
        )
        return gradients_before, gradients(model)

    require_averaged(on_ranks(partial(run, hidden_layers=1, freeze=False)))
    require_averaged(on_ranks(partial(run, hidden_layers=2, freeze=False), ranks=2))
    frozen_feedback = (
        "That works until a layer is frozen. A frozen parameter's `grad` is None: skip it, and "
        "continue with the next."
    )
    try:
        with_frozen_layer = on_ranks(partial(run, hidden_layers=2, freeze=True), ranks=2)
    except Crashed as error:
        raise Wrong(f"{frozen_feedback} Your code raised {error.summary}") from None
    require_averaged(with_frozen_layer, otherwise=frozen_feedback)
    return "Every rank holds the mean of all the ranks' gradients."


def require_averaged(
    results: list[tuple],
    otherwise: str = "Some gradient is not the mean. Does every rank get it, for every parameter?",
) -> None:
    """`results` holds each rank's gradients before and after the answer ran."""
    world_size = len(results)
    before = torch.stack([local for local, _ in results])
    after = torch.stack([local for _, local in results])
    total = before.sum(dim=0).expand_as(before)
    use_world_size = f"but this job has {world_size} ranks. Use dist.get_world_size()."
    compare(
        after,
        total / world_size,
        (total, f"Your gradients are {world_size} times too large: they are summed, not averaged."),
        (total / 2, f"You divide by 2, {use_world_size}"),
        (total / 3, f"You divide by 3, {use_world_size}"),
        (
            total / world_size**2,
            f"Your gradients are {world_size} times too small: you divided twice.",
        ),
        (before, "The gradients did not change. Store the mean in `parameter.grad` itself."),
        (
            before / world_size,
            "Each rank divided its own gradient, but the ranks never added them up.",
        ),
        (
            before[0].expand_as(before),
            "Every rank has rank 0's gradient, so the other ranks' data is ignored.",
        ),
        otherwise=otherwise,
    )


def require_split(split: Split, samples: range) -> None:
    world_size = len(split)
    count = len(samples)
    for sample in chain(*split):
        require(
            sample in samples,
            f"{sample} is not one of the samples, which are {samples[0]} to {samples[-1]}.",
        )
    lengths = [len(local) for local in split]
    require(
        lengths != [count] * world_size, "Every rank has all the samples: the data is not split."
    )
    require(
        lengths == [count // world_size] * world_size,
        f"Of {count} samples, {world_size} ranks should get {count // world_size} each, but they "
        f"got {lengths}. Does your split use the world size and the number of samples?",
    )
    require(
        split[0] != split[1],
        "Ranks 0 and 1 have the same samples. Use the rank to choose which ones to take.",
    )
    require(
        sorted(chain(*split)) == list(samples),
        "Some samples appear twice, or never. All ranks must shuffle with the same seed, and then "
        "each takes its own part of that order. The clock and the hash() of a string differ "
        "between ranks, so they cannot be the seed.",
    )


def require_reshuffled(epochs: list[Split], advice: str) -> None:
    for first, second in combinations(range(len(epochs)), 2):
        require(
            epochs[first] != epochs[second],
            f"Epochs {first} and {second} have the same order. {advice}",
        )


@grader
def my_samples(answer: Callable) -> str:
    def indices(count: int, epoch: int) -> list[float]:
        wanted = "this rank's sample indices, in one flat list or tensor"
        return numbers_from(answer(count, epoch), wanted)

    def run(world: World, count: int) -> list[list[float]]:
        simulate_hash_randomization(answer, world.rank)
        return [indices(count, epoch) for epoch in range(3)]

    def is_repeatable(_: World) -> bool:
        first = indices(22, epoch=1)
        time.sleep(1)  # Ranks that start together would agree on a seed from the clock's seconds.
        return indices(22, epoch=1) == first

    for world_size, count in ((RANKS, 60), (2, 22)):
        by_rank = on_ranks(run, count, ranks=world_size)
        epochs = [list(split) for split in zip(*by_rank)]
        for split in epochs:
            require_split(split, range(count))
        require_reshuffled(epochs, "Make the seed depend on the epoch.")
        for rank, by_epoch in enumerate(by_rank):
            require(
                any(set(later) != set(by_epoch[0]) for later in by_epoch[1:]),
                f"Rank {rank} gets the same samples in every epoch, only in a new order. Shuffle "
                "all the indices first, and then take this rank's part.",
            )
    require(
        all(on_ranks(is_repeatable, ranks=2)),
        "Asking for epoch 1 twice gave two different results, so a run could not be repeated. "
        "Seed the shuffle from the epoch, and not from the clock or from an earlier call.",
    )
    return (
        "Each epoch has every sample once, split evenly and in a new order. You have written a "
        "distributed sampler."
    )


@grader
def batches_for(answer: Callable) -> str:
    def run(_: World, samples: range, global_batch: int, epochs: int) -> list[list[float]]:
        wanted = "or yield this rank's batches, one after another"
        batches = items_from(answer(torch.tensor(samples), global_batch, epochs), wanted)
        return [numbers_from(batch, wanted) for batch in batches]

    # The samples start at 100, to expose an answer that yields indices instead of samples.
    for world_size, samples, global_batch, epochs in (
        (RANKS, range(100, 160), 12, 2),
        (2, range(100, 140), 10, 3),
    ):
        by_rank = on_ranks(run, samples, global_batch, epochs, ranks=world_size)
        for batches in by_rank:
            require_batch_sizes(batches, world_size, len(samples), global_batch, epochs)
        steps = len(samples) // global_batch
        splits = [
            [list(chain(*batches[epoch * steps : (epoch + 1) * steps])) for batches in by_rank]
            for epoch in range(epochs)
        ]
        for split in splits:
            require_split(split, samples)
        require(
            any(order != sorted(order) for order in chain(*splits)),
            "The samples are never shuffled. A sampler with shuffle=False ignores set_epoch.",
        )
        require_reshuffled(splits, "The sampler needs set_epoch(epoch) before each epoch.")

    # Padding the one extra sample is right, and so is dropping it.
    advice = "Pad the samples as DistributedSampler does, or drop the remainder."
    try:
        by_rank = on_ranks(run, range(100, 141), 10, 1, ranks=2)
    except Crashed as error:
        raise Wrong(
            f"That works until the last batch is short, as with 41 samples on two ranks. {advice} "
            f"Your code raised {error.summary}"
        ) from None
    steps_by_rank = [sum(1 for batch in batches if batch) for batches in by_rank]
    require(
        steps_by_rank[0] == steps_by_rank[1],
        f"With 41 samples and a global batch size of 10, two ranks take {steps_by_rank} steps, so "
        f"the job would hang. {advice}",
    )
    return "The data is split and reshuffled, with the same global batch size at any world size."


def require_batch_sizes(
    batches: list, world_size: int, count: int, global_batch: int, epochs: int
) -> None:
    require(batches, "Your function produced no batches. Yield each batch from the loader.")
    samples_read = sum(map(len, batches))
    require(
        samples_read != count * epochs,
        "Every rank reads all the samples: the data is not split. Does the loader have a sampler?",
    )
    local_batch = len(batches[0])
    require(
        local_batch * world_size == global_batch,
        f"Each of {world_size} ranks takes {local_batch} samples per step, so the global batch "
        f"size is {local_batch * world_size}, not {global_batch}.",
    )
    steps = epochs * count // global_batch
    require(
        [len(batch) for batch in batches] == [local_batch] * steps,
        f"{epochs} epochs of {count} samples are {steps} steps, with {local_batch} samples per "
        f"rank in each. You produced {len(batches)} batches, with {samples_read} samples in total.",
    )


@grader
def steps_on_four_ranks(answer: Any) -> str:
    dataset: Any = range(1003)
    sampler: Any = DistributedSampler(dataset, num_replicas=4, rank=0)
    compare(
        prediction_from(answer),
        len(DataLoader(dataset, batch_size=50, sampler=sampler)),
        (21, "That is the number for one process. Each of four ranks reads a quarter of the data."),
        (24, "That adds up all the ranks' batches, but the four ranks take each step together."),
        (251 / 50, "The number of steps is a whole number. What happens to the last sample?"),
        (5, "Close. Each rank gets 251 samples, and the loader does not drop the last one."),
        otherwise=f"A real DataLoader on four ranks does not take {answer} steps. How many samples "
        "does each rank get?",
    )
    return "Each rank gets 251 samples: five full batches, and a last batch of one."
