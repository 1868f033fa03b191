"""Reading a folder of pictures that has one subfolder for each class."""

import itertools
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from PIL import Image
from torch.utils.data import Dataset

from ddp_tutorial.data.images.decoding import decode_image
from ddp_tutorial.data.images.layout import find_layout, split_folders
from ddp_tutorial.data.images.listing import Listing, list_tree, report_paths
from ddp_tutorial.errors import UsageError

MOST_DECODED_AT_START = 1000


class Photos(Dataset[tuple[torch.Tensor, int]]):
    """Pictures under `train/CLASS` and `test/CLASS`, or under `CLASS` with every fifth held out."""

    def __init__(self, folder: Path, split: str, shape: tuple[int, int, int]) -> None:
        layout = find_layout(folder)
        train = layout.train
        source = train if split == "train" else layout.test
        if source is None:
            raise UsageError(
                f"{folder} has no test or val folder with a subfolder for each class. Sort its "
                f"pictures into those, or give {train.path} to hold out a fifth of that."
            )
        self.shape = shape
        self.classes = [path.name for path in train.folders]
        self.samples: list[tuple[Path, int]] = []
        labels = {name: label for label, name in enumerate(self.classes)}
        hold_out_fifth = layout.test is train
        for subfolder, paths in pictures_by_class(source).items():
            if subfolder.name not in labels:
                raise UsageError(
                    f"{subfolder} is no class in {train.path}. Add it there, or remove it."
                )
            if hold_out_fifth and split == "test":
                paths = paths[4::5]
            elif hold_out_fifth:
                del paths[4::5]
            label = labels[subfolder.name]
            self.samples += [(path, label) for path in paths]
        if not self.samples:
            enough = "at least five pictures" if hold_out_fifth else "its pictures"
            raise UsageError(
                f"Found no {split} images in {source.path}. It needs IDX files, or one subfolder "
                f"for each class with {enough}."
            )
        report_paths("Left out, as outside the splits that are read", layout.unread)
        check_doubtful([path for path, _ in self.samples])

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        path, label = self.samples[index]
        with naming_picture(path):
            return decode_image(path, self.shape), label


def pictures_by_class(source: Listing) -> dict[Path, list[Path]]:
    """Each class folder's pictures, at any depth, in the order of torchvision's ImageFolder."""
    pictures = {}
    others = list(source.others)
    subfolder_names = set()
    for folder in source.folders:
        tree = sorted(list_tree(folder), key=lambda listing: str(listing.path))
        refuse_inner_splits(tree)
        subfolder_names.add(tuple(path.name for path in tree[0].folders))
        pictures[folder] = [path for listing in tree for path in listing.pictures]
        others += [path for listing in tree for path in listing.others]
    # The same subfolders in each: perhaps splits under names that we do not know, or a wrapper.
    if len(subfolder_names) == 1 and len(subfolder_names.pop()) > 1:
        report_paths("Read as a class, though its subfolders may be the classes", source.folders)
    if any(pictures.values()):
        empty = [folder for folder, paths in pictures.items() if not paths]
        report_paths("Left out, as in no class folder", source.pictures)
        report_paths("Kept as a class, with no pictures", empty)
    report_paths("Left out, as hidden, a looping link or no picture that Pillow reads", others)
    return pictures


def refuse_inner_splits(tree: list[Listing]) -> None:
    for listing in tree:
        training, held_out = split_folders(listing)
        if training and held_out:
            raise UsageError(
                f"{listing.path} has splits of its own, which would be mixed. Give that folder, "
                "or arrange the pictures as train/CLASS and test/CLASS."
            )


def check_doubtful(paths: list[Path]) -> None:
    """A cut file should stop the job now, not an hour into training."""
    doubtful = (path for path in paths if not ends_properly(path))
    animated = []
    for path in itertools.islice(doubtful, MOST_DECODED_AT_START):
        with naming_picture(path):
            decode_image(path, None)
        with Image.open(path) as picture:
            if picture.format in ("AVIF", "GIF", "WEBP") and getattr(picture, "is_animated", False):
                animated.append(path)
    report_paths("Only the first frame is read", animated)


def ends_properly(path: Path) -> bool:
    """Whether the file has the last bytes of a whole JPEG or PNG: far quicker than decoding it."""
    try:
        with open(path, "rb", buffering=0) as file:
            file.seek(-8, os.SEEK_END)
            return file.read(8).endswith((b"\xff\xd9", b"IEND\xaeB`\x82"))
    except OSError:
        return False


@contextmanager
def naming_picture(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        raise UsageError(f"Cannot read {path} ({error}). Replace or remove it.") from None
