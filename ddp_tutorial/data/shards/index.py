"""Finding shards, and knowing how many samples each one holds."""

import json
import os
from pathlib import Path

from ddp_tutorial.data.shards.counts import INDEX_FORMAT, INDEX_NAME, Catalogue, Shard
from ddp_tutorial.data.shards.fetching import REINDEX_ADVICE, HttpFile
from ddp_tutorial.data.shards.locations import Location, ShardNames, as_locations
from ddp_tutorial.data.shards.patterns import (
    MOST_SHARDS,
    expand_pattern,
    refuse_mixed_splits,
    splits_by_name,
)
from ddp_tutorial.data.shards.tars import open_shard, tar_samples
from ddp_tutorial.errors import UsageError
from ddp_tutorial.files import atomic_write

TAR_SUFFIXES = (".tar", ".tar.gz", ".tgz")


def find_shards(patterns: list[Location], *, to_index: bool = False) -> list[Location]:
    """Expand brace patterns and folders."""
    found: list[Location] = []
    for pattern in patterns:
        for location in expand_pattern(pattern):
            if location.is_remote and not location.name:
                found += shards_in_folder(location, to_index)
            elif os.path.isdir(location.address):
                found += shards_in_folder(location.at(os.path.join(location.address, "")), to_index)
            elif location.is_remote or os.path.isfile(location.address):
                found.append(location)
            else:
                raise UsageError(
                    f"The shard {location} is missing. Give files or http(s) URLs that exist."
                )
        if len(found) > MOST_SHARDS:
            raise UsageError(f"These are over {MOST_SHARDS} shards, the limit. Name fewer.")
    if not found:
        places = ", ".join(map(str, patterns)) or "an empty list"
        raise UsageError(f"There is no shard in {places}. Give .tar files, or a folder of them.")
    if len(set(found)) < len(found):
        raise UsageError("A shard is listed twice, so its samples would repeat. List each once.")
    return found


def shards_in_folder(folder: Location, to_index: bool) -> list[Location]:
    """To be indexed, a folder may mix splits, and may have lost shards."""
    catalogue = Catalogue(folder.beside(INDEX_NAME))
    if not folder.is_remote:
        files = os.listdir(folder.address)
        names = {name for name in files if name.endswith(TAR_SUFFIXES) and name[0] != "."}
    elif catalogue.index is not None:
        names = set(catalogue.index)
    elif catalogue.splits:
        names = set(catalogue.timm_shards)
    else:
        raise catalogue.no_index_error()
    if not to_index:
        check_folder(folder, names, catalogue)
    return [folder.beside(name) for name in sorted(names)]


def check_folder(folder: Location, names: set[str], catalogue: Catalogue) -> None:
    """It must hold one split, and all of it."""
    is_listed_by_index = folder.is_remote and catalogue.index is not None
    splits = [] if is_listed_by_index else catalogue.splits
    listed = {frozenset(shard.name for shard in split) for split in splits}
    present = [split for split in listed if split & names]  # People often fetch only one.
    refuse_mixed_splits(folder, sorted(sorted(split & names) for split in present))
    refuse_mixed_splits(folder, splits_by_name(names))
    expected = set().union(*present) if catalogue.index is None else set(catalogue.index)
    if lost := expected - names:
        raise UsageError(
            f"The shard {folder.beside(min(lost))} is missing, though the index beside it lists "
            "it. Restore it, or run `ddp-tutorial index` to use the shards that are there."
        )


def count_shard(location: Location) -> Shard:
    with open_shard(location) as file:
        samples = sum(1 for _ in tar_samples(file, location))
        if isinstance(file.raw, HttpFile):
            return Shard(str(location), samples, file.raw.size)
    return Shard(location.address, samples, os.path.getsize(location.address))


def counted_shards(locations: list[Location], index: Location | None = None) -> list[Shard]:
    """Counts from `index`, or from the files beside each shard, or else by reading local shards."""
    catalogues: dict[str, Catalogue] = {}
    shards = []
    for location in locations:
        source = index or location.beside(INDEX_NAME)
        catalogue = catalogues.setdefault(str(source), Catalogue(source))
        if index and catalogue.index is None:
            raise catalogue.no_index_error()
        shard = catalogue.look_up(location)
        if shard is None and location.is_remote:
            raise catalogue.no_index_error()
        if shard is None:
            shard = count_shard(location)
        if not location.is_remote:  # A remote shard's size is checked when it is fetched.
            size = os.path.getsize(location.address)
            if shard.bytes not in (None, size):
                raise UsageError(
                    f"{location} has {size} bytes but {source} says {shard.bytes}: the shard is "
                    f"damaged, or the index is stale. {REINDEX_ADVICE}"
                )
        shards.append(shard)
    return shards


def write_index(shards: list[Shard], path: Path) -> None:
    entries = [{"name": s.name, "samples": s.samples, "bytes": s.bytes} for s in shards]
    if len({shard.name for shard in shards}) < len(shards):
        raise UsageError("Two shards have the same file name. Index one folder at a time.")
    with atomic_write(path) as file:
        file.write(
            json.dumps({"format": INDEX_FORMAT, "shards": entries}, indent=1).encode() + b"\n"
        )


def index_shards(names: ShardNames, path: Path | None = None) -> tuple[list[Shard], Path]:
    """Count the shards, and record them. Entries for other shards that are still there are kept."""
    patterns = as_locations(names)
    del names  # A report of this frame's variables would show a signed URL.
    locations = find_shards(patterns, to_index=True)
    are_remote = any(location.is_remote for location in locations)
    if path is None:
        paths = {Path(str(location.beside(INDEX_NAME))) for location in locations}
        if are_remote or len(paths) > 1:
            raise UsageError("These shards are not in one local folder. Name the index with -o.")
        path = paths.pop()
    earlier = Catalogue(Location(str(path), {})).index or {}
    shards = [count_shard(location) for location in locations]
    counted = {shard.name for shard in shards}
    kept = [
        shard
        for name, shard in earlier.items()
        if name not in counted
        and (are_remote or shard.bytes is None or path.with_name(name).exists())
    ]
    write_index(sorted(kept + shards, key=lambda shard: shard.name), path)
    return shards, path
