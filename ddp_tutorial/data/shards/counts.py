"""The files that say how many samples a shard holds: ours, timm's and img2dataset's."""

import json
import os
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from ddp_tutorial.data.shards.fetching import REINDEX_ADVICE, Refused, check_request, open_location
from ddp_tutorial.data.shards.locations import Location, file_name
from ddp_tutorial.errors import UsageError

INDEX_FORMAT = 1
INDEX_NAME = "index.json"
TIMM_INFO_NAMES = ("_info.json", "info.json")
MOST_INDEX_BYTES = 128 << 20
MALFORMED = (ValueError, KeyError, TypeError, AttributeError, RecursionError)


@dataclass(frozen=True)
class Shard:
    location: str
    samples: int
    bytes: int | None = None

    @property
    def name(self) -> str:
        return file_name(self.location)


def index_entry(name: str, samples: int, size: int | None = None) -> Shard:
    is_neighbour = name == os.path.basename(name)  # An index may name no other file.
    if not is_neighbour or type(samples) is not int or samples < 0:
        raise ValueError(f"bad entry for {name}")
    return Shard(name, samples, size)


def read_small_file(location: Location) -> bytes:
    with open_location(location) as file:
        data = file.read(MOST_INDEX_BYTES + 1)
    if len(data) > MOST_INDEX_BYTES:
        raise UsageError(
            f"{location} is over {MOST_INDEX_BYTES >> 20} MiB, the limit for an index. "
            "Check that it is the right file."
        )
    return data


def timm_splits(info: Any) -> list[list[Shard]]:
    return [
        [
            index_entry(name, samples)
            for name, samples in zip(split["filenames"], split["shard_lengths"], strict=True)
        ]
        for split in info["splits"].values()
    ]


def read_index(location: Location) -> dict[str, Shard]:
    """The shards of our index, or of timm's, by name."""
    try:
        index = json.loads(read_small_file(location))
        if "splits" in index and "format" not in index:
            return {shard.name: shard for split in timm_splits(index) for shard in split}
        if index["format"] > INDEX_FORMAT:
            raise UsageError(f"{location} has the newer format {index['format']}. Upgrade.")
        return {
            e["name"]: index_entry(e["name"], e["samples"], e["bytes"]) for e in index["shards"]
        }
    except (UsageError, FileNotFoundError):
        raise
    except (OSError, *MALFORMED) as error:
        raise UsageError(
            f"Cannot read the index {location} ({type(error).__name__}: {error}). "
            "Check that it is the right file, or remove it and run `ddp-tutorial index`."
        ) from None


class Catalogue:
    """What is recorded about the shards of one folder. Each file is read when first needed."""

    def __init__(self, index_location: Location) -> None:
        self.index_location = index_location
        self.refusal: Refused | None = None

    @cached_property
    def index(self) -> dict[str, Shard] | None:
        if self.index_location.is_remote:
            check_request(self.index_location)  # Before a malformed one is taken apart.
        # A shard's signature may be good for the whole folder, or for that shard alone.
        choices = dict.fromkeys([self.index_location, self.index_location.unsigned()])
        for location in choices:
            try:
                return read_index(location)
            except Refused as error:
                # Go on after a 403 too: it is what S3 says of a file that it does not have.
                if error.code == 401 and len(choices) == 1:
                    raise
                self.refusal = self.refusal or error
            except FileNotFoundError:
                pass
        return None

    @cached_property
    def splits(self) -> list[list[Shard]]:
        for name in TIMM_INFO_NAMES:
            info = foreign_json(self.index_location.beside(name))
            with suppress(*MALFORMED):  # Not there, or some other program's file of that name.
                return timm_splits(info)
        return []

    @cached_property
    def timm_shards(self) -> dict[str, Shard]:
        return {shard.name: shard for split in self.splits for shard in split}

    def look_up(self, shard: Location) -> Shard | None:
        if self.index is None:
            return self.timm_shards.get(shard.name) or img2dataset_entry(shard)
        if shard.name not in self.index:
            raise UsageError(
                f"The index {self.index_location} is stale: it lacks {shard.name}. {REINDEX_ADVICE}"
            )
        return self.index[shard.name]

    def no_index_error(self) -> UsageError:
        cause = f"There is no index at {self.index_location}. Make"
        if self.refusal and self.refusal.code != 404:
            cause = f"{self.refusal} If there is no index at that URL, make"
        return UsageError(
            f"{cause} one with `ddp-tutorial index SHARDS -o FILE` and pass it as the index, or "
            "name the shards and resample."
        )


def foreign_json(location: Location) -> Any:
    """None if it is missing or is not JSON: the shards can still be counted by reading them."""
    try:
        data = read_small_file(location)
    except (OSError, Refused):
        return None
    try:
        return json.loads(data)
    except MALFORMED:
        return None


def img2dataset_entry(shard: Location) -> Shard | None:
    stats = foreign_json(shard.beside(f"{shard.name.partition('.tar')[0]}_stats.json"))
    try:
        return index_entry(shard.name, stats["successes"])  # Its "count" includes failed downloads.
    except MALFORMED:
        return None
