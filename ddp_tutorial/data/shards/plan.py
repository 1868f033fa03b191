"""Assigning the samples of an epoch to ranks and DataLoader workers. No file is opened here."""

import itertools
import math
import random
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from ddp_tutorial.data.randomness import derive_seed
from ddp_tutorial.errors import UsageError

MAX_STEPS_PER_EPOCH = 100_000_000  # Each worker loops over the steps before it reads a sample.


def part_size(index: int, total: int, num_parts: int) -> int:
    """Return the size of part `index` when `total` items are split evenly, larger parts first."""
    size, remainder = divmod(total, num_parts)
    return size + 1 if index < remainder else size


@dataclass(frozen=True)
class StreamPlan:
    """Concatenates the shuffled shards, and gives each worker of each rank one contiguous range.

    The ranges are measured in samples, not shards. Each worker therefore gets exactly the samples
    that its batches need, whatever the number and sizes of the shards.
    """

    counts: tuple[int, ...]  # The number of samples in each shard.
    global_batch_size: int
    ranks: int
    workers: int  # Per rank.
    seed: int

    def __post_init__(self) -> None:
        if self.total < self.ranks:
            raise UsageError(
                f"The shards hold {self.total} samples, too few for {self.ranks} ranks. "
                "Use fewer ranks."
            )
        if self.total > MAX_STEPS_PER_EPOCH * self.global_batch_size:
            raise UsageError(
                f"{self.total} samples need more than {MAX_STEPS_PER_EPOCH} steps per epoch, the "
                "limit. Check the index, use a larger batch size, or use resampling."
            )

    @cached_property
    def total(self) -> int:
        return sum(self.counts)

    @cached_property
    def steps(self) -> int:
        """Enough steps to stay within the global batch size, unless a rank would get no sample."""
        return min(math.ceil(self.total / self.global_batch_size), self.total // self.ranks)

    def step_range(self, step: int) -> range:
        """Divide the samples evenly between the steps, so that there is no tiny last batch."""
        return range(self.total * step // self.steps, self.total * (step + 1) // self.steps)

    def batch_size(self, rank: int, step: int) -> int:
        """Return the local batch size. Position p of the epoch counts towards rank p % ranks."""
        positions = self.step_range(step)
        first = (rank - positions.start) % self.ranks
        return len(positions[first :: self.ranks])

    def worker_range(self, rank: int, worker: int) -> range:
        """Return the positions in the concatenated shards that this worker reads."""

        def num_samples(worker: int) -> int:
            steps = range(worker, self.steps, self.workers)
            return sum(self.batch_size(rank, step) for step in steps)

        start = sum(part_size(lower_rank, self.total, self.ranks) for lower_rank in range(rank))
        start += sum(num_samples(lower_worker) for lower_worker in range(worker))
        return range(start, start + num_samples(worker))

    def shard_slices(self, epoch: int, positions: range) -> Iterator[tuple[int, range]]:
        """Convert positions in the concatenated shards to (shard index, positions in the shard)."""
        rng = random.Random(derive_seed("shards", self.seed, epoch))
        order = sorted(range(len(self.counts)), key=lambda _: rng.random())
        # Rotate by a random offset, so that even a single shard is divided differently each epoch.
        shard_start = -int(rng.random() * self.total)
        for shard in itertools.chain(order, order):
            count = self.counts[shard]
            start = max(positions.start - shard_start, 0)
            stop = min(positions.stop - shard_start, count)
            if start < stop:
                yield shard, range(start, stop)
            shard_start += count
