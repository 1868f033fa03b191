"""Packing a dataset into WebDataset shards."""

import io
import operator
import tempfile
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from webdataset import TarWriter

from ddp_tutorial.data.batches import require_at_least
from ddp_tutorial.data.images.decoding import decode_image, reject_multipage_tiff, to_8_bit
from ddp_tutorial.data.images.folders import ImageFolderDataset, report_read_errors
from ddp_tutorial.data.shards.index import INDEX_NAME, TAR_SUFFIXES, Shard, write_index
from ddp_tutorial.errors import UsageError
from ddp_tutorial.files import atomic_write, writable_folder

MAX_WRITTEN_SAMPLES = 10**9
PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA", "I;16", "I;16B")


def write_shards(
    dataset: Any, folder: str | Path, samples_per_shard: int = 1000, *, shuffle: bool = True
) -> list[Path]:
    """Write (image, label) pairs as tar files with an index, and return the tar files' paths.

    Call it from one process, with a folder that holds no shards yet. A sample's key is its index
    in `dataset`. The samples are shuffled before they are written, because a stream shuffles only
    within its buffer, and datasets are often sorted by class.

    An image is a PIL image, or a tensor of 1 or 3 channels that holds uint8 values or floats from
    0 to 1. Both are stored as PNG; a PIL mode that PNG lacks is converted, or rejected, as in
    `load_images`. From an image folder, JPEG and PNG files are copied unchanged, and other formats
    become PNGs at full size. The limit is 1,000,000,000 samples.
    """
    require_at_least(1, samples_per_shard=samples_per_shard, **{"len(dataset)": len(dataset)})
    if len(dataset) > MAX_WRITTEN_SAMPLES:  # The shuffled order is held in memory.
        raise UsageError(
            f"The dataset has {len(dataset):,} samples, and the limit is "
            f"{MAX_WRITTEN_SAMPLES:,}. Write parts of it to several folders."
        )
    folder = writable_folder(Path(folder).expanduser())
    if any(path.name.endswith((*TAR_SUFFIXES, INDEX_NAME)) for path in folder.iterdir()):
        raise UsageError(f"{folder} holds shards already. Choose another folder, or empty it.")
    if shuffle:
        order = torch.randperm(len(dataset), generator=torch.Generator().manual_seed(0))
    else:
        order = torch.arange(len(dataset))
    shards = []
    # Write to a hidden folder first, so that an interrupted run leaves no partial dataset.
    with tempfile.TemporaryDirectory(dir=folder, prefix=".unfinished-") as staging:
        for shard_index, indices in enumerate(order.split(samples_per_shard)):
            path = Path(staging, f"shard-{shard_index:06d}.tar")
            with atomic_write(path) as file, TarWriter(file, encoder=False, mtime=0) as tar:
                for index in indices.tolist():
                    tar.write({"__key__": f"{index:08d}", **encode_sample(dataset, index)})
            shards.append(Shard(str(path), len(indices), path.stat().st_size))
        write_index(shards, folder / INDEX_NAME)
        return [Path(shard.location).replace(folder / shard.name) for shard in shards]


def encode_sample(dataset: Any, index: int) -> dict[str, bytes]:
    if type(dataset) is ImageFolderDataset:  # A subclass may transform the images.
        path, label = dataset.samples[index]
        with report_read_errors(path):
            return {**encode_image_file(path), "cls": b"%d" % label}
    sample = dataset[index]
    try:
        image, label = sample
        return {"png": encode_png(image), "cls": b"%d" % operator.index(label)}
    except (TypeError, ValueError, RuntimeError, OSError) as error:
        raise UsageError(
            f"Cannot store sample {index} ({error}). It must be an image with an integer label. "
            "Normalise images when you read them, not when you write them."
        ) from None


def encode_image_file(path: Path) -> dict[str, bytes]:
    """Copy a JPEG or PNG unchanged, and convert any other format to a full-size PNG."""
    with Image.open(path) as image:
        image_format = image.format
    if image_format in ("JPEG", "MPO"):  # MPO is a JPEG with an embedded preview.
        return {"jpg": path.read_bytes()}
    pixels = decode_image(path, None)  # Fail now, and not later when the shard is streamed.
    return {"png": path.read_bytes() if image_format == "PNG" else encode_png(pixels)}


def encode_png(image: Any) -> bytes:
    if not isinstance(image, Image.Image):
        image = to_pil_image(image)
    reject_multipage_tiff(image)
    if image.mode not in PNG_MODES:
        image = to_8_bit(image)
    png = io.BytesIO()
    image.save(png, format="png")
    return png.getvalue()


def to_pil_image(image: Any) -> Image.Image:
    pixels = torch.as_tensor(image).detach().cpu()
    if pixels.ndim == 2:
        pixels = pixels.unsqueeze(0)
    if pixels.ndim != 3 or len(pixels) not in (1, 3):
        raise ValueError(f"its shape is {tuple(pixels.shape)}, not (1 or 3, height, width)")
    if pixels.dtype != torch.uint8:
        pixels = pixels.float()  # Half precision would round the product below.
        if not 0 <= pixels.min() <= pixels.max() <= 1:
            raise ValueError("its values are not all from 0 to 1, and its dtype is not uint8")
        pixels = (pixels * 255).round().byte()
    return Image.fromarray(pixels.permute(1, 2, 0).squeeze(2).numpy())
