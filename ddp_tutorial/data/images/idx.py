"""Reading MNIST's file format, IDX."""

import gzip
import math
import struct
import zlib
from io import BufferedIOBase
from pathlib import Path

import torch

from ddp_tutorial.data.images.memory import Images
from ddp_tutorial.errors import UsageError

MAX_IDX_BYTES = 1 << 30


def read_idx(path: Path, dimensions: int) -> torch.Tensor:
    """Read an IDX file of uint8 values, plain or gzipped, into a tensor."""
    try:
        with path.open("rb") as file:
            # Check the content, not the name: browsers may decompress a .gz and keep its name.
            if file.peek(2).startswith(b"\x1f\x8b"):
                return parse_idx(gzip.GzipFile(fileobj=file), dimensions)
            return parse_idx(file, dimensions)
    except UsageError as error:
        raise UsageError(f"{path} is too large: {error}") from None
    except (OSError, EOFError, ValueError, zlib.error, struct.error) as error:
        raise UsageError(f"Cannot read {path} ({error}). Replace it with an intact copy.") from None


def parse_idx(file: BufferedIOBase, dimensions: int) -> torch.Tensor:
    """Read no more than the header declares, because a small .gz can expand to any size."""
    magic, *shape = struct.unpack(f">{1 + dimensions}I", file.read(4 + 4 * dimensions))
    size = math.prod(shape)
    if magic != 0x800 + dimensions or size == 0:
        raise ValueError("it is empty, or not the expected type of IDX file")
    if size > MAX_IDX_BYTES:
        raise UsageError(
            f"it declares {size:,} bytes, and the limit is {MAX_IDX_BYTES:,}, because every rank "
            "holds the whole file in memory. Use a subset, or shards."
        )
    data = bytearray()
    while chunk := file.read(min(size - len(data), 1 << 20)):
        data += chunk
    if len(data) < size or file.read(1):
        raise ValueError(f"its data is not the {size:,} bytes of shape {shape}")
    return torch.frombuffer(data, dtype=torch.uint8).view(shape)


def find_idx(folder: Path, split: str, kind: str) -> Path:
    prefix = "train" if split == "train" else "t10k"
    for path in sorted(folder.glob(f"{prefix}-{kind}[-.]idx?-ubyte*")):
        if path.name.endswith(("ubyte", "ubyte.gz")) and path.is_file():
            return path
    name = f"{prefix}-{kind}-idx{3 if kind == 'images' else 1}-ubyte"
    raise UsageError(f"{folder} has no {name} or {name}.gz. Copy that file there.")


def idx_images(folder: Path, split: str) -> Images:
    pixels = read_idx(find_idx(folder, split, "images"), dimensions=3).unsqueeze(1)
    labels = read_idx(find_idx(folder, split, "labels"), dimensions=1)
    if len(pixels) != len(labels) or pixels.shape[2:] != (28, 28):
        raise UsageError(
            f"{folder} has {len(labels)} {split} labels for {len(pixels)} images of "
            f"{pixels.shape[2]}x{pixels.shape[3]}. It needs one label for each image of 28x28."
        )
    classes = [str(label) for label in range(max(10, int(labels.max()) + 1))]
    return Images(pixels, labels.long(), classes)
