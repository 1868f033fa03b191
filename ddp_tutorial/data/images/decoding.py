"""Turning a picture file into pixels."""

import functools
from pathlib import Path
from typing import IO

import numpy as np
import torch
from PIL import Image, ImageOps

# Pillow knows these names, but cannot decode them, or only by running another program.
UNDECODED_FORMATS = ("BUFR", "EPS", "GRIB", "HDF5", "IPTC", "MPEG", "PALM", "PDF", "WMF")
GREY_MODES = ("1", "L", "I;16", "I;16B", "I;16L", "I;16N")
NEARLY_WHITE = 224


@functools.cache
def image_suffixes() -> frozenset[str]:
    """The extensions of the pictures that Pillow reads: lower case, with the dot."""
    formats = Image.registered_extensions()
    return frozenset(suffix for suffix, name in formats.items() if name not in UNDECODED_FORMATS)


def decode_image(file: Path | IO[bytes], shape: tuple[int, int, int] | None) -> torch.Tensor:
    """A picture as floats from 0 to 1, channels first; scaled and cropped if given a `shape`."""
    try:
        picture = plain_picture(open_upright(file), shape[0] if shape else None)
    except Exception as error:  # Each of Pillow's decoders fails in its own way.
        raise ValueError(str(error) or repr(error)) from error
    if shape and picture.size != (shape[2], shape[1]):
        picture = ImageOps.fit(picture, (shape[2], shape[1]))
    pixels = np.atleast_3d(np.asarray(picture))
    return torch.from_numpy(pixels.transpose(2, 0, 1) / np.float32(255))


def open_upright(file: Path | IO[bytes]) -> Image.Image:
    with Image.open(file) as picture:
        refuse_stack(picture)
        picture.load()
        if "exif" in picture.info or picture.format == "TIFF":  # A phone stores its tilt there.
            ImageOps.exif_transpose(picture, in_place=True)
        return picture


def refuse_stack(picture: Image.Image) -> None:
    """A TIFF's further pages may be thumbnails. At full size they are slices or channels."""
    if picture.format == "TIFF" and getattr(picture, "is_animated", False):
        first_size = picture.size
        picture.seek(1)
        if picture.width >= first_size[0] and picture.height >= first_size[1]:
            raise ValueError("it has several pages; save each as a picture of its own")
        picture.seek(0)


def plain_picture(picture: Image.Image, channels: int | None = None) -> Image.Image:
    """The picture as opaque, 8-bit grey or RGB."""
    grey = channels == 1 if channels else picture.mode in GREY_MODES
    if picture.mode.startswith(("I", "F")):  # convert() would clip these, not scale them.
        picture = Image.fromarray(eight_bit_shades(picture))
    if picture.has_transparency_data:
        picture = on_plain_ground(picture.convert("RGBA"))
    if picture.mode == "LAB":  # Pillow has no direct way from this to grey.
        picture = picture.convert("RGB")
    return picture.convert("L" if grey else "RGB")


def eight_bit_shades(picture: Image.Image) -> np.ndarray:
    """Never stretched to the picture's own range, which would give each sample another scale."""
    values = np.asarray(picture)
    low, high = values.min(), values.max()
    span = f"its values run from {low:g} to {high:g}"
    widened = picture.mode == "I" and picture.format in ("PNG", "PPM")  # 16 bits, opened as 32.
    if picture.mode.startswith("I;16") or widened:
        shades = values >> 8
    elif picture.mode == "F" and 0 <= low <= high <= 1:
        shades = (values * 255).round()
    elif 0 <= low <= high <= 255 and np.array_equal(values, values.round()):
        shades = values
    else:
        raise ValueError(f"{span}, on no known scale; use 8 or 16 bits, or floats from 0 to 1")
    if high > 0 and not shades.any():
        raise ValueError(f"{span}, which would all be black; scale them up")
    return shades.astype(np.uint8)


def on_plain_ground(picture: Image.Image) -> Image.Image:
    """An RGBA picture on white, or on black if white would hide it."""
    alpha = np.asarray(picture.getchannel("A"))
    if alpha.min() == 255 or alpha.max() == 0:  # Some programs leave an unused channel at zero.
        return picture
    darkest_visible = np.asarray(picture.convert("L"))[alpha > alpha.max() // 2].min()
    ground = "black" if darkest_visible >= NEARLY_WHITE else "white"
    return Image.alpha_composite(Image.new("RGBA", picture.size, ground), picture)
