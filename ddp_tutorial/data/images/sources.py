"""Loading the dataset that `--data` names."""

import os
from pathlib import Path

from filelock import FileLock

from ddp_tutorial.data.images.bundled import DEFAULT_SOURCE, sample_images
from ddp_tutorial.data.images.folders import ImageFolderDataset
from ddp_tutorial.data.images.idx import idx_images
from ddp_tutorial.data.images.memory import Images, synthetic_images
from ddp_tutorial.errors import UsageError

DOWNLOADS = {"mnist": "MNIST", "fashion-mnist": "FashionMNIST"}


def load_images(
    source: str | Path = DEFAULT_SOURCE,
    split: str = "train",
    *,
    shape: tuple[int, int, int] = (1, 28, 28),
) -> Images | ImageFolderDataset:
    """Return a dataset of (image, label) pairs, with the class names in `.classes`.

    Images are float tensors, channels first, with values from 0 to 1. `split` is "train" or
    "test". `source` is one of:

    - "sample": 2,048 training and 1,000 test images of Fashion-MNIST, bundled with the package.
    - "synthetic": the same numbers of generated images.
    - "mnist" or "fashion-mnist": downloaded once, to ~/.cache/ddp-tutorial, or to
      $XDG_CACHE_HOME/ddp-tutorial if that variable is set.
    - A folder of IDX files, plain or gzipped, with images of 28 by 28 pixels.
    - A folder with one subfolder of images per class. Only these images are resized and
      centre-cropped to `shape`, which is (channels, height, width).

    docs/formats.md describes the folder layouts and pixel formats that are accepted.
    """
    if split not in ("train", "test"):
        raise UsageError(f"Unknown split {split!r}. Use train or test.")
    if source == "sample":
        return sample_images(split)
    if source == "synthetic":
        return synthetic_images(split)
    if source in DOWNLOADS:
        return idx_images(download_once(DOWNLOADS[str(source)]), split)
    folder = Path(source).expanduser()
    try:
        if any("ubyte" in path.name for path in folder.iterdir()):
            return idx_images(folder, split)
        return ImageFolderDataset(folder, split, shape)
    except OSError as error:
        raise UsageError(
            f"Cannot read the folder {error.filename}: {error.strerror}. "
            f"Give a folder of images, or one of {DEFAULT_SOURCE}, mnist and fashion-mnist."
        ) from None


def download_once(name: str) -> Path:
    """Download under a file lock, so that one rank downloads and the others reuse its files."""
    import torchvision

    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "ddp-tutorial"
    try:
        cache.mkdir(parents=True, exist_ok=True)
        with FileLock(cache / f"{name}.lock", timeout=600):
            return Path(getattr(torchvision.datasets, name)(cache, download=True).raw_folder)
    except (OSError, RuntimeError, EOFError) as error:
        raise UsageError(
            f"Cannot download {name} ({' '.join(str(error).split())}). Remove {cache / name} and "
            "try again, or pass a folder of its IDX files."
        ) from None
