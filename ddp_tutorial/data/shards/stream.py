"""Streaming WebDataset shards to every rank and loader worker."""

import io
import itertools
import random
from abc import abstractmethod
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

from PIL import Image

from ddp_tutorial.data.batches import BatchSource, Collator, LocalBatch, require_at_least
from ddp_tutorial.data.images.decoding import decode_image, image_suffixes
from ddp_tutorial.data.randomness import derive_seed, preserve_rng_states, seed_rngs
from ddp_tutorial.data.shards.fetching import REINDEX_ADVICE
from ddp_tutorial.data.shards.index import counted_shards, find_shards
from ddp_tutorial.data.shards.locations import Location, ShardNames, as_locations
from ddp_tutorial.data.shards.plan import StreamPlan, part_size
from ddp_tutorial.data.shards.tars import RawSample, read_shard
from ddp_tutorial.errors import UsageError

Decoder = Callable[[RawSample], Any]


def stream_shards(
    shards: ShardNames,
    *,
    global_batch_size: int,
    num_workers: int = 0,
    seed: int = 0,
    shape: tuple[int, int, int] | None = None,
    decode: Decoder | None = None,
    shuffle_buffer: int = 1000,
    index: str | Path | None = None,
    resample_steps: int | None = None,
    headers: Mapping[str, str] | None = None,
) -> "Stream":
    """Return this rank's batches of (images, labels). Call it inside the process group.

    Each sample appears exactly once per epoch, and every rank gets the same number of batches. The
    remainder is spread over the epoch, so a step can be smaller than the global batch. It is
    larger, by less than one sample per rank, only if the global batch is under twice the world
    size. With `resample_steps`, each worker instead draws shards at random, with replacement, for
    that many steps per epoch.

    `decode` turns a dict from file extension to bytes into a sample. The default needs a `cls` and
    an image: a png, or else a jpg, or else the only file of another type that Pillow reads. It
    resizes the image to `shape`, if that is given. `headers` are sent with each HTTP request.

    A reader (a rank or a worker) whose samples begin inside a shard reads that shard from its
    start, so use several shards per reader. In one epoch, eight readers fetched 4.7 times the data
    from 1 shard, 1.8 times from 8 shards and 1.2 times from 32.

    On resuming, an exact stream goes straight to the shard that it needs. A resampled stream reads
    its epoch again up to the saved step, without decoding it, so keep such epochs short.
    """
    patterns = as_locations(shards, headers)
    index_location = as_locations(index, headers)[0] if index else None
    del shards, index, headers  # A crash report lists this frame's variables, secrets included.
    decode = decode or partial(decode_labelled_image, shape=shape)
    common = (find_shards(patterns), global_batch_size, num_workers, seed, decode, shuffle_buffer)
    if resample_steps is None:
        return ExactStream(*common, index=index_location)
    return ResampledStream(*common, steps=resample_steps)


def decode_labelled_image(sample: RawSample, shape: tuple[int, int, int] | None) -> tuple:
    preferred: list[str] = [ext for ext in ("png", "jpg", "jpeg") if ext in sample]
    extensions = preferred[:1] or [ext for ext in sample if f".{ext}" in image_suffixes()]
    if len(extensions) != 1 or "cls" not in sample:
        raise ValueError("one image and a cls are needed")
    return decode_image(io.BytesIO(sample[extensions[0]]), shape), int(sample["cls"])


