"""Judges for lessons 06 and 07."""

from collections.abc import Callable
from itertools import chain

from ddp_tutorial.course.exercises.grading import (
    RANKS,
    compare,
    grader,
    hash_as_on_a_node_of_its_own,
    on_one_rank,
    on_ranks,
    require,
    shown,
)
from ddp_tutorial.course.exercises.results import items_from, number_from, pair_from, truth_from
from ddp_tutorial.world import World


@grader
def where_to_resume(answer: Callable) -> str:
    snapshots = [(24, 16), (32, 16), (0, 16), (6, 7), (100, 7), (3, 1)]  # Steps done; in an epoch.

    def observe(_: World) -> list[list[float]]:
        wanted = "two numbers: the epoch, and the batch within it"
        return [pair_from(answer(done, length), wanted) for done, length in snapshots]

    for (done, length), place in zip(snapshots, on_one_rank(observe)):
        epoch, batch = divmod(done, length)
        case = f"After {done} steps, with {length} in an epoch,"
        compare(
            place,
            (epoch, batch),
            ((epoch, 0), f"{case} you begin epoch {epoch} again, and repeat {batch} batches."),
            (divmod(done - 1, length), f"{case} the last batch would be done twice."),
            (divmod(done + 1, length), f"{case} you skip a batch. Batches count from 0."),
            ((epoch + 1, 0), f"{case} you skip the rest of epoch {epoch}."),
            ((epoch + 1, batch), f"{case} you skip an epoch. Epochs count from 0."),
            ((batch, epoch), "The right numbers, the wrong way round. The epoch comes first."),
            otherwise=f"{case} you would go on at epoch {place[0]}, batch {place[1]}.",
        )
    return "No batch is repeated and none is skipped."


@grader
def agree_to_stop(answer: Callable) -> str:
    def observe(world: World, steps: list[list[int]]) -> list[bool]:
        wanted = "True or False, on every rank"
        return [truth_from(answer(world.rank in signalled), wanted) for signalled in steps]

    # At each step, the ranks that have had a signal.
    for size, steps in ((RANKS, [[], [2], [0], [1], [0, 2], [0, 1, 2]]), (4, [[], [3]])):
        by_step = zip(*on_ranks(observe, steps, ranks=size))
        for signalled, stops in zip(steps, by_step):
            stopping = [rank for rank in range(size) if stops[rank]]
            if not signalled:
                require(not stopping, "Some rank stops although none was signalled.")
                continue
            case = f"Of {size} ranks, {signalled} had a signal"
            require(stopping, f"{case}, and nobody stops. Any number of signals must be enough.")
            require(
                len(stopping) == size,
                f"{case}, and only {stopping} would stop. The others would wait for ever.",
            )
    return "One rank's signal stops all, at the same step."


@grader
def my_shards(answer: Callable) -> str:
    def observe(world: World, shards: list[str], workers: int) -> list[list[str]]:
        hash_as_on_a_node_of_its_own(answer, world.rank)
        wanted = "a list of some of the names in `shards`"
        hands = [
            items_from(answer(list(shards), worker, workers), wanted) for worker in range(workers)
        ]
        for shard in chain(*hands):
            is_a_shard = isinstance(shard, str) and shard in shards
            require(is_a_shard, f"{shown(shard)} is not a shard. Return {wanted}.")
        return hands

    for size, workers, count in ((RANKS, 2, 59), (2, 4, 67)):
        shards = [f"shard-{number:02}.tar" for number in range(count)]
        ranks = on_ranks(observe, shards, workers, ranks=size)
        hands = list(chain(*ranks))
        case = f"With {count} shards for {size} ranks of {workers} workers,"
        require(all(hands), f"{case} some reader gets none, and would stand idle.")
        require(ranks[0] != ranks[1], "All ranks read the same shards. Split by rank too.")
        require(hands[0] != hands[1], "A rank's workers read the same shards. Split by worker.")
        read = list(chain(*hands))
        for shard in shards:
            require(read.count(shard) == 1, f"{case} {shard} has {read.count(shard)} readers.")
    return "Every shard has exactly one reader."


@grader
def safe_steps(answer: Callable) -> str:
    def observe(world: World, epochs: list[list[int]]) -> list[float]:
        wanted = "the number of steps, on every rank"
        return [number_from(answer(batches[world.rank]), wanted) for batches in epochs]

    # In each epoch, the number of batches that each rank has.
    for size, epochs in ((RANKS, [[7, 4, 10], [300, 900, 299]]), (2, [[0, 3], [5, 5]])):
        by_epoch = zip(*on_ranks(observe, epochs, ranks=size))
        for batches, steps in zip(epochs, by_epoch):
            case = f"The ranks have {batches} batches"
            compare(
                list(steps),
                [min(batches)] * size,
                (batches, "Each rank would take its own number of steps, and the job would hang."),
                ([max(batches)] * size, f"{case}. You took the most; take what all of them have."),
                ([sum(batches) / size] * size, f"{case}. That is the mean, which not all reach."),
                ([sum(batches)] * size, "That is the sum, all_reduce's default. Give it an op=."),
                otherwise=f"{case}, and answered {{got}}.",
            )
    return "One all-reduce before the epoch, in place of one at every step."
