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

from ddp_tutorial.data.batches import Batches, Packing, Share, require_at_least
from ddp_tutorial.data.images.decoding import decode_image, image_suffixes
from ddp_tutorial.data.randomness import borrowed_generators, derive_seed, seed_generators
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
    """This rank's batches of (images, labels). Call it inside the process group.

    Each sample comes exactly once an epoch, and every rank gets the same number of batches. With
    `resample_steps`, each worker instead draws shards at random, for that many steps an epoch.
    `decode` turns a dict from extension to bytes into a sample. The default reads a picture,
    brought to `shape` if given, and a cls. `headers` go with each HTTP request.
    """
    patterns = as_locations(shards, headers)
    index_location = as_locations(index, headers)[0] if index else None
    del shards, index, headers  # A report of this frame's variables would show their secrets.
    decode = decode or partial(decode_classified_picture, shape=shape)
    common = (find_shards(patterns), global_batch_size, num_workers, seed, decode, shuffle_buffer)
    if resample_steps is None:
        return ExactStream(*common, index=index_location)
    return ResampledStream(*common, steps=resample_steps)


def decode_classified_picture(sample: RawSample, shape: tuple[int, int, int] | None) -> tuple:
    usual: list[str] = [kind for kind in ("png", "jpg", "jpeg") if kind in sample]
    kinds = usual[:1] or [kind for kind in sample if f".{kind}" in image_suffixes()]
    if len(kinds) != 1 or "cls" not in sample:
        raise ValueError("one picture and a cls are needed")
    return decode_image(io.BytesIO(sample[kinds[0]]), shape), int(sample["cls"])


class Stream(Batches):
    """Reads a block of samples at a time, shuffles it, and decodes only what is asked for."""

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
        require_at_least(self.size, global_batch_size=global_batch_size)
        require_at_least(1, shuffle_buffer=shuffle_buffer)
        self.locations, self.decode, self.block = locations, decode, shuffle_buffer
        self.workers, self.epoch = max(1, num_workers), 0

    def __str__(self) -> str:
        """With no password or signature."""
        more = f" and {len(self.locations) - 1} more" if self.locations[1:] else ""
        return f"{self.locations[0]}{more}"

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __iter__(self) -> Iterator[Any]:
        with closing(self.shares(self.epoch, Packing())) as shares:
            for share in shares:
                yield from share.pieces

    def identity(self) -> dict[str, Any]:
        names = [location.name for location in self.locations]
        return {
            "the number of shards": len(names),
            "the checksum of the shards' names": derive_seed(names),
            "the stream's seed": self.seed,
            "steps an epoch": len(self),
        }

    def layout(self) -> dict[str, Any]:
        sizes = {"ranks": self.size, "workers": self.workers, "buffered samples": self.block}
        return {f"in mid-epoch, the number of {name}": size for name, size in sizes.items()}

    @abstractmethod
    def batch_size(self, step: int) -> int:
        """How many samples this rank gets in a step."""

    @abstractmethod
    def read(self, epoch: int, worker: int, skip: int) -> Iterator[RawSample]:
        """The worker's samples in stored order, less the first `skip`."""

    def make_shares(self, epoch: int, steps: range, packing: Packing) -> Iterator[Share]:
        if not steps:
            return
        worker = steps.start % self.workers  # After a resume, not the loader's own numbering.
        used = sum(map(self.batch_size, range(worker, steps.start, self.workers)))
        samples = self.shuffled(epoch, worker, used)
        for step in steps:
            raw = list(itertools.islice(samples, self.batch_size(step)))
            with borrowed_generators():
                seed_generators("batch", self.seed, epoch, self.rank, step)
                pieces = packing.pack([self.decode_or_explain(sample) for sample in raw])
            yield Share(pieces)

    def shuffled(self, epoch: int, worker: int, used: int) -> Iterator[RawSample]:
        """Whole blocks, not a sliding buffer, so a resumed run can skip to the one it needs."""
        number, offset = divmod(used, self.block)
        source = self.read(epoch, worker, skip=number * self.block)
        while block := list(itertools.islice(source, self.block)):
            chance = random.Random(
                derive_seed("block", self.seed, epoch, self.rank, worker, number)
            )
            block.sort(key=lambda _: chance.random())
            yield from block[offset:]
            number, offset = number + 1, 0
            block.clear()

    def decode_or_explain(self, sample: RawSample) -> Any:
        key, shard, parts = sample["__key__"], sample["__url__"], list(sample)
        try:
            return self.decode(sample)
        except (OSError, ValueError, KeyError, SyntaxError, Image.DecompressionBombError) as error:
            kinds = ", ".join(part for part in parts if not part.startswith("__"))
            raise UsageError(
                f"Cannot decode sample {key} of {shard}, which has {kinds} ({error!r}). Pass a "
                "decode= that understands it, or repair it: its files must be next to each other."
            ) from None


