import random

import pytest

from ddp_tutorial import UsageError
from ddp_tutorial.data.shards.plan import StreamPlan


def assigned_samples(plan, epoch):
    """Return the (shard, position) pairs that each worker of each rank reads."""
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


def test_each_sample_is_assigned_once_for_any_shards_ranks_and_workers():
    rng = random.Random(0)
    rejected = 0
    for seed in range(1500):
        counts = tuple(rng.choice([0, 1, 2, 3, 7, 50]) for _ in range(rng.randint(1, 9)))
        ranks, workers = rng.randint(1, 8), rng.randint(1, 4)
        global_batch_size = rng.randint(ranks, 5 * ranks)
        if sum(counts) < ranks:
            rejected += 1
            with pytest.raises(UsageError, match="Use fewer ranks"):
                StreamPlan(counts, global_batch_size, ranks, workers, seed)
            continue
        plan = StreamPlan(counts, global_batch_size, ranks, workers, seed)
        by_rank = assigned_samples(plan, epoch=seed % 3)
        everything = [(shard, n) for shard, count in enumerate(counts) for n in range(count)]
        assigned = [pair for by_worker in by_rank for pairs in by_worker for pair in pairs]
        assert sorted(assigned) == everything
        sizes = [[plan.batch_size(r, step) for step in range(plan.steps)] for r in range(ranks)]
        for rank in range(ranks):
            needed = [sum(sizes[rank][worker::workers]) for worker in range(workers)]
            assert [len(pairs) for pairs in by_rank[rank]] == needed
        for step, local_batch_sizes in enumerate(zip(*sizes)):
            assert 1 <= min(local_batch_sizes) >= max(local_batch_sizes) - 1
            assert sum(local_batch_sizes) == len(plan.step_range(step))
            assert sum(local_batch_sizes) <= max(global_batch_size, 2 * ranks - 1)
    assert 0 < rejected < 300


def test_even_a_single_shard_is_divided_differently_each_epoch():
    plan = StreamPlan((1000,), 10, 2, 1, 0)
    assert len({tuple(assigned_samples(plan, epoch)[0][0]) for epoch in range(5)}) == 5
