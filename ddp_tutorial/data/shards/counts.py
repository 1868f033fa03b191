"""Reading the files that record how many samples a shard holds: ours, timm's and img2dataset's."""

import json
import os
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from ddp_tutorial.data.shards.fetching import (
    REINDEX_ADVICE,
    HttpStatusError,
    open_location,
    validate_request,
)
from ddp_tutorial.data.shards.locations import Location, file_name
from ddp_tutorial.errors import UsageError

INDEX_FORMAT = 1
INDEX_NAME = "index.json"
TIMM_INFO_NAMES = ("_info.json", "info.json")
MAX_INDEX_BYTES = 128 << 20
MALFORMED_JSON_ERRORS = (ValueError, KeyError, TypeError, AttributeError, RecursionError)


@dataclass(frozen=True)
class Shard:
    location: str
    samples: int
    bytes: int | None = None

    @property
    def name(self) -> str:
        return file_name(self.location)


def index_entry(name: str, samples: int, size: int | None = None) -> Shard:
    in_same_folder = name == os.path.basename(name)  # An index must not point to other folders.
    if not in_same_folder or type(samples) is not int or samples < 0:
        raise ValueError(f"bad entry for {name}")
    return Shard(name, samples, size)


def read_metadata_file(location: Location) -> bytes:
    with open_location(location) as file:
        data = file.read(MAX_INDEX_BYTES + 1)
    if len(data) > MAX_INDEX_BYTES:
        raise UsageError(
            f"{location} is larger than {MAX_INDEX_BYTES >> 20} MiB, the limit for an index. "
            "Check that it is the right file."
        )
    return data


def parse_timm_splits(info: Any) -> list[list[Shard]]:
    splits = []
    for split in info["splits"].values():
        entries = zip(split["filenames"], split["shard_lengths"], strict=True)
        splits.append([index_entry(name, samples) for name, samples in entries])
    return splits


def read_index(location: Location) -> dict[str, Shard]:
    """Read our index.json or timm's _info.json, and return its shards by file name."""
    try:
        index = json.loads(read_metadata_file(location))
        if "splits" in index and "format" not in index:
            return {shard.name: shard for split in parse_timm_splits(index) for shard in split}
        if index["format"] > INDEX_FORMAT:
            raise UsageError(
                f"{location} has the newer format {index['format']}. Upgrade ddp-tutorial."
            )
        return {
            entry["name"]: index_entry(entry["name"], entry["samples"], entry["bytes"])
            for entry in index["shards"]
        }
    except (UsageError, FileNotFoundError):
        raise
    except (OSError, *MALFORMED_JSON_ERRORS) as error:
        raise UsageError(
            f"Cannot read the index {location} ({type(error).__name__}: {error}). "
            "Check that it is the right file, or remove it and run `ddp-tutorial index`."
        ) from None


class FolderMetadata:
    """The recorded counts and splits of one folder's shards. Each file is read on first use."""

    def __init__(self, index_location: Location) -> None:
        self.index_location = index_location
        self.http_error: HttpStatusError | None = None

    @cached_property
    def index(self) -> dict[str, Shard] | None:
        """The index's shards by file name, or None if there is no index."""
        if self.index_location.is_remote:
            # Validate first: removing the query from a malformed URL could expose its password.
            validate_request(self.index_location)
        # A signature in the query may be valid for the whole folder, or for only one shard.
        candidates = dict.fromkeys([self.index_location, self.index_location.without_query()])
        for location in candidates:
            try:
                return read_index(location)
            except HttpStatusError as error:
                # A 403 is not final, because S3 also returns it for a file that does not exist.
                if error.status == 401 and len(candidates) == 1:
                    raise
                self.http_error = self.http_error or error
            except FileNotFoundError:
                pass
        return None

    @cached_property
    def timm_splits(self) -> list[list[Shard]]:
        for name in TIMM_INFO_NAMES:
            info = read_optional_json(self.index_location.with_name(name))
            # The file may be missing, or be another program's file of the same name.
            with suppress(*MALFORMED_JSON_ERRORS):
                return parse_timm_splits(info)
        return []

    @cached_property
    def timm_shards(self) -> dict[str, Shard]:
        return {shard.name: shard for split in self.timm_splits for shard in split}

    def look_up(self, shard: Location) -> Shard | None:
        if self.index is None:
            return self.timm_shards.get(shard.name) or img2dataset_entry(shard)
        if shard.name not in self.index:
            raise UsageError(
                f"The index {self.index_location} is stale: it lacks {shard.name}. {REINDEX_ADVICE}"
            )
        return self.index[shard.name]

    def no_index_error(self) -> UsageError:
        advice = (
            "one with `ddp-tutorial index SHARDS -o FILE` and pass it as the index, "
            "or list the shards and use resampling."
        )
        if self.http_error and self.http_error.status != 404:
            return UsageError(f"{self.http_error} If there is no index at that URL, make {advice}")
        return UsageError(f"There is no index at {self.index_location}. Make {advice}")


def read_optional_json(location: Location) -> Any:
    """Return None for a missing or invalid file, since shards can still be counted by reading."""
    try:
        data = read_metadata_file(location)
    except (OSError, HttpStatusError):
        return None
    try:
        return json.loads(data)
    except MALFORMED_JSON_ERRORS:
        return None


def img2dataset_entry(shard: Location) -> Shard | None:
    stem = shard.name.partition(".tar")[0]
    stats = read_optional_json(shard.with_name(f"{stem}_stats.json"))
    try:
        return index_entry(shard.name, stats["successes"])  # Its "count" includes failed downloads.
    except MALFORMED_JSON_ERRORS:
        return None
