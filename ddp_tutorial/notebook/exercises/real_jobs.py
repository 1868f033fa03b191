"""Judges for lessons 06 and 07."""

from collections.abc import Callable

from ddp_tutorial.notebook.exercises.judging import compare, judge, on_ranks, require


@judge
def where_to_resume(answer: Callable) -> str:
    compare(
        on_ranks(lambda _: [answer(done, 16) for done in (24, 32)], 1)[0],
        [(1, 8), (2, 0)],
        ([(1, 0), (2, 0)], "After 24 steps you begin epoch 1 again, and repeat 8 batches."),
        ([(1, 7), (1, 15)], "That is the last batch that was done. It would be done twice."),
        ([(2, 0), (2, 0)], "After 24 steps you skip the rest of epoch 1."),
        otherwise="With 16 steps an epoch, after 24 and 32 steps you would go on at {got}.",
    )
    return "No batch is repeated and none is skipped."


@judge
def agree_to_stop(answer: Callable) -> str:
    calm, warned = zip(*on_ranks(lambda w: [bool(answer(False)), bool(answer(w.rank == 2))]))
    require(not any(calm), "Some rank stops although none was signalled.")
    compare(
        warned,
        [True] * 3,
        ([False, False, True], "Only rank 2 stops. The others would wait for it for ever."),
        ([False] * 3, "Rank 2 was signalled, and nobody stops. One signal must be enough."),
        otherwise="Rank 2 was signalled, and the ranks said {got}. All must hear of it.",
    )
    return "One rank's signal stops all, at the same step."


@judge
def my_shards(answer: Callable) -> str:
    shards = [f"shard-{number:02}.tar" for number in range(14)]
    ranks = on_ranks(lambda _: [list(answer(shards, worker, 2)) for worker in (0, 1)])
    require(ranks[0] != ranks[1], "All ranks read the same shards. Split by rank too.")
    require(ranks[0][0] != ranks[0][1], "A rank's workers read the same shards. Split by worker.")
    read = sorted(shard for workers in ranks for hand in workers for shard in hand)
    require(read == shards, "Of 14 shards for 6 readers, some are read twice, or never.")
    return "Every shard has exactly one reader."


@judge
def safe_steps(answer: Callable) -> str:
    batches = [7, 4, 10]
    compare(
        on_ranks(lambda world: answer(batches[world.rank])),
        [4] * 3,
        (batches, "Each rank would take its own number of steps, and the job would hang."),
        ([10] * 3, "Two of the ranks have no tenth batch. Take what all of them have."),
        ([7] * 3, "That is the mean, but rank 1 has only 4 batches."),
        ([21] * 3, "That is the sum, which is all_reduce's default. Give it another op=."),
        otherwise="The ranks have 7, 4 and 10 batches, and answered {got}.",
    )
    return "One all-reduce before the epoch, in place of one at every step."
