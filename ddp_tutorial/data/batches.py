"""What `fit` needs from its data: reproducible batches, starting from any step."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterator
from functools import partial
from typing import Any, NamedTuple

from torch.utils.data import default_collate

from ddp_tutorial.data.randomness import derive_seed
from ddp_tutorial.data.workers import load_in_workers
from ddp_tutorial.errors import UsageError
from ddp_tutorial.world import rank_and_size

CollateFunction = Callable[[list], Any]


class LocalBatch(NamedTuple):
    """One rank's part of a global batch."""

    micro_batches: list[Any]
    # A rank with no samples in this step must still call backward() to join the all-reduce.
    # It gets another rank's sample as padding, and its loss is multiplied by zero.
    is_padding: bool = False


class Collator(NamedTuple):
    """Turns the samples of a local batch into micro-batches."""

    collate_fn: CollateFunction | None = None
    accumulation_steps: int = 1
    pin_memory: bool = False

    def split(self, samples: Any) -> list[Any]:
        """Split `samples` into non-empty slices of nearly equal length, the longer ones first."""
        count = min(self.accumulation_steps, len(samples))
        length, remainder = divmod(len(samples), count)
        boundaries = [index * length + min(index, remainder) for index in range(count + 1)]
        return [samples[start:stop] for start, stop in itertools.pairwise(boundaries)]

    def collate(self, samples: list) -> list[Any]:
        collate_fn = self.collate_fn or stack_samples
        return [collate_fn(micro_batch) for micro_batch in self.split(samples)]


class BatchSource(ABC):
    """This rank's local batch for every step of every epoch."""

    def __init__(self, global_batch_size: int, num_workers: int, seed: int) -> None:
        require_at_least(1, global_batch_size=global_batch_size)
        require_at_least(0, num_workers=num_workers, seed=seed)
        self.global_batch_size = global_batch_size
        self.num_workers = num_workers
        self.seed = seed
        self.rank, self.world_size = rank_and_size()
        self.epoch = 0  # It matters only outside `fit`, which keeps its own count.

    @abstractmethod
    def __len__(self) -> int:
        """Return the number of steps per epoch, which is the same on every rank."""

    @abstractmethod
    def samples_in_step(self, step: int) -> int:
        """Return the size of this step's global batch."""

    @abstractmethod
    def smallest_local_batch(self) -> int:
        """Return the fewest samples that any rank gets in any step."""

    @abstractmethod
    def resume_settings(self) -> dict[str, Any]:
        """Return what must match a snapshot to resume from it. The keys are stored in snapshots."""

    def mid_epoch_settings(self) -> dict[str, Any]:
        """Return what must also match to resume in the middle of an epoch."""
        return {}

    @abstractmethod
    def probe_samples(self, count: int) -> list:
        """Load up to `count` samples, the same ones in every run, to recognise the data by."""

    @abstractmethod
    def load_steps(self, epoch: int, collator: Collator, steps: range) -> Iterator[LocalBatch]:
        """Load one worker's batches. `steps` is every num_workers-th step to the epoch's end."""

    def local_batches(
        self, epoch: int, collator: Collator, first_step: int = 0
    ) -> Generator[LocalBatch, None, None]:
        return load_in_workers(
            partial(self.load_steps, epoch, collator),
            range(first_step, len(self)),
            self.num_workers,
            seed=derive_seed("workers", self.seed, epoch, self.rank, first_step),
            pin_memory=collator.pin_memory,
        )


def stack_samples(samples: list) -> Any:
    try:
        batch = default_collate(samples)
    except (RuntimeError, TypeError, ValueError, KeyError) as error:
        raise UsageError(
            f"Cannot stack samples into a batch ({error}). Each must hold tensors or numbers, with "
            "the same shapes in every sample. Otherwise, pass a collate_fn that pads them."
        ) from None
    return tuple(batch) if type(batch) is list else batch


def require_at_least(minimum: int, **numbers: object) -> None:
    for name, number in numbers.items():
        if not isinstance(number, int) or number < minimum:
            raise UsageError(f"{name} is {number!r}. Give a whole number of at least {minimum}.")
