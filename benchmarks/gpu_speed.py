"""`fit` and the templates beside a hand-tuned loop and Accelerate, on one GPU.

python benchmarks/gpu_speed.py [ROUNDS]

Each trains a ResNet-50 in bf16 on JPEGs, with the same model, augmentation and optimizer, so the
ratios compare only the loops. A hook on the optimizer times the same steps of each. Those steps
include one snapshot for the contenders that can resume, but no start-up and no evaluation.
"""

import argparse
import importlib.util
import io
import os
import statistics
import sys
import tarfile
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ExponentialLR, LRScheduler
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.data import DataLoader, Dataset, Subset
from torchvision import transforms
from torchvision.datasets import ImageFolder
from torchvision.models import resnet50

from ddp_tutorial import fit, launch
from ddp_tutorial.machine import usable_cores

TEMPLATES = Path(__file__).parents[1] / "scripts/templates"
IS_SIMULATED = "STAND_IN_GPUS" in os.environ
CROP_SIZE = 32 if IS_SIMULATED else 224
BATCH_SIZE = 4 if IS_SIMULATED else 128
# The warm-up outlasts cuDNN's search, and the batches that the workers load in the meantime.
WARM_UP_STEPS = 1 if IS_SIMULATED else 76
STEPS = 4 if IS_SIMULATED else 576
DISTINCT_BATCHES = 2 if IS_SIMULATED else 16
SAVE_EVERY = 500  # The templates' default.
WORKERS = min(max(usable_cores() - 1, 1), 16)  # For the contenders that have no default.
JPEG_SIZE = (500, 375)  # The most common size in ImageNet.
CLASSES = 10
LR = 0.001


# ----- The data -----------------------------------------------------------------------------------


