"""Finding shards, counting their samples, and writing the counts to an index."""

import json
import os
from pathlib import Path

from ddp_tutorial.data.shards.counts import INDEX_FORMAT, INDEX_NAME, FolderMetadata, Shard
from ddp_tutorial.data.shards.fetching import REINDEX_ADVICE
from ddp_tutorial.data.shards.locations import Location, ShardNames, as_locations
from ddp_tutorial.data.shards.patterns import (
    MAX_SHARDS,
    expand_pattern,
    reject_mixed_splits,
    splits_by_name,
)
from ddp_tutorial.data.shards.tars import open_shard, tar_samples
from ddp_tutorial.errors import UsageError
from ddp_tutorial.files import atomic_write

TAR_SUFFIXES = (".tar", ".tar.gz", ".tgz")


def find_shards(patterns: list[Location], *, check_folders: bool = True) -> list[Location]:
    """Expand brace patterns and folders into a list of shards.

    With `check_folders`, each folder must hold exactly one complete split.
    """
    found: list[Location] = []
    for pattern in patterns:
        for location in expand_pattern(pattern):
            if location.is_remote and not location.name:
                found += shards_in_folder(location, check_folders)
            elif os.path.isdir(location.address):
                folder = location.with_address(os.path.join(location.address, ""))
                found += shards_in_folder(folder, check_folders)
            elif location.is_remote or os.path.isfile(location.address):
                found.append(location)
            else:
                raise UsageError(
                    f"The shard {location} is missing. Give files or http(s) URLs that exist."
                )
        if len(found) > MAX_SHARDS:
            raise UsageError(f"The list has more than {MAX_SHARDS} shards, the limit. Use fewer.")
    if not found:
        given = ", ".join(map(str, patterns)) or "an empty list"
        raise UsageError(f"There is no shard in {given}. Give .tar files, or a folder of them.")
    if len(set(found)) < len(found):
        raise UsageError("A shard is listed twice, so its samples would repeat. List each once.")
    return found


def shards_in_folder(folder: Location, check: bool) -> list[Location]:
    """List a folder's shards. HTTP has no directory listing, so a remote folder needs an index."""
    metadata = FolderMetadata(folder.with_name(INDEX_NAME))
    if not folder.is_remote:
        files = os.listdir(folder.address)
        names = {name for name in files if name.endswith(TAR_SUFFIXES) and not name.startswith(".")}
    elif metadata.index is not None:
        names = set(metadata.index)
    elif metadata.timm_splits:
        names = set(metadata.timm_shards)
    else:
        raise metadata.no_index_error()
    if check:
        check_one_complete_split(folder, names, metadata)
    return [folder.with_name(name) for name in sorted(names)]


def check_one_complete_split(folder: Location, names: set[str], metadata: FolderMetadata) -> None:
    is_listed_by_index = folder.is_remote and metadata.index is not None
    timm_splits = [] if is_listed_by_index else metadata.timm_splits
    recorded_splits = {frozenset(shard.name for shard in split) for split in timm_splits}
    # People often download only one of a dataset's splits.
    present_splits = [split for split in recorded_splits if split & names]
    reject_mixed_splits(folder, sorted(sorted(split & names) for split in present_splits))
    reject_mixed_splits(folder, splits_by_name(names))

    expected = set().union(*present_splits) if metadata.index is None else set(metadata.index)
    if missing := expected - names:
        raise UsageError(
            f"The shard {folder.with_name(min(missing))} is missing, although the folder's index "
            "lists it. Restore it, or run `ddp-tutorial index` to use the shards that are there."
        )


def count_shard(location: Location) -> Shard:
    """Read the whole shard to find its number of samples and its size."""
    with open_shard(location) as file:
        samples = sum(1 for _ in tar_samples(file, location))
        if location.is_remote:
            return Shard(str(location), samples, file.raw.size)  # type: ignore[attr-defined]
    return Shard(location.address, samples, os.path.getsize(location.address))


def counted_shards(locations: list[Location], index: Location | None = None) -> list[Shard]:
    """Return each shard with its number of samples.

    The counts come from `index`, or else from the metadata in each shard's folder. A local shard
    that has neither is read and counted.
    """
    metadata_by_index: dict[str, FolderMetadata] = {}
    shards = []
    for location in locations:
        index_location = index or location.with_name(INDEX_NAME)
        metadata = metadata_by_index.setdefault(str(index_location), FolderMetadata(index_location))
        if index and metadata.index is None:
            raise metadata.no_index_error()
        shard = metadata.look_up(location)
        if shard is None and location.is_remote:
            raise metadata.no_index_error()
        if shard is None:
            shard = count_shard(location)
        if not location.is_remote:  # A remote shard's size is checked when it is downloaded.
            size = os.path.getsize(location.address)
            if shard.bytes not in (None, size):
                raise UsageError(
                    f"{location} has {size} bytes but {index_location} says {shard.bytes}: the "
                    f"shard is damaged, or the index is stale. {REINDEX_ADVICE}"
                )
        shards.append(shard)
    return shards


def write_index(shards: list[Shard], path: Path) -> None:
    if len({shard.name for shard in shards}) < len(shards):
        raise UsageError("Two shards have the same file name. Index one folder at a time.")
    entries = [
        {"name": shard.name, "samples": shard.samples, "bytes": shard.bytes} for shard in shards
    ]
    text = json.dumps({"format": INDEX_FORMAT, "shards": entries}, indent=1)
    with atomic_write(path) as file:
        file.write(text.encode() + b"\n")


def index_shards(names: ShardNames, path: Path | None = None) -> tuple[list[Shard], Path]:
    """Count the shards' samples and write an index. Return the shards and the index's path.

    If the index exists already, its entries for other shards are kept, unless those are gone.
    """
    patterns = as_locations(names)
    del names  # A traceback that shows local variables would reveal a signed URL.
    # Indexing a folder that mixes splits or lacks shards is allowed; only streaming it is not.
    locations = find_shards(patterns, check_folders=False)
    any_remote = any(location.is_remote for location in locations)
    if path is None:
        paths = {Path(str(location.with_name(INDEX_NAME))) for location in locations}
        if any_remote or len(paths) > 1:
            raise UsageError("These shards are not in one local folder. Name the index with -o.")
        path = paths.pop()
    old_index = FolderMetadata(Location(str(path), {})).index or {}
    shards = [count_shard(location) for location in locations]
    counted_names = {shard.name for shard in shards}
    kept = [
        shard
        for name, shard in old_index.items()
        if name not in counted_names
        and (any_remote or shard.bytes is None or path.with_name(name).exists())
    ]
    write_index(sorted(kept + shards, key=lambda shard: shard.name), path)
    return shards, path
