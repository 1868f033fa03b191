"""Each sample has its own seed, and loading it leaves the model's RNGs alone."""

import random

import numpy as np
import pytest
import torch
from torch.utils.data import get_worker_info

from ddp_tutorial.data.batches import Collator
from ddp_tutorial.data.map_style import MapStyleBatches
from ddp_tutorial.data.randomness import seed_rngs
from support.training import on_ranks


def draw_from_every_rng():
    # NumPy and Python make normal numbers in pairs, and keep the second one in their state.
    return torch.rand(()).item(), np.random.randn(), random.gauss(0, 1)


class RandomSamples:
    def __len__(self):
        return 4

    def __getitem__(self, index):
        return index, *draw_from_every_rng()


def epoch_of_random_samples(batch_size):
    batches = MapStyleBatches(RandomSamples(), batch_size, num_workers=0, seed=5, drop_last=False)
    for local_batch in batches.local_batches(2, Collator(collate_fn=list)):
        yield from local_batch.micro_batches[0]


@pytest.mark.parametrize("batch_size", [1, 3])
def test_the_draws_of_a_sample_are_part_of_the_snapshot_format(batch_size):
    """These values come from the release that defined format 1, and must never change."""
    draws = {index: rest for index, *rest in epoch_of_random_samples(batch_size)}
    assert draws[0] == pytest.approx([0.6592229, 0.08180733, 0.26771824])
    assert draws[3] == pytest.approx([0.46303684, -0.40002117, 1.63254494])


def test_loading_samples_does_not_change_the_draws_of_the_model():
    seed_rngs("model")
    between_steps = [draw_from_every_rng() for _ in epoch_of_random_samples(batch_size=1)]
    seed_rngs("model")
    assert between_steps == [draw_from_every_rng() for _ in range(4)]


def test_each_worker_of_each_rank_has_its_own_seed_in_each_epoch():
    class WorkerSeeds:
        def __len__(self):
            return 4

        def __getitem__(self, index):
            return get_worker_info().seed

    def seeds_of_three_epochs():
        batches = MapStyleBatches(WorkerSeeds(), 2, num_workers=2, seed=0, drop_last=False)
        return [
            int(local_batch.micro_batches[0])
            for epoch in (0, 1, 0)
            for local_batch in batches.local_batches(epoch, Collator())
        ]

    on_rank_0, on_rank_1 = on_ranks(seeds_of_three_epochs, 2)
    assert len({*on_rank_0, *on_rank_1}) == 8
    assert on_rank_0[:2] == on_rank_0[4:]