def make_jpeg(seed: int) -> bytes:
    """Add up noise at many scales, which compresses to about 100 kB, as a photograph does."""
    rng = np.random.default_rng(seed)
    width, height = JPEG_SIZE
    pixels = np.full((height, width, 3), 128, dtype=np.float32)
    for scale in (1, 2, 4, 8, 16, 32, 64):
        noise = rng.integers(256, size=(height // scale, width // scale, 3), dtype=np.uint8)
        layer = Image.fromarray(noise).resize(JPEG_SIZE, Image.Resampling.BICUBIC)
        pixels += 0.17 * (np.asarray(layer, dtype=np.float32) - 128)
    file = io.BytesIO()
    Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(file, "JPEG", quality=92)
    return file.getvalue()


def write_data(folder: Path) -> float:
    """Write an epoch of JPEGs as an image folder and as shards. Return their mean size in bytes.

    Most files and shards are hard links to the first few. That saves gigabytes of disk, and each
    must still be opened and decoded.
    """
    with ThreadPoolExecutor(usable_cores()) as pool:
        jpegs = list(pool.map(make_jpeg, range(DISTINCT_BATCHES * BATCH_SIZE)))

    def image_path(index: int) -> Path:
        return folder / f"images/{index % len(jpegs) % CLASSES}/{index}.jpg"

    for index in range(STEPS * BATCH_SIZE):
        path = image_path(index)
        path.parent.mkdir(parents=True, exist_ok=True)
        if index < len(jpegs):
            path.write_bytes(jpegs[index])
        else:
            path.hardlink_to(image_path(index % len(jpegs)))

    (folder / "shards").mkdir()
    shards = [folder / f"shards/train-{number:04}.tar" for number in range(STEPS)]
    for number, shard in enumerate(shards):
        if number < DISTINCT_BATCHES:
            write_shard(shard, jpegs, range(number * BATCH_SIZE, (number + 1) * BATCH_SIZE))
        else:
            shard.hardlink_to(shards[number % DISTINCT_BATCHES])
    return statistics.mean(map(len, jpegs))


def write_shard(path: Path, jpegs: list[bytes], indices: range) -> None:
    with tarfile.open(path, "w") as tar:
        for index in indices:
            files = {f"{index}.jpg": jpegs[index], f"{index}.cls": b"%d" % (index % CLASSES)}
            for name, contents in files.items():
                member = tarfile.TarInfo(name)
                member.size = len(contents)
                tar.addfile(member, io.BytesIO(contents))


# ----- What every contender gets, in the form of a template's "Your part" -------------------------


AUGMENT = transforms.Compose(
    [
        transforms.RandomResizedCrop(CROP_SIZE),
        transforms.RandomHorizontalFlip(),
        transforms.PILToTensor(),
    ]
)


class Normalize(nn.Module):
    """Normalize on the GPU, so that the workers send bytes, a quarter of the size of floats."""

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("mean", 255 * torch.tensor([0.485, 0.456, 0.406]).view(3, 1, 1))
        self.register_buffer("std", 255 * torch.tensor([0.229, 0.224, 0.225]).view(3, 1, 1))

    def forward(self, images: Tensor) -> Tensor:
        return (images.contiguous(memory_format=torch.channels_last) - self.mean) / self.std


def require_bf16_on_gpu(_layer: nn.Module, _inputs: Any, logits: Tensor) -> None:
    assert logits.is_cuda and logits.dtype == torch.bfloat16, (logits.device, logits.dtype)


def build_model() -> nn.Module:
    resnet = resnet50(num_classes=CLASSES)
    resnet.fc.register_forward_hook(require_bf16_on_gpu)
    return nn.Sequential(Normalize(), resnet).to(memory_format=torch.channels_last)


def build_data(folder: Path) -> tuple[Dataset, Dataset]:
    images = ImageFolder(folder / "images", AUGMENT)
    return images, Subset(images, range(BATCH_SIZE))


def decode(sample: dict[str, bytes]) -> tuple[Image.Image, int]:
    return Image.open(io.BytesIO(sample["jpg"])).convert("RGB"), int(sample["cls"])


def transform(image: Image.Image, label: int, training: bool) -> tuple[Tensor, int]:
    return AUGMENT(image), label


def build_sgd(model: nn.Module) -> Optimizer:
    return torch.optim.SGD(model.parameters(), lr=LR, momentum=0.9, fused=True)


def build_optimizer(model: nn.Module, _args: argparse.Namespace) -> tuple[Optimizer, LRScheduler]:
    optimizer = build_sgd(model)
    return optimizer, ExponentialLR(optimizer, gamma=1.0)


# ----- The contenders -----------------------------------------------------------------------------


def tuned_loader(folder: Path) -> DataLoader:
    train_set, _ = build_data(folder)
    return DataLoader(
        train_set,
        batch_size=BATCH_SIZE,
        shuffle=True,
        num_workers=WORKERS,
        persistent_workers=True,
        pin_memory=True,
    )


def tuned_loop(folder: Path, _out: Path) -> None:
    torch.backends.cudnn.benchmark = True
    model = build_model().cuda()
    optimizer = build_sgd(model)
    for images, labels in tuned_loader(folder):
        images = images.cuda(non_blocking=True)
        labels = labels.cuda(non_blocking=True)
        optimizer.zero_grad()
        with torch.autocast("cuda", torch.bfloat16):
            loss = F.cross_entropy(model(images), labels)
        loss.backward()
        optimizer.step()


def with_accelerate(folder: Path, _out: Path) -> None:
    from accelerate import Accelerator, DataLoaderConfiguration

    torch.backends.cudnn.benchmark = True
    loader_config = DataLoaderConfiguration(non_blocking=True)
    accelerator = Accelerator(mixed_precision="bf16", dataloader_config=loader_config)
    model = build_model().to(accelerator.device)
    model, optimizer, loader = accelerator.prepare(model, build_sgd(model), tuned_loader(folder))
    for images, labels in loader:
        optimizer.zero_grad()
        accelerator.backward(F.cross_entropy(model(images), labels))
        optimizer.step()


def with_fit(folder: Path, out: Path) -> None:
    train_set, _ = build_data(folder)
    model = build_model().cuda()
    fit(
        model,
        train_set,
        build_sgd(model),
        epochs=1,
        global_batch_size=BATCH_SIZE,
        precision="bf16",
        num_workers=WORKERS,
        out=out,
        save_every_steps=SAVE_EVERY,
    )


def with_template(name: str, folder: Path, out: Path) -> None:
    spec = importlib.util.spec_from_file_location("template", TEMPLATES / name)
    template = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(template)
    template.build_model = build_model
    template.build_data = partial(build_data, folder)
    template.build_optimizer = build_optimizer
    flags = ["--epochs=1", f"--batch-size={BATCH_SIZE}", "--precision=bf16", f"--out={out}"]
    if name == "train_streaming.py":
        template.decode = decode
        template.transform = transform
        flags.append(f"--shards={folder / 'shards'}")
    template.main(flags)


class Contender(NamedTuple):
    train: Callable[[Path, Path], None]
    package: str = "torch"
    target: float | None = None  # The least acceptable fraction of the tuned loop's speed.
    must_match_accelerate: bool = False


TUNED_LOOP = "hand-tuned loop"
ACCELERATE = "Accelerate"
CONTENDERS = {
    TUNED_LOOP: Contender(tuned_loop),
    ACCELERATE: Contender(with_accelerate, package="accelerate"),
    "`fit`": Contender(with_fit, target=0.97, must_match_accelerate=True),
    "`train_ddp.py`": Contender(partial(with_template, "train_ddp.py"), target=0.9),
    "`train_resumable.py`": Contender(
        partial(with_template, "train_resumable.py"), target=0.97, must_match_accelerate=True
    ),
    "`train_streaming.py`, from shards": Contender(
        partial(with_template, "train_streaming.py"), package="webdataset"
    ),
}


# ----- Timing and reporting -----------------------------------------------------------------------


def samples_per_second(contender: Contender, folder: Path) -> float:
    step_times = []

    def record_step(*_: object) -> None:
        if len(step_times) + 1 in (WARM_UP_STEPS, STEPS):
            torch.cuda.synchronize()
        step_times.append(time.perf_counter())

    register_optimizer_step_post_hook(record_step)
    with tempfile.TemporaryDirectory() as out:
        contender.train(folder, Path(out))
    assert len(step_times) == STEPS, f"It took {len(step_times)} steps, and not {STEPS}."
    seconds = step_times[STEPS - 1] - step_times[WARM_UP_STEPS - 1]
    return BATCH_SIZE * (STEPS - WARM_UP_STEPS) / seconds


def describe_targets(contender: Contender, ratio: float, accelerate_ratio: float | None) -> str:
    def verdict(target: float) -> str:
        return "met" if ratio >= target else "**missed**"

    verdicts = []
    if contender.target:
        verdicts.append(f"{contender.target}: {verdict(contender.target)}")
    if contender.must_match_accelerate:
        result = "not checked" if accelerate_ratio is None else verdict(accelerate_ratio)
        verdicts.append(f"at least Accelerate: {result}")
    return "; ".join(verdicts)


def print_table(speeds: dict[str, list[float]]) -> None:
    medians = {name: statistics.median(values) for name, values in speeds.items()}
    ratios = {name: median / medians[TUNED_LOOP] for name, median in medians.items()}
    print("| Contender | Samples a second | Of the tuned loop | Targets |")
    print("|---|---|---|---|")
    for name, contender in CONTENDERS.items():
        if name not in speeds:
            print(f"| {name} | not run: needs {contender.package} | | |")
            continue
        speed = f"{medians[name]:,.0f}"
        if len(speeds[name]) > 1:
            speed += f" ({min(speeds[name]):,.0f} to {max(speeds[name]):,.0f})"
        targets = describe_targets(contender, ratios[name], ratios.get(ACCELERATE))
        print(f"| {name} | {speed} | {ratios[name]:.3f} | {targets} |")


def main(rounds: int) -> None:
    if not torch.cuda.is_available():
        sys.exit("torch sees no GPU. To simulate one: make test-gpu PART=speed STAND_IN_GPUS=1")
    speeds: dict[str, list[float]] = {
        name: []
        for name, contender in CONTENDERS.items()
        if importlib.util.find_spec(contender.package)
    }
    with tempfile.TemporaryDirectory() as folder:
        jpeg_bytes = write_data(Path(folder))
        for _ in range(rounds):
            for name in speeds:
                speeds[name] += launch(
                    samples_per_second, CONTENDERS[name], Path(folder), nprocs=1, quiet=True
                )

    if IS_SIMULATED:
        print("CUDA is simulated, so these figures say nothing about a GPU.\n")
    print(
        f"A ResNet-50 in bf16 at batch {BATCH_SIZE}, on {CROP_SIZE}-pixel crops of JPEGs of "
        f"{jpeg_bytes / 1000:.0f} kB, with {usable_cores()} cores.\n"
    )
    print_table(speeds)


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 3)
