"""How image modes, bit depths and metadata are converted to pixels."""

import io
import struct
import tarfile
import zlib

import numpy as np
import pytest
import torch
from PIL import Image

from ddp_tutorial import UsageError, load_images, stream_shards, write_shards

RAMP = np.tile(np.arange(0, 256, 17, dtype=np.uint8), (16, 1))
GREY = Image.fromarray(RAMP)
SHAPE = (1, 16, 16)


def alpha_ramp(colour, mode="RGBA"):
    """Return an image of one colour, with the ramp in its alpha channel."""
    image = Image.new(mode, GREY.size, colour)
    image.putalpha(GREY)
    return image


def palette_alpha_ramp():
    image = Image.frombytes("P", GREY.size, RAMP.tobytes())
    image.putpalette([0, 0, 0] * 256)
    image.info["transparency"] = bytes(range(255, -1, -1))
    return image


def scaled_ramp(scale, dtype):
    return Image.fromarray((RAMP * float(scale)).astype(dtype))


RAMP_IMAGES = {
    "float.tif": scaled_ramp(1 / 255, "f4"),
    "float bytes.tif": scaled_ramp(1, "f4"),
    "int32 bytes.tif": scaled_ramp(1, "i4"),
    "16.png": scaled_ramp(257, "u2"),
    "16.pgm": scaled_ramp(257, "u2"),
    "16 big-endian.tif": scaled_ramp(257, ">u2"),
    "cmyk.tif": GREY.convert("CMYK"),
    "white with alpha.png": alpha_ramp("white"),
    "white with alpha.tif": alpha_ramp("white", "LA"),
    "palette.png": palette_alpha_ramp(),
    "unused alpha.tga": Image.merge("RGBA", [GREY] * 3 + [Image.new("L", GREY.size)]),
}
UNKNOWN_SCALES = {
    "negative": scaled_ramp(-1 / 255, "f4"),
    "overshoot": scaled_ramp(1.1 / 255, "f4"),
    "nan": scaled_ramp(np.nan, "f4"),
    "faint": scaled_ramp(1e-6, "f4"),
    "int32": scaled_ramp(1000, "i4"),
    "bytes in 16 bits": scaled_ramp(1, "u2"),
}


def folder_of(tmp_path, name, image, **options):
    for split in ("train", "test"):
        (tmp_path / "set" / split / "a").mkdir(parents=True)
        image.save(tmp_path / "set" / split / "a" / name, **options)
    return tmp_path / "set"


def through_shards(dataset, folder):
    write_shards(dataset, folder)
    ((images, _),) = stream_shards(folder, global_batch_size=1, shape=SHAPE)
    return images[0]


def as_bytes(pixels):
    return (pixels[0] * 255).round().numpy()


@pytest.mark.parametrize("name", RAMP_IMAGES)
def test_grey_levels_are_preserved_in_a_folder_and_in_shards(tmp_path, name):
    dataset = load_images(folder_of(tmp_path, name, RAMP_IMAGES[name]), shape=SHAPE)
    assert np.array_equal(as_bytes(dataset[0][0]), RAMP)
    assert np.array_equal(as_bytes(through_shards(dataset, tmp_path / "files")), RAMP)
    assert np.array_equal(
        as_bytes(through_shards([(RAMP_IMAGES[name], 0)], tmp_path / "pil")), RAMP
    )


@pytest.mark.parametrize("mode", ["RGBA", "LA"])
def test_a_dark_transparent_image_gets_a_white_background(tmp_path, mode):
    pixels, _ = load_images(
        folder_of(tmp_path, "a.png", alpha_ramp("black", mode)), shape=(3, 16, 16)
    )[0]
    assert np.array_equal(as_bytes(pixels), 255 - RAMP)


@pytest.mark.parametrize("mode", ["LAB", "YCbCr", "HSV", "RGBX", "PA", "RGBa"])
def test_modes_that_png_lacks_are_converted(tmp_path, mode):
    base = {"RGBa": "RGBA", "PA": "P"}.get(mode, "RGB")
    image = GREY.convert(base).convert(mode)
    assert np.abs(as_bytes(through_shards([(image, 0)], tmp_path)) - RAMP).max() <= 2


