"""The sources that load_images accepts: built-in data, IDX files, folders and downloads."""

import functools
import gzip
import http.server
import shutil
import struct
import threading
import tracemalloc

import numpy as np
import pytest
import torch
from PIL import Image

from ddp_tutorial import UsageError, launch, load_images, make_model
from ddp_tutorial.models import input_shape
from support import FASHION_MNIST, ROOT, require

SAMPLE = ROOT / "ddp_tutorial/data/sample"
IMAGES = "train-images-idx3-ubyte.gz"


@pytest.fixture
def idx(tmp_path):
    return shutil.copytree(SAMPLE, tmp_path / "données à moi")


@pytest.fixture
def image_folder(tmp_path):
    for name, brightness in (("chat é", 40), ("dog", 200)):
        (tmp_path / "image_folder" / name).mkdir(parents=True)
        for number in range(10):
            suffix = ("png", "JPG")[number % 2]
            image = Image.new(("RGBA", "RGB")[number % 2], (30 + number, 50), (brightness,) * 3)
            image.save(tmp_path / "image_folder" / name / f"{number}.{suffix}")
    return tmp_path / "image_folder"


@pytest.mark.parametrize("source", ["sample", "synthetic"])
def test_built_in_sources(source):
    train, test = load_images(source), load_images(source, "test")
    image, label = train[0]
    assert (len(train), len(test), len(train.classes)) == (2048, 1000, 10)
    assert image.shape == (1, 28, 28) and 0 <= image.min() < image.max() <= 1 and label in range(10)
    assert torch.equal(train.pixels, load_images(source).pixels)


def test_the_sample_is_the_start_of_fashion_mnist():
    require(FASHION_MNIST.is_dir(), "Debian's dataset-fashion-mnist")
    for split in ("train", "test"):
        sample, whole = load_images("sample", split), load_images(FASHION_MNIST, split)
        assert torch.equal(sample.pixels, whole.pixels[: len(sample)])
        assert torch.equal(sample.labels, whole.labels[: len(sample)])


@pytest.mark.parametrize("name", [IMAGES, "train-images-idx3-ubyte", "train-images.idx3-ubyte"])
def test_uncompressed_idx_files_are_found_under_common_names(idx, name):
    plain = gzip.decompress((idx / IMAGES).read_bytes())
    (idx / IMAGES).unlink()
    (idx / name).write_bytes(plain)
    assert torch.equal(load_images(idx).pixels, load_images().pixels)


@pytest.mark.parametrize("unpack", [bytes, gzip.decompress])
@pytest.mark.parametrize("keep", [0, 3, 16, 5000, -1])
def test_a_truncated_idx_file_is_reported(idx, unpack, keep):
    (idx / IMAGES).write_bytes(unpack((idx / IMAGES).read_bytes())[:keep])
    with pytest.raises(UsageError, match=f"Cannot read .*{IMAGES}"):
        load_images(idx)


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_an_oversized_file_is_rejected_by_its_header(idx, pack):
    (idx / IMAGES).write_bytes(pack(struct.pack(">4I", 0x803, 10**7, 28, 28)))
    with pytest.raises(UsageError, match=f"{IMAGES} is too large.*limit is 1,073,741,824"):
        load_images(idx)


def test_a_gzip_bomb_is_not_unpacked(idx):
    with (idx / IMAGES).open("ab") as file:
        file.write(gzip.compress(bytes(1 << 20)) * 200)
    tracemalloc.start()
    try:
        with pytest.raises(UsageError, match=f"{IMAGES} .*not the 1,605,632 bytes"):
            load_images(idx)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 20 << 20


def test_missing_and_mismatched_files(idx):
    shutil.copy(idx / "t10k-images-idx3-ubyte.gz", idx / IMAGES)
    with pytest.raises(UsageError, match="2048 train labels for 1000 images"):
        load_images(idx)
    (idx / IMAGES).unlink()
    with pytest.raises(UsageError, match="has no train-images-idx3-ubyte"):
        load_images(idx)
    with pytest.raises(UsageError, match="Cannot read the folder nowhere"):
        load_images("nowhere")


def test_class_folders_are_split_and_system_files_are_ignored(image_folder):
    (image_folder / ".ipynb_checkpoints").mkdir()
    (image_folder / "dog" / "._0.png").write_text("macOS")
    (image_folder / "dog" / "Thumbs.db").write_text("Windows")
    train, test = load_images(image_folder), load_images(image_folder, "test")
    assert (len(train), len(test), train.classes) == (16, 4, ["chat é", "dog"])
    assert not set(train.samples) & set(test.samples)
    for image, label in train:
        assert image.shape == (1, 28, 28)
        assert image.mean() * 255 == pytest.approx((40, 200)[label], abs=2)


def test_a_test_folder_uses_the_training_labels(image_folder, tmp_path):
    shutil.copytree(image_folder, tmp_path / "set/train")
    shutil.copytree(image_folder / "dog", tmp_path / "set/val/dog")
    assert [label for _, label in load_images(tmp_path / "set", "test")] == [1] * 10


def test_sixteen_bit_grey_keeps_its_brightness(image_folder):
    Image.fromarray(np.full((28, 28), 0x8000, np.uint16)).save(image_folder / "chat é/0.png")
    assert load_images(image_folder)[0][0].mean() == pytest.approx(0.5, abs=0.01)


@pytest.mark.parametrize("name", ["0.png", "1.JPG"])
def test_a_truncated_image_is_found_before_training(image_folder, name):
    path = image_folder / "dog" / name
    path.write_bytes(path.read_bytes()[:-40])
    with pytest.raises(UsageError, match=f"Cannot read .*{name}"):
        load_images(image_folder)


def test_a_resnet_accepts_colour_and_grey_images(image_folder):
    model = make_model("resnet18", classes=2).eval()
    colour = load_images(image_folder, shape=input_shape("resnet18"))[0][0]
    assert colour.shape == (3, 224, 224)
    assert model(colour[None]).shape == model(load_images()[0][0][None]).shape == (1, 2)


def test_two_ranks_download_once(tmp_path, monkeypatch):
    requests = []

    class Mirror(http.server.SimpleHTTPRequestHandler):
        def log_request(self, *_):
            requests.append((self.command, self.path))

    def fetch(address):
        import torchvision

        fashion = torchvision.datasets.FashionMNIST
        fashion.mirrors = [address]
        # The mirror serves the bundled sample, whose checksums differ from the full dataset's.
        fashion.resources = [(name, None) for name, _ in fashion.resources]
        return len(load_images("fashion-mnist", "test"))

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    handler = functools.partial(Mirror, directory=SAMPLE)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        assert launch(fetch, f"http://127.0.0.1:{server.server_port}/") == [1000] * 2
        server.shutdown()
    # For each download, torchvision sends one request to look for redirects and one for the file.
    assert len(set(requests)) == 4 and len(requests) <= 2 * 4