class Stream(BatchSource):
    """Reads a block of samples at a time, shuffles it, and decodes only the samples it yields."""

    def __init__(
        self,
        locations: list[Location],
        global_batch_size: int,
        num_workers: int,
        seed: int,
        decode: Decoder,
        shuffle_buffer: int,
    ) -> None:
        super().__init__(global_batch_size, num_workers, seed)
        require_at_least(self.world_size, global_batch_size=global_batch_size)
        require_at_least(1, shuffle_buffer=shuffle_buffer)
        self.locations = locations
        self.decode = decode
        self.block_size = shuffle_buffer
        self.readers = max(1, num_workers)  # Without workers, the rank itself reads.

    def __str__(self) -> str:
        more = f" and {len(self.locations) - 1} more" if len(self.locations) > 1 else ""
        return f"{self.locations[0]}{more}"  # A location prints without its password or query.

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __iter__(self) -> Iterator[Any]:
        with closing(self.local_batches(self.epoch, Collator())) as local_batches:
            for local_batch in local_batches:
                yield from local_batch.micro_batches

    def resume_settings(self) -> dict[str, Any]:
        names = [location.name for location in self.locations]
        return {
            "the number of shards": len(names),
            "the checksum of the shards' names": derive_seed(names),
            "the stream's seed": self.seed,
            "steps an epoch": len(self),
        }

    def mid_epoch_settings(self) -> dict[str, Any]:
        return {
            "in mid-epoch, the number of ranks": self.world_size,
            "in mid-epoch, the number of workers": self.readers,
            "in mid-epoch, the number of buffered samples": self.block_size,
        }

    def probe_samples(self, count: int) -> list:
        with closing(self.read_in_stored_order()) as samples, preserve_rng_states():
            raw_samples = list(itertools.islice(samples, count))
            seed_rngs("probe")
            return [self.decode_sample(sample) for sample in raw_samples]

    def read_in_stored_order(self) -> Generator[RawSample, None, None]:
        for location in self.locations:
            yield from read_shard(location)

    @abstractmethod
    def local_batch_size(self, step: int) -> int:
        """Return the number of samples that this rank gets in a step."""

    @abstractmethod
    def read(self, epoch: int, worker: int, skip: int) -> Iterator[RawSample]:
        """Yield the worker's samples before shuffling, except the first `skip`."""

    def load_steps(self, epoch: int, collator: Collator, steps: range) -> Iterator[LocalBatch]:
        if not steps:
            return
        # After a resume in mid-epoch, this differs from the DataLoader's worker id.
        worker = steps.start % self.readers
        earlier_steps = range(worker, steps.start, self.readers)
        samples = self.shuffled(epoch, worker, skip=sum(map(self.local_batch_size, earlier_steps)))
        for step in steps:
            raw_samples = list(itertools.islice(samples, self.local_batch_size(step)))
            with preserve_rng_states():
                seed_rngs("batch", self.seed, epoch, self.rank, step)
                micro_batches = collator.collate([self.decode_sample(raw) for raw in raw_samples])
            yield LocalBatch(micro_batches)

    def shuffled(self, epoch: int, worker: int, skip: int) -> Iterator[RawSample]:
        """Shuffle whole blocks, not a sliding buffer, so a resumed run can skip to its block."""
        block_index, offset = divmod(skip, self.block_size)
        samples = self.read(epoch, worker, skip=block_index * self.block_size)
        while block := list(itertools.islice(samples, self.block_size)):
            seed = derive_seed("block", self.seed, epoch, self.rank, worker, block_index)
            rng = random.Random(seed)
            block.sort(key=lambda _: rng.random())  # shuffle() may change between Python versions.
            yield from block[offset:]
            block.clear()
            block_index += 1
            offset = 0

    def decode_sample(self, sample: RawSample) -> Any:
        # Read these first, because a user's decoder may modify the dict.
        key = sample["__key__"]
        shard = sample["__url__"]
        extensions = [name for name in sample if not name.startswith("__")]
        try:
            return self.decode(sample)
        except (OSError, ValueError, KeyError, SyntaxError, Image.DecompressionBombError) as error:
            raise UsageError(
                f"Cannot decode sample {key} of {shard}, which has {', '.join(extensions)} "
                f"({error!r}). Pass a decode= that understands it, or repair the shard: a sample's "
                "files must be next to each other."
            ) from None


class ExactStream(Stream):
    """Yields every sample exactly once per epoch, which needs each shard's sample count."""

    def __init__(self, *common: Any, index: Location | None) -> None:
        super().__init__(*common)
        self.shards = counted_shards(self.locations, index)
        counts = tuple(shard.samples for shard in self.shards)
        self.plan = StreamPlan(
            counts, self.global_batch_size, self.world_size, self.readers, self.seed
        )

    def __len__(self) -> int:
        return self.plan.steps

    def samples_in_step(self, step: int) -> int:
        return len(self.plan.step_range(step))

    def local_batch_size(self, step: int) -> int:
        return self.plan.batch_size(self.rank, step)

    def smallest_local_batch(self) -> int:
        return self.plan.total // self.plan.steps // self.world_size

    def resume_settings(self) -> dict[str, Any]:
        return {"samples": self.plan.total, **super().resume_settings()}

    def read(self, epoch: int, worker: int, skip: int) -> Iterator[RawSample]:
        worker_range = self.plan.worker_range(self.rank, worker)[skip:]
        for shard_index, positions in self.plan.shard_slices(epoch, worker_range):
            with closing(self.read_and_verify_count(shard_index)) as samples:
                yield from itertools.islice(samples, positions.start, positions.stop)

    def read_and_verify_count(self, shard_index: int) -> Generator[RawSample, None, None]:
        location = self.locations[shard_index]
        shard = self.shards[shard_index]
        found = 0
        with closing(read_shard(location, shard.bytes)) as samples:
            for sample in samples:
                found += 1
                # Count any surplus now, because the caller stops at the last expected sample.
                if found == shard.samples:
                    found += sum(1 for _ in samples)
                if found <= shard.samples:
                    yield sample
        if found != shard.samples:
            raise UsageError(
                f"The index is stale: {location} has {'more' if found > shard.samples else 'fewer'}"
                f" than {shard.samples} samples. {REINDEX_ADVICE}"
            )


class ResampledStream(Stream):
    """Draws shards at random for a fixed number of steps, and so needs no sample counts."""

    def __init__(self, *common: Any, steps: int) -> None:
        super().__init__(*common)
        require_at_least(1, resample_steps=steps)
        self.steps = steps

    def __len__(self) -> int:
        return self.steps

    def samples_in_step(self, step: int) -> int:
        return self.global_batch_size

    def local_batch_size(self, step: int) -> int:
        return part_size(self.rank, self.global_batch_size, self.world_size)

    def smallest_local_batch(self) -> int:
        return self.global_batch_size // self.world_size

    def read(self, epoch: int, worker: int, skip: int) -> Iterator[RawSample]:
        worker_steps = part_size(worker, self.steps, self.readers)
        needed = worker_steps * self.local_batch_size(0)
        return itertools.islice(self.read_random_shards(epoch, worker), skip, needed)

    def read_random_shards(self, epoch: int, worker: int) -> Iterator[RawSample]:
        rng = random.Random(derive_seed("resample", self.seed, epoch, self.rank, worker))
        while True:
            location = self.locations[int(rng.random() * len(self.locations))]
            samples = read_shard(location)
            first = next(samples, None)
            if first is None:
                raise UsageError(f"The shard {location} is empty. Leave it out.")
            yield first
            yield from samples
