"""Working out which folders of an image dataset are splits, and which are classes."""

import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from ddp_tutorial.data.images.listing import Listing, contains_images, list_folder, report_paths
from ddp_tutorial.errors import UsageError

SPLIT_FOLDER_NAME = re.compile(
    r"(?P<prefix>.*[-_ .])?"
    r"(?:(?P<train>train(?:ing)?)|test(?:ing)?|val(?:id|idate|idation)?|eval(?:uation)?|dev)"
    r"[-_ ]?(?:set|data|dataset|images|imgs)?[-_ ]?\d*",
    re.IGNORECASE,
)
USUAL_SPLIT_NAMES = ("train", "test", "val")


@dataclass
class FolderLayout:
    """The folder that holds each split's class folders.

    If `test` is `train`, every fifth image is held out. If it is None, there is no test split.
    """

    train: Listing
    test: Listing | None
    skipped: list[Path]


def find_layout(folder: Path) -> FolderLayout:
    skipped: list[Path] = []
    root = skip_wrapper_folders(folder, skipped)
    training, held_out = split_folders(root)
    if not has_splits(root, training, held_out):
        report_paths("Treated as a class, although it is named like a split", training + held_out)
        return FolderLayout(root, root, skipped)

    train = skip_wrapper_folders(training[0], skipped)
    skipped += [path for path in root.folders if path not in (training[0], *held_out)]
    skipped += root.images + root.others
    classes = {path.name for path in train.folders}
    for candidate in held_out:
        if test := find_labelled(candidate, classes, skipped):
            skipped += [path for path in held_out if path != candidate]
            return FolderLayout(train, test, skipped)
    # With an unlabelled test/ or val/, all of train/ is trained on. Snapshots depend on this.
    if training[0].name == "train" and any(path.name in USUAL_SPLIT_NAMES for path in held_out):
        return FolderLayout(train, None, skipped + held_out)
    report_paths("No class folders here, so a fifth of the training set is held out", held_out)
    return FolderLayout(train, train, skipped)


def split_folders(listing: Listing) -> tuple[list[Path], list[Path]]:
    """Return the subfolders named like training sets and like held-out sets, likeliest first."""
    folders = sorted(listing.folders, key=lambda path: path.name not in USUAL_SPLIT_NAMES)
    matches = {path: match for path in folders if (match := SPLIT_FOLDER_NAME.fullmatch(path.name))}
    prefixes = Counter(match["prefix"] for match in matches.values())
    training: list[Path] = []
    held_out: list[Path] = []
    for path, match in matches.items():
        # seg_train beside seg_test is a split, but bullet_train on its own is a class.
        if match["prefix"] is None or prefixes[match["prefix"]] > 1:
            (training if match["train"] else held_out).append(path)
    return training, held_out


def has_splits(root: Listing, training: list[Path], held_out: list[Path]) -> bool:
    """Return whether the subfolders of `root` are splits rather than classes.

    The names alone do not decide it: `train` may be a class next to `bus`, and `valid` may be a
    class next to `invalid`.
    """
    candidates = training + held_out
    with_subfolders = [path for path in candidates if list_folder(path).folders]
    if training and held_out and training[0] in with_subfolders:
        return True
    other_folders = [path for path in root.folders if path not in candidates]
    if training and not any(contains_images(path) for path in other_folders):
        return True
    if with_subfolders:
        raise UsageError(
            f"Cannot tell whether {with_subfolders[0]} is a split or a class. If it is a split, "
            "give that folder, or name the splits train and test. If it is a class, rename it."
        )
    return False


def skip_wrapper_folders(folder: Path, skipped: list[Path]) -> Listing:
    """Descend through folders with only one subfolder, which unzipping often creates."""
    outer = list_folder(folder)
    if len(outer.folders) != 1:
        return outer
    inner = list_folder(outer.folders[0])
    has_split_names = any(split_folders(outer) + split_folders(inner))
    if not inner.folders or (inner.images and not has_split_names):
        return outer
    skipped += outer.images + outer.others
    return skip_wrapper_folders(inner.path, skipped)


def find_labelled(folder: Path, classes: set[str], skipped: list[Path]) -> Listing | None:
    """Return the folder, or one that it wraps, if it has a subfolder for any of the classes."""
    listing = list_folder(folder)
    if any(path.name in classes for path in listing.folders):
        return listing
    if len(listing.folders) == 1 and (inner := find_labelled(listing.folders[0], classes, skipped)):
        skipped += listing.images + listing.others
        return inner
    return None
