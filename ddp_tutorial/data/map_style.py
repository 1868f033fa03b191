"""Global batches from a map-style dataset that are the same on any number of ranks."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import IterableDataset, TensorDataset

from ddp_tutorial.data.batches import BatchSource, Collator, LocalBatch
from ddp_tutorial.data.randomness import preserve_rng_states, seed_rngs
from ddp_tutorial.errors import UsageError

MAX_SAMPLES = 2**32


def require_map_style(dataset: Any, name: str) -> None:
    """Reject iterables, which every rank would read in full, and which cannot be resumed."""
    has_indexing = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
    if not has_indexing or isinstance(dataset, IterableDataset | str):
        raise UsageError(
            f"{name} is a {type(dataset).__name__}. Pass a dataset with len() and indexing, or "
            "stream_shards(...). For your own DataLoader or IterableDataset, start from a template."
        )
    if len(dataset) > MAX_SAMPLES:
        raise UsageError(
            f"{name} has {len(dataset):,} samples, and the limit is {MAX_SAMPLES:,}. "
            "Use a Subset, or stream_shards(...)."
        )


class MapStyleBatches(BatchSource):
    """Shuffles as DistributedSampler does, but never pads: a short last batch stays short."""

    def __init__(
        self, dataset: Any, global_batch_size: int, num_workers: int, seed: int, drop_last: bool
    ) -> None:
        super().__init__(global_batch_size, num_workers, seed)
        require_map_style(dataset, "dataset")
        self.dataset = dataset
        self.dataset_size = len(dataset)
        dropped = self.dataset_size % global_batch_size if drop_last else 0
        self.samples_per_epoch = self.dataset_size - dropped
        if self.samples_per_epoch == 0:
            raise UsageError(
                f"{self.dataset_size} samples are too few for one batch. "
                "Use more data or a smaller batch size."
            )

    def __len__(self) -> int:
        return math.ceil(self.samples_per_epoch / self.global_batch_size)

    def samples_in_step(self, step: int) -> int:
        remaining = self.samples_per_epoch - step * self.global_batch_size
        return min(self.global_batch_size, remaining)

    def smallest_local_batch(self) -> int:
        return self.samples_in_step(len(self) - 1) // self.world_size

    def resume_settings(self) -> dict[str, Any]:
        return {"samples": self.dataset_size, "steps an epoch": len(self)}

    def probe_samples(self, count: int) -> list:
        indices = [self.dataset_size * probe // count for probe in range(count)]
        with preserve_rng_states():
            return [self.load_sample(index, epoch=0) for index in indices]

    def load_steps(self, epoch: int, collator: Collator, steps: range) -> Iterator[LocalBatch]:
        permutation = self.shuffled_indices(epoch)
        for step in steps:
            start = step * self.global_batch_size
            global_indices = permutation[start : start + self.samples_in_step(step)]
            is_padding = self.rank >= len(global_indices)
            first = 0 if is_padding else self.rank
            indices = global_indices[first :: self.world_size]
            yield LocalBatch(self.load_micro_batches(indices, epoch, step, collator), is_padding)

    def shuffled_indices(self, epoch: int) -> torch.Tensor:
        if len(self.dataset) != self.dataset_size:
            raise UsageError(
                f"The dataset's length changed from {self.dataset_size} to {len(self.dataset)}. "
                "Keep it fixed, or call fit again with another output folder."
            )
        generator = torch.Generator().manual_seed(self.seed + epoch)
        try:
            return torch.randperm(self.dataset_size, generator=generator)
        except RuntimeError:
            raise UsageError(
                f"There is not enough memory to shuffle {self.dataset_size:,} samples: every rank "
                "and worker needs 8 bytes per sample. Use a Subset, or stream_shards(...)."
            ) from None

    def load_micro_batches(
        self, indices: torch.Tensor, epoch: int, step: int, collator: Collator
    ) -> list[Any]:
        # Tabular data comes in large batches, often from tensors that are already on the GPU.
        # A subclass of TensorDataset may transform its samples, so it takes the general path.
        if type(self.dataset) is TensorDataset and collator.collate_fn is None:
            return [self.dataset[micro_indices] for micro_indices in collator.split(indices)]
        with preserve_rng_states():
            samples = [self.load_sample(index, epoch) for index in indices.tolist()]
            # A collate_fn may be random too, for example when it masks tokens or applies mixup.
            seed_rngs("collate", self.seed, epoch, self.rank, step)
            return collator.collate(samples)

    def load_sample(self, index: int, epoch: int) -> Any:
        """Seed each sample, so its augmentation is the same on any rank and after a restart."""
        seed_rngs("sample", self.seed, epoch, index)
        return self.dataset[index]
