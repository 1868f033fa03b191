"""Who reads which samples of a sharded epoch. Arithmetic only: no file is opened here."""

import itertools
import math
import random
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from ddp_tutorial.data.randomness import derive_seed
from ddp_tutorial.errors import UsageError

MOST_STREAM_STEPS = 100_000_000  # Each worker adds up its steps before it reads a sample.


def part_size(player: int, cards: int, players: int) -> int:
    """How many cards one player gets when they are dealt in turn, starting with player 0."""
    each, left_over = divmod(cards, players)
    return each + 1 if player < left_over else each


@dataclass(frozen=True)
class StreamPlan:
    """Lay the shuffled shards end to end, and give each worker of each rank one stretch.

    The stretches are measured in samples, not shards, so each is exactly as long as the batches
    that its worker must make, whatever the number and size of the shards.
    """

    counts: tuple[int, ...]
    global_batch_size: int
    ranks: int
    workers: int
    seed: int

    def __post_init__(self) -> None:
        if self.total < self.ranks:
            raise UsageError(
                f"{self.total} samples cannot give each of {self.ranks} ranks one. Use fewer ranks."
            )
        if self.total > MOST_STREAM_STEPS * self.global_batch_size:
            raise UsageError(
                f"{self.total} samples make over {MOST_STREAM_STEPS} steps an epoch, the limit. "
                "Check the index, or use a larger batch, or resample."
            )

    @cached_property
    def total(self) -> int:
        return sum(self.counts)

    @cached_property
    def steps(self) -> int:
        """Enough to stay within the global batch, unless that would leave a rank with nothing."""
        return min(math.ceil(self.total / self.global_batch_size), self.total // self.ranks)

    def step_range(self, step: int) -> range:
        """The remainder is spread over all steps, so there is no tiny last batch."""
        return range(self.total * step // self.steps, self.total * (step + 1) // self.steps)

    def batch_size(self, rank: int, step: int) -> int:
        places = self.step_range(step)
        return len(places[(rank - places.start) % self.ranks :: self.ranks])

    def worker_range(self, rank: int, worker: int) -> range:
        """The places on the line from which this worker fills its steps."""

        def length(worker: int) -> int:
            return sum(self.batch_size(rank, s) for s in range(worker, self.steps, self.workers))

        start = sum(part_size(earlier, self.total, self.ranks) for earlier in range(rank))
        start += sum(map(length, range(worker)))
        return range(start, start + length(worker))

    def shard_slices(self, epoch: int, stretch: range) -> Iterator[tuple[int, range]]:
        """A stretch as (shard number, positions in that shard)."""
        chance = random.Random(derive_seed("shards", self.seed, epoch))
        order = sorted(range(len(self.counts)), key=lambda _: chance.random())
        # The line is a loop that starts anywhere, so that even one shard is dealt anew.
        place = -int(chance.random() * self.total)
        for shard in itertools.chain(order, order):
            count = self.counts[shard]
            positions = range(max(stretch.start - place, 0), min(stretch.stop - place, count))
            if positions:
                yield shard, positions
            place += count
