"""Listing image files in the order of torchvision's ImageFolder, and reporting skipped files."""

import functools
import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from ddp_tutorial.data.images.decoding import image_suffixes
from ddp_tutorial.errors import UsageError

# Files that operating systems and tools leave behind. They are skipped without a warning.
IGNORED_PREFIXES = ("._", ".DS_Store", ".git", ".ipynb_checkpoints", "__MACOSX", "@eaDir")
IGNORED_NAMES = ("Thumbs.db", "desktop.ini")


@dataclass
class Listing:
    """The entries of one folder, sorted by name."""

    path: Path
    folders: list[Path] = field(default_factory=list)
    images: list[Path] = field(default_factory=list)
    others: list[Path] = field(default_factory=list)


def list_folder(folder: Path) -> Listing:
    listing = Listing(folder)
    # scandir gives each entry's type without a system call, which matters for a million files.
    for entry in sorted(os.scandir(folder), key=lambda entry: os.path.normcase(entry.name)):
        if entry.name.startswith(IGNORED_PREFIXES) or entry.name in IGNORED_NAMES:
            continue
        path = folder / entry.name
        if entry.name.startswith("."):
            listing.others.append(path)
        elif entry.is_symlink() and not os.path.exists(path):
            raise UsageError(f"{path} is a broken link to {path.readlink()}. Fix or remove it.")
        elif entry.is_dir() and not (entry.is_symlink() and is_looping_link(path)):
            listing.folders.append(path)
        elif entry.is_file() and path.suffix.lower() in image_suffixes():
            listing.images.append(path)
        else:
            listing.others.append(path)
    return listing


def is_looping_link(link: Path) -> bool:
    """Return whether the link points to a folder that contains the link itself."""
    target = link.resolve()
    return any(
        parent.resolve().is_relative_to(target) for parent in Path(os.path.abspath(link)).parents
    )


def list_tree(folder: Path) -> Iterator[Listing]:
    listing = list_folder(folder)
    yield listing
    for subfolder in listing.folders:
        yield from list_tree(subfolder)


def contains_images(folder: Path) -> bool:
    return any(listing.images for listing in list_tree(folder))


def report_paths(message: str, paths: list[Path]) -> None:
    """Print one warning line per node, however many paths and ranks there are."""
    if paths and os.environ.get("LOCAL_RANK", "0") == "0":
        more = f" and {len(paths) - 1:,} more" if len(paths) > 1 else ""
        report_once(f"{message}: {paths[0]}{more}.")


@functools.cache  # Loading the train and test splits produces the same warnings.
def report_once(line: str) -> None:
    print(line, file=sys.stderr, flush=True)