def test_a_lab_image_can_be_read_as_grey(tmp_path):
    pixels, _ = load_images(folder_of(tmp_path, "a.tif", GREY.convert("LAB")), shape=SHAPE)[0]
    assert np.abs(as_bytes(pixels) - RAMP).max() <= 2


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_tensors_of_any_precision_are_stored(tmp_path, dtype):
    image = (torch.from_numpy(RAMP) / 255).to(dtype)
    assert np.array_equal(as_bytes(through_shards([(image, 0)], tmp_path)), RAMP)


@pytest.mark.parametrize("name", UNKNOWN_SCALES)
def test_values_with_an_unknown_scale_are_rejected(tmp_path, name):
    with pytest.raises(UsageError, match="odd.tif .*its values run from"):
        load_images(folder_of(tmp_path, "odd.tif", UNKNOWN_SCALES[name]))
    with pytest.raises(UsageError, match="sample 0+ .*its values run from"):
        through_shards([(UNKNOWN_SCALES[name], 0)], tmp_path / "shards")


def test_a_png_that_a_stream_would_reject_is_not_copied(tmp_path):
    dataset = load_images(folder_of(tmp_path, "dark.png", scaled_ramp(1, "u2")))
    with pytest.raises(UsageError, match="dark.png .*would all be black"):
        write_shards(dataset, tmp_path / "shards")
    assert not list((tmp_path / "shards").iterdir())


def test_a_jpeg_is_copied_unchanged_whatever_its_extension(tmp_path):
    dataset = load_images(folder_of(tmp_path, "a.jfif", GREY.convert("CMYK")), shape=SHAPE)
    assert torch.equal(through_shards(dataset, tmp_path / "shards"), dataset[0][0])
    with tarfile.open(tmp_path / "shards/shard-000000.tar") as tar:
        assert tar.extractfile("00000000.jpg").read() == dataset.samples[0][0].read_bytes()


@pytest.mark.parametrize(
    "name, second, warnings",
    [("a.gif", GREY.rotate(90), 1), ("a.mpo", GREY.rotate(90), 0), ("a.tif", GREY.reduce(2), 0)],
)
def test_an_animation_or_a_preview_gives_the_first_frame(tmp_path, capsys, name, second, warnings):
    folder = folder_of(tmp_path, name, GREY, save_all=True, append_images=[second])
    assert np.abs(as_bytes(load_images(folder, shape=SHAPE)[0][0]) - RAMP).max() <= 3
    assert capsys.readouterr().err.count("first frame") == warnings


def test_a_multipage_tiff_is_rejected(tmp_path):
    folder = folder_of(tmp_path, "stack.tif", GREY, save_all=True, append_images=[GREY])
    with pytest.raises(UsageError, match="stack.tif .*several pages"):
        load_images(folder)


@pytest.mark.parametrize("name", ["a.png", "a.tif"])
def test_exif_orientation_is_applied(tmp_path, name):
    exif = Image.Exif()
    exif[0x0112] = 6
    folder = folder_of(tmp_path, name, GREY.rotate(90), exif=exif)
    assert np.array_equal(as_bytes(load_images(folder, shape=SHAPE)[0][0]), RAMP)


def test_a_huge_image_is_rejected_with_the_limit(tmp_path):
    folder = folder_of(tmp_path, "huge.png", GREY)
    png = bytearray((folder / "train/a/huge.png").read_bytes())
    png[16:24] = struct.pack(">II", 50_000, 50_000)
    png[29:33] = struct.pack(">I", zlib.crc32(png[12:29]))
    (folder / "train/a/huge.png").write_bytes(png)
    with pytest.raises(UsageError, match=r"huge.png .*limit of \d+ pixels"):
        load_images(folder)[0]
    with pytest.raises(UsageError, match=r"huge.png .*limit of \d+ pixels"):
        write_shards(load_images(folder), tmp_path / "shards")
    with tarfile.open(tmp_path / "theirs.tar", "w") as tar:
        for name, data in (("huge.png", png), ("huge.cls", b"0")):
            member = tarfile.TarInfo(name)
            member.size = len(data)
            tar.addfile(member, io.BytesIO(data))
    with pytest.raises(UsageError, match=r"huge of .*theirs.tar.*limit of \d+ pixels"):
        list(stream_shards(tmp_path / "theirs.tar", global_batch_size=1))


def test_too_many_samples_are_rejected_with_the_limit(tmp_path):
    with pytest.raises(UsageError, match="the limit is 1,000,000,000"):
        write_shards(range(10**10), tmp_path)
