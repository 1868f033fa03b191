"""Decoding an image file into a tensor."""

import functools
from pathlib import Path
from typing import IO

import numpy as np
import torch
from PIL import Image, ImageOps

# Pillow recognises these formats, but cannot decode them without an external program or plugin.
UNSUPPORTED_FORMATS = ("BUFR", "EPS", "GRIB", "HDF5", "IPTC", "MPEG", "PALM", "PDF", "WMF")
GREY_MODES = ("1", "L", "I;16", "I;16B", "I;16L", "I;16N")
NEARLY_WHITE = 224


@functools.cache
def image_suffixes() -> frozenset[str]:
    """Return the file extensions that Pillow can decode, in lower case and with the dot."""
    formats = Image.registered_extensions()
    return frozenset(suffix for suffix, name in formats.items() if name not in UNSUPPORTED_FORMATS)


def decode_image(file: Path | IO[bytes], shape: tuple[int, int, int] | None) -> torch.Tensor:
    """Return the image as floats from 0 to 1, channels first.

    With a `shape` of (channels, height, width), the image is resized and centre-cropped to it.
    """
    try:
        image = to_8_bit(open_upright(file), shape[0] if shape else None)
    except Exception as error:  # Pillow's decoders raise many different exception types.
        raise ValueError(str(error) or repr(error)) from error
    if shape and image.size != (shape[2], shape[1]):
        image = ImageOps.fit(image, (shape[2], shape[1]))
    pixels = np.atleast_3d(np.asarray(image))
    return torch.from_numpy(pixels.transpose(2, 0, 1) / np.float32(255))


def open_upright(file: Path | IO[bytes]) -> Image.Image:
    with Image.open(file) as image:
        reject_multipage_tiff(image)
        image.load()
        # Cameras store the orientation as an EXIF tag instead of rotating the pixels.
        if "exif" in image.info or image.format == "TIFF":
            ImageOps.exif_transpose(image, in_place=True)
        return image


def reject_multipage_tiff(image: Image.Image) -> None:
    """Allow a thumbnail as a second page. Full-size pages are data that would be lost."""
    if image.format == "TIFF" and getattr(image, "is_animated", False):
        first_size = image.size
        image.seek(1)
        if image.width >= first_size[0] and image.height >= first_size[1]:
            raise ValueError("it has several pages; save each page as a separate image")
        image.seek(0)


def to_8_bit(image: Image.Image, channels: int | None = None) -> Image.Image:
    """Convert the image to opaque, 8-bit greyscale or RGB."""
    grey = channels == 1 if channels else image.mode in GREY_MODES
    if image.mode.startswith(("I", "F")):  # convert() would clip these, not scale them.
        image = Image.fromarray(scale_to_uint8(image))
    if image.has_transparency_data:
        image = add_background(image.convert("RGBA"))
    if image.mode == "LAB":  # Pillow cannot convert Lab directly to greyscale.
        image = image.convert("RGB")
    return image.convert("L" if grey else "RGB")


def scale_to_uint8(image: Image.Image) -> np.ndarray:
    """Use a fixed scale. Stretching each image to its own range would scale each differently."""
    values = np.asarray(image)
    low, high = values.min(), values.max()
    value_range = f"its values run from {low:g} to {high:g}"
    # Pillow opens some 16-bit files in its 32-bit mode.
    widened = image.mode == "I" and image.format in ("PNG", "PPM")
    if image.mode.startswith("I;16") or widened:
        scaled = values >> 8
    elif image.mode == "F" and 0 <= low <= high <= 1:
        scaled = (values * 255).round()
    elif 0 <= low <= high <= 255 and np.array_equal(values, values.round()):
        scaled = values
    else:
        raise ValueError(
            f"{value_range}, which fits no known scale; use 8 or 16 bits, or floats from 0 to 1"
        )
    if high > 0 and not scaled.any():
        raise ValueError(f"{value_range}, which would all be black; scale them up")
    return scaled.astype(np.uint8)


def add_background(image: Image.Image) -> Image.Image:
    """Composite an RGBA image onto white, or onto black if its content is nearly white."""
    alpha = np.asarray(image.getchannel("A"))
    if alpha.min() == 255 or alpha.max() == 0:  # Some programs fill an unused alpha with zeros.
        return image
    darkest_visible = np.asarray(image.convert("L"))[alpha > alpha.max() // 2].min()
    background = "black" if darkest_visible >= NEARLY_WHITE else "white"
    return Image.alpha_composite(Image.new("RGBA", image.size, background), image)
