"""A dataset of image files, with one subfolder for each class."""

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

MAX_DECODED_AT_START = 1000


class ImageFolderDataset(Dataset[tuple[torch.Tensor, int]]):
    """Images in `train/CLASS` and `test/CLASS`, or in `CLASS` with every fifth one held out."""

    def __init__(self, folder: Path, split: str, shape: tuple[int, int, int]) -> None:
        layout = find_layout(folder)
        train = layout.train
        source = train if split == "train" else layout.test
        if source is None:
            raise UsageError(
                f"{folder} has no test or val folder with a subfolder for each class. Sort the "
                f"test images by class, or give {train.path} to hold out a fifth of its images."
            )
        self.shape = shape
        self.classes = [path.name for path in train.folders]
        self.samples: list[tuple[Path, int]] = []
        labels = {name: label for label, name in enumerate(self.classes)}
        hold_out_fifth = layout.test is train
        for subfolder, paths in images_by_class(source).items():
            if subfolder.name not in labels:
                raise UsageError(
                    f"{subfolder} is not a class in {train.path}. Add it there, or remove it."
                )
            if hold_out_fifth and split == "test":
                paths = paths[4::5]
            elif hold_out_fifth:
                del paths[4::5]
            label = labels[subfolder.name]
            self.samples += [(path, label) for path in paths]
        if not self.samples:
            contents = "at least five images" if hold_out_fifth else "its images"
            raise UsageError(
                f"Found no {split} images in {source.path}. It needs IDX files, or one subfolder "
                f"for each class with {contents}."
            )
        report_paths("Skipped, because it is outside the train and test splits", layout.skipped)
        check_for_truncated_files([path for path, _ in self.samples])

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        path, label = self.samples[index]
        with report_read_errors(path):
            return decode_image(path, self.shape), label


def images_by_class(source: Listing) -> dict[Path, list[Path]]:
    """List each class folder's images, at any depth, in the order of torchvision's ImageFolder."""
    images = {}
    others = list(source.others)
    subfolder_names = set()
    for folder in source.folders:
        tree = sorted(list_tree(folder), key=lambda listing: str(listing.path))
        reject_nested_splits(tree)
        subfolder_names.add(tuple(path.name for path in tree[0].folders))
        images[folder] = [path for listing in tree for path in listing.images]
        others += [path for listing in tree for path in listing.others]
    # If all folders have the same subfolders, they may be splits with unusual names, or a wrapper.
    if len(subfolder_names) == 1 and len(subfolder_names.pop()) > 1:
        report_paths(
            "Treated as a class, although its subfolders may be the classes", source.folders
        )
    if any(images.values()):
        empty = [folder for folder, paths in images.items() if not paths]
        report_paths("Skipped, because it is not in a class folder", source.images)
        report_paths("Kept as a class, although it has no images", empty)
    report_paths("Skipped, because it is hidden, a looping link or not a supported image", others)
    return images


def reject_nested_splits(tree: list[Listing]) -> None:
    for listing in tree:
        training, held_out = split_folders(listing)
        if training and held_out:
            raise UsageError(
                f"{listing.path} has splits of its own, which would be mixed. Give that folder, "
                "or arrange the images as train/CLASS and test/CLASS."
            )


def check_for_truncated_files(paths: list[Path]) -> None:
    """Decode the files that may be truncated, so that one fails now and not during training."""
    suspects = (path for path in paths if not has_end_marker(path))
    animated = []
    for path in itertools.islice(suspects, MAX_DECODED_AT_START):
        with report_read_errors(path):
            decode_image(path, None)
        with Image.open(path) as image:
            if image.format in ("AVIF", "GIF", "WEBP") and getattr(image, "is_animated", False):
                animated.append(path)
    report_paths("Only the first frame is read", animated)


def has_end_marker(path: Path) -> bool:
    """Return whether the file ends like a complete JPEG or PNG. Much faster than decoding it."""
    try:
        with open(path, "rb", buffering=0) as file:
            file.seek(-8, os.SEEK_END)
            return file.read(8).endswith((b"\xff\xd9", b"IEND\xaeB`\x82"))
    except OSError:
        return False


@contextmanager
def report_read_errors(path: Path) -> Iterator[None]:
    """Turn an error in reading the image into a UsageError that names the file."""
    try:
        yield
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        raise UsageError(f"Cannot read {path} ({error}). Replace or remove it.") from None
