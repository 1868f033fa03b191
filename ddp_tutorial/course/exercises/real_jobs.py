"""Graders for lessons 06 and 07."""

from collections.abc import Callable
from itertools import chain

from ddp_tutorial.course.exercises.grading import (
    RANKS,
    compare,
    grader,
    on_one_rank,
    on_ranks,
    require,
    short_repr,
    simulate_hash_randomization,
)
from ddp_tutorial.course.exercises.results import bool_from, items_from, number_from, pair_from
from ddp_tutorial.world import World


@grader
def where_to_resume(answer: Callable) -> str:
    cases = [(24, 16), (32, 16), (0, 16), (6, 7), (100, 7), (3, 1)]  # (steps done, steps per epoch)

    def run(_: World) -> list[list[float]]:
        wanted = "two numbers: the epoch, and the batch within that epoch"
        return [pair_from(answer(done, per_epoch), wanted) for done, per_epoch in cases]

    for (done, per_epoch), position in zip(cases, on_one_rank(run)):
        epoch, batch = divmod(done, per_epoch)
        case = f"After {done} steps, with {per_epoch} steps per epoch,"
        compare(
            position,
            (epoch, batch),
            ((epoch, 0), f"{case} you restart epoch {epoch}, and repeat {batch} batches."),
            (divmod(done - 1, per_epoch), f"{case} you would train on the last batch twice."),
            (divmod(done + 1, per_epoch), f"{case} you skip a batch. Batches count from 0."),
            ((epoch + 1, 0), f"{case} you skip the rest of epoch {epoch}."),
            ((epoch + 1, batch), f"{case} you skip an epoch. Epochs count from 0."),
            ((batch, epoch), "The numbers are right, but in the wrong order. The epoch is first."),
            otherwise=f"{case} you would resume at epoch {position[0]}, batch {position[1]}. "
            "Count the whole epochs in `steps_done`, and then the steps that are left over.",
        )
    return "No batch is repeated and none is skipped."


@grader
def agree_to_stop(answer: Callable) -> str:
    def run(world: World, steps: list[list[int]]) -> list[bool]:
        wanted = "True or False, on every rank"
        return [bool_from(answer(world.rank in signalled), wanted) for signalled in steps]

    # For each step, the list of the ranks that have received a signal.
    for world_size, steps in ((RANKS, [[], [2], [0], [1], [0, 2], [0, 1, 2]]), (4, [[], [3]])):
        by_step = zip(*on_ranks(run, steps, ranks=world_size))
        for signalled, should_stop in zip(steps, by_step):
            stopping = [rank for rank in range(world_size) if should_stop[rank]]
            if not signalled:
                require(not stopping, "A rank stops although no rank received a signal.")
                continue
            case = f"Of {world_size} ranks, {signalled} received a signal"
            require(stopping, f"{case}, but no rank stops. One signal or more must stop the job.")
            require(
                len(stopping) == world_size,
                f"{case}, and only {stopping} would stop. The others would hang in their next "
                "all-reduce.",
            )
    return "A signal on any rank now stops all ranks at the same step."


@grader
def my_shards(answer: Callable) -> str:
    def run(world: World, shards: list[str], workers: int) -> list[list[str]]:
        simulate_hash_randomization(answer, world.rank)
        wanted = "a list of some of the names in `shards`"
        by_worker = [
            items_from(answer(list(shards), worker, workers), wanted) for worker in range(workers)
        ]
        for shard in chain(*by_worker):
            is_a_shard = isinstance(shard, str) and shard in shards
            require(is_a_shard, f"{short_repr(shard)} is not a shard. Return {wanted}.")
        return by_worker

    # With 7 shards for 6 readers, blocks of a rounded-up size leave the last readers nothing.
    for world_size, workers, num_shards in ((RANKS, 2, 59), (2, 4, 67), (2, 3, 7)):
        shards = [f"shard-{index:02}.tar" for index in range(num_shards)]
        by_rank = on_ranks(run, shards, workers, ranks=world_size)
        by_worker = list(chain(*by_rank))
        case = f"With {num_shards} shards, {world_size} ranks and {workers} workers per rank,"
        require(
            all(by_worker),
            f"{case} some worker gets no shard, and would be idle. Deal the shards out in turn.",
        )
        require(by_rank[0] != by_rank[1], "All ranks read the same shards. Split by rank too.")
        require(
            by_worker[0] != by_worker[1],
            "The workers of one rank read the same shards. Split by worker too.",
        )
        assigned = list(chain(*by_worker))
        for shard in shards:
            times = assigned.count(shard)
            require(
                times == 1,
                f"{case} {shard} is read {times} times. It should be read once. Does your split "
                "use both the world size and `workers`, and include the shards that are left over?",
            )
    return "Every shard is read by exactly one worker."


@grader
def safe_steps(answer: Callable) -> str:
    def run(world: World, epochs: list[list[int]]) -> list[float]:
        wanted = "the number of steps, on every rank"
        return [number_from(answer(batches[world.rank]), wanted) for batches in epochs]

    # For each epoch, the number of batches on each rank.
    for world_size, epochs in ((RANKS, [[7, 4, 10], [300, 900, 299]]), (2, [[0, 3], [5, 5]])):
        by_epoch = zip(*on_ranks(run, epochs, ranks=world_size))
        for batches, steps in zip(epochs, by_epoch):
            case = f"The ranks have {batches} batches"
            compare(
                list(steps),
                [min(batches)] * world_size,
                (batches, "Each rank would take its own number of steps, and the job would hang."),
                (
                    [max(batches)] * world_size,
                    f"{case}. You took the maximum, but the other ranks run out before that.",
                ),
                (
                    [sum(batches) / world_size] * world_size,
                    f"{case}. You took the mean, but some rank runs out before that.",
                ),
                (
                    [sum(batches)] * world_size,
                    "That is the sum, which all_reduce computes by default. Pass another `op`.",
                ),
                otherwise=f"{case}, and returned {{got}}. All should return the smallest count.",
            )
    return "That takes one all-reduce per epoch, instead of one per step."
