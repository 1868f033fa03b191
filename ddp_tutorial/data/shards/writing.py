"""Packing a data set into WebDataset shards."""

import io
import operator
import tempfile
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from webdataset import TarWriter

from ddp_tutorial.data.batches import require_at_least
from ddp_tutorial.data.images.decoding import decode_image, plain_picture, refuse_stack
from ddp_tutorial.data.images.folders import Photos, naming_picture
from ddp_tutorial.data.shards.index import INDEX_NAME, TAR_SUFFIXES, Shard, write_index
from ddp_tutorial.errors import UsageError
from ddp_tutorial.files import atomic_write, writable_folder

MOST_WRITTEN_SAMPLES = 10**9
PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA", "I;16", "I;16B")


def write_shards(
    dataset: Any, folder: str | Path, samples_per_shard: int = 1000, *, shuffle: bool = True
) -> list[Path]:
    """Write (image, label) pairs as tar files with an index, from one process. Returns the tars.

    A sample's key is its index in `dataset`. They are stored shuffled, because a stream mixes only
    neighbours, and a data set is often sorted by class.
    """
    require_at_least(1, samples_per_shard=samples_per_shard, **{"len(dataset)": len(dataset)})
    if len(dataset) > MOST_WRITTEN_SAMPLES:  # Their order is held in memory.
        raise UsageError(
            f"The data set has {len(dataset):,} samples, and the limit is "
            f"{MOST_WRITTEN_SAMPLES:,}. Write parts of it to several folders."
        )
    folder = writable_folder(Path(folder).expanduser())
    if any(path.name.endswith((*TAR_SUFFIXES, INDEX_NAME)) for path in folder.iterdir()):
        raise UsageError(f"{folder} holds shards already. Choose another folder, or empty it.")
    if shuffle:
        order = torch.randperm(len(dataset), generator=torch.Generator().manual_seed(0))
    else:
        order = torch.arange(len(dataset))
    shards = []
    # Out of sight until all are written, so that a part can never pass for the whole.
    with tempfile.TemporaryDirectory(dir=folder, prefix=".unfinished-") as hidden:
        for number, indices in enumerate(order.split(samples_per_shard)):
            path = Path(hidden, f"shard-{number:06d}.tar")
            with atomic_write(path) as file, TarWriter(file, encoder=False, mtime=0) as tar:
                for index in indices.tolist():
                    tar.write({"__key__": f"{index:08d}", **encode_sample(dataset, index)})
            shards.append(Shard(str(path), len(indices), path.stat().st_size))
        write_index(shards, folder / INDEX_NAME)
        return [Path(shard.location).replace(folder / shard.name) for shard in shards]


def encode_sample(dataset: Any, index: int) -> dict[str, bytes]:
    if type(dataset) is Photos:  # A subclass may change the pictures.
        path, label = dataset.samples[index]
        with naming_picture(path):
            return {**encode_photo(path), "cls": b"%d" % label}
    sample = dataset[index]
    try:
        image, label = sample
        return {"png": encode_png(image), "cls": b"%d" % operator.index(label)}
    except (TypeError, ValueError, RuntimeError, OSError) as error:
        raise UsageError(
            f"Cannot store sample {index} ({error}). It must be a picture with a whole-number "
            "label; normalise when you read, not when you write."
        ) from None


def encode_photo(path: Path) -> dict[str, bytes]:
    """The photograph at its full size: a JPEG or PNG as it is, and any other kind as a PNG."""
    with Image.open(path) as picture:
        kind = picture.format
    if kind in ("JPEG", "MPO"):  # MPO is a phone's JPEG with a preview in it.
        return {"jpg": path.read_bytes()}
    pixels = decode_image(path, None)  # Refuse now what a stream would refuse later.
    return {"png": path.read_bytes() if kind == "PNG" else encode_png(pixels)}


def encode_png(image: Any) -> bytes:
    picture = image if isinstance(image, Image.Image) else as_picture(image)
    refuse_stack(picture)
    if picture.mode not in PNG_MODES:
        picture = plain_picture(picture)
    png = io.BytesIO()
    picture.save(png, format="png")
    return png.getvalue()


def as_picture(image: Any) -> Image.Image:
    pixels = torch.as_tensor(image).detach().cpu()
    if pixels.ndim == 2:
        pixels = pixels.unsqueeze(0)
    if pixels.ndim != 3 or len(pixels) not in (1, 3):
        raise ValueError(f"its shape is {tuple(pixels.shape)}, not (1 or 3, height, width)")
    if pixels.dtype != torch.uint8:
        pixels = pixels.float()  # Half precision would round the product below.
        if not 0 <= pixels.min() <= pixels.max() <= 1:
            raise ValueError("its values are not all from 0 to 1, and its type is not uint8")
        pixels = (pixels * 255).round().byte()
    return Image.fromarray(pixels.permute(1, 2, 0).squeeze(2).numpy())
