"""Listing pictures in ImageFolder's order, and saying what is left out."""

import functools
import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from ddp_tutorial.data.images.decoding import image_suffixes
from ddp_tutorial.errors import UsageError

LITTER_PREFIXES = ("._", ".DS_Store", ".git", ".ipynb_checkpoints", "__MACOSX", "@eaDir")
LITTER_NAMES = ("Thumbs.db", "desktop.ini")


@dataclass
class Listing:
    """What one folder holds, sorted by name."""

    path: Path
    folders: list[Path] = field(default_factory=list)
    pictures: list[Path] = field(default_factory=list)
    others: list[Path] = field(default_factory=list)


def list_folder(folder: Path) -> Listing:
    listing = Listing(folder)
    # scandir knows each entry's kind without a system call, which counts at a million files.
    for entry in sorted(os.scandir(folder), key=lambda entry: os.path.normcase(entry.name)):
        if entry.name.startswith(LITTER_PREFIXES) or entry.name in LITTER_NAMES:
            continue
        path = folder / entry.name
        if entry.name.startswith("."):
            listing.others.append(path)
        elif entry.is_symlink() and not os.path.exists(path):
            raise UsageError(f"{path} is a broken link to {path.readlink()}. Mend or remove it.")
        elif entry.is_dir() and not (entry.is_symlink() and leads_back(path)):
            listing.folders.append(path)
        elif entry.is_file() and path.suffix.lower() in image_suffixes():
            listing.pictures.append(path)
        else:
            listing.others.append(path)
    return listing


def leads_back(link: Path) -> bool:
    """Whether following this link would bring us to it again."""
    target = link.resolve()
    return any(
        above.resolve().is_relative_to(target) for above in Path(os.path.abspath(link)).parents
    )


def list_tree(folder: Path) -> Iterator[Listing]:
    listing = list_folder(folder)
    yield listing
    for subfolder in listing.folders:
        yield from list_tree(subfolder)


def holds_pictures(folder: Path) -> bool:
    return any(listing.pictures for listing in list_tree(folder))


def report_paths(what: str, paths: list[Path]) -> None:
    """One line on each node, however many paths and ranks there are."""
    if paths and os.environ.get("LOCAL_RANK", "0") == "0":
        more = f" and {len(paths) - 1:,} more" if len(paths) > 1 else ""
        report_once(f"{what}: {paths[0]}{more}.")


@functools.cache  # Both splits come upon the same things.
def report_once(line: str) -> None:
    print(line, file=sys.stderr, flush=True)