class ExactStream(Stream):
    def __init__(self, *common: Any, index: Location | None) -> None:
        super().__init__(*common)
        self.shards = counted_shards(self.locations, index)
        counts = tuple(shard.samples for shard in self.shards)
        self.plan = StreamPlan(counts, self.global_batch_size, self.size, self.workers, self.seed)

    def __len__(self) -> int:
        return self.plan.steps

    def samples_in_step(self, step: int) -> int:
        return len(self.plan.step_range(step))

    def batch_size(self, step: int) -> int:
        return self.plan.batch_size(self.rank, step)

    def smallest_share(self) -> int:
        return self.plan.total // self.plan.steps // self.size

    def identity(self) -> dict[str, Any]:
        return {"samples": self.plan.total, **super().identity()}

    def read(self, epoch: int, worker: int, skip: int) -> Iterator[RawSample]:
        stretch = self.plan.worker_range(self.rank, worker)[skip:]
        for number, positions in self.plan.shard_slices(epoch, stretch):
            with closing(self.read_as_counted(number)) as samples:
                yield from itertools.islice(samples, positions.start, positions.stop)

    def read_as_counted(self, number: int) -> Generator[RawSample, None, None]:
        location, shard = self.locations[number], self.shards[number]
        found = 0
        with closing(read_shard(location, shard.bytes)) as samples:
            for sample in samples:
                found += 1
                if found == shard.samples:  # Look now: after the last sample, nobody asks again.
                    found += sum(1 for _ in samples)
                if found <= shard.samples:
                    yield sample
        if found != shard.samples:
            raise UsageError(
                f"The index is stale: {location} has {'more' if found > shard.samples else 'fewer'}"
                f" than {shard.samples} samples. {REINDEX_ADVICE}"
            )


class ResampledStream(Stream):
    def __init__(self, *common: Any, steps: int) -> None:
        super().__init__(*common)
        require_at_least(1, resample_steps=steps)
        self.steps = steps

    def __len__(self) -> int:
        return self.steps

    def samples_in_step(self, step: int) -> int:
        return self.global_batch_size

    def batch_size(self, step: int) -> int:
        return part_size(self.rank, self.global_batch_size, self.size)

    def smallest_share(self) -> int:
        return self.global_batch_size // self.size

    def read(self, epoch: int, worker: int, skip: int) -> Iterator[RawSample]:
        def for_ever() -> Iterator[RawSample]:
            chance = random.Random(derive_seed("resample", self.seed, epoch, self.rank, worker))
            while True:
                location = self.locations[int(chance.random() * len(self.locations))]
                samples = read_shard(location)
                first = next(samples, None)
                if first is None:
                    raise UsageError(f"The shard {location} is empty. Leave it out.")
                yield first
                yield from samples

        needed = self.batch_size(0) * part_size(worker, self.steps, self.workers)
        return itertools.islice(for_ever(), skip, needed)
