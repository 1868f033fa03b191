import random

import pytest

from ddp_tutorial import UsageError
from ddp_tutorial.data.shards.plan import StreamPlan


def dealt(plan, epoch):
    """For each rank, the (shard, position) pairs of each of its workers."""
    return [
        [
            [
                (shard, position)
                for shard, positions in plan.shard_slices(epoch, plan.worker_range(rank, worker))
                for position in positions
            ]
            for worker in range(plan.workers)
        ]
        for rank in range(plan.ranks)
    ]


def test_any_shards_ranks_and_workers():
    chance = random.Random(0)
    refused = 0
    for seed in range(1500):
        counts = tuple(chance.choice([0, 1, 2, 3, 7, 50]) for _ in range(chance.randint(1, 9)))
        ranks, workers = chance.randint(1, 8), chance.randint(1, 4)
        batch = chance.randint(ranks, 5 * ranks)
        if sum(counts) < ranks:
            refused += 1
            with pytest.raises(UsageError, match="Use fewer ranks"):
                StreamPlan(counts, batch, ranks, workers, seed)
            continue
        plan = StreamPlan(counts, batch, ranks, workers, seed)
        hands = dealt(plan, epoch=seed % 3)
        everything = [(shard, n) for shard, count in enumerate(counts) for n in range(count)]
        assert sorted(pair for rank in hands for hand in rank for pair in hand) == everything
        sizes = [[plan.batch_size(r, step) for step in range(plan.steps)] for r in range(ranks)]
        for rank in range(ranks):
            needed = [sum(sizes[rank][worker::workers]) for worker in range(workers)]
            assert [len(hand) for hand in hands[rank]] == needed
        for step, shares in enumerate(zip(*sizes)):
            assert 1 <= min(shares) >= max(shares) - 1
            assert sum(shares) == len(plan.step_range(step))
            assert sum(shares) <= max(batch, 2 * ranks - 1)
    assert 0 < refused < 300


def test_even_one_shard_is_dealt_anew():
    plan = StreamPlan((1000,), 10, 2, 1, 0)
    assert len({tuple(dealt(plan, epoch)[0][0]) for epoch in range(5)}) == 5
