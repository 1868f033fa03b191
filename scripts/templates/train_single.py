"""Train a model in one process, on a GPU if there is one.

One GPU:  python train_single.py --epochs 5
One node with several GPUs, or two nodes: take train_ddp.py, which is this file with DDP added.

To train your own model, edit the section "Your part".
Left out: mixed precision (see train_ddp.py) and resuming (see train_resumable.py).
"""

import argparse
import io
import itertools
import math
import multiprocessing
import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from filelock import FileLock, Timeout
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ExponentialLR, LRScheduler
from torch.utils.data import DataLoader, Dataset, TensorDataset

# ----- Your part ----------------------------------------------------------------------------------


def build_model() -> nn.Module:
    """Return your model. This one outputs a logit for each of ten classes."""
    # For a pretrained CNN, in the memory layout that is fastest on a GPU:
    # model = timm.create_model("resnet18", pretrained=True, num_classes=10)
    # return model.to(memory_format=torch.channels_last)
    return nn.Sequential(nn.Flatten(), nn.Linear(28 * 28, 128), nn.GELU(), nn.Linear(128, 10))


def build_data() -> tuple[Dataset, Dataset]:
    """Return your training set and test set of (input, target) pairs. Give any split a seed."""
    # For Fashion-MNIST:
    # from torchvision import datasets, transforms
    # to_tensor = transforms.ToTensor()
    # train_set = datasets.FashionMNIST("data", train=True, transform=to_tensor, download=True)
    # test_set = datasets.FashionMNIST("data", train=False, transform=to_tensor, download=True)
    # return train_set, test_set
    generator = torch.Generator().manual_seed(0)
    labels = torch.randint(10, (5096,), generator=generator)
    patterns = 0.12 * torch.randn(10, 1, 28, 28, generator=generator)  # A faint one for each class.
    images = patterns[labels] + torch.randn(5096, 1, 28, 28, generator=generator)
    return TensorDataset(images[:4096], labels[:4096]), TensorDataset(images[4096:], labels[4096:])


def build_optimizer(model: nn.Module, args: argparse.Namespace) -> tuple[Optimizer, LRScheduler]:
    """Return your optimizer and its learning-rate scheduler, which is stepped once per epoch."""
    optimizer = torch.optim.SGD(model.parameters(), lr=args.lr, momentum=0.9)
    scheduler = ExponentialLR(optimizer, gamma=1.0)  # A gamma of 1 keeps the rate constant.
    return optimizer, scheduler


IGNORE_INDEX = -100  # A target with this label counts in neither the loss nor the metric.


def compute_loss(outputs: Tensor, targets: Tensor) -> Tensor:
    """Return the mean loss of a batch."""
    # For regression, replace the body with: return F.mse_loss(outputs, targets.view_as(outputs))
    if outputs.shape[1] == 1:
        raise ValueError("Cross-entropy of a single logit is always 0. Edit compute_loss().")
    loss = F.cross_entropy(outputs, targets, ignore_index=IGNORE_INDEX)
    return torch.where((targets != IGNORE_INDEX).any(), loss, 0.0)  # A mean of nothing is NaN.


METRIC_NAME = "accuracy"


def compute_metric(outputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor | int]:
    """Return a batch's sum and count. The metric is the total sum divided by the total count."""
    # For regression: return (outputs - targets.view_as(outputs)).abs().sum(), targets.numel()
    counted = targets != IGNORE_INDEX
    correct = counted & (outputs.argmax(dim=1) == targets)
    return correct.sum(), counted.sum()


# ----- Flags --------------------------------------------------------------------------------------


def parse_args(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser()
    parser.add_argument("--epochs", type=positive_int, default=5)
    parser.add_argument("--batch-size", type=positive_int, default=32)
    parser.add_argument("--lr", type=float, default=0.03, help="the learning rate")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default="runs/train_single", help="the output folder")
    parser.add_argument("--workers", type=int, help="loader processes; by default 0 on a CPU")
    parser.add_argument("--log-every", type=positive_int, default=50, help="in steps, per epoch")
    return parser.parse_args(argv)


def positive_int(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not a positive integer")
    return int(text)


# ----- Training -----------------------------------------------------------------------------------


def train(args: argparse.Namespace, device: torch.device) -> None:
    torch.manual_seed(args.seed)
    train_set, test_set = build_data()
    model = build_model().to(device)
    frozen_layers = find_frozen_layers(model)
    optimizer, scheduler = build_optimizer(model, args)
    train_loader, test_loader = build_loaders(train_set, test_set, args, device)

    for epoch in range(args.epochs):
        model.train()
        frozen_layers.eval()  # Undo train() for any layers that you have frozen.
        loss = train_one_epoch(model, train_loader, optimizer, args, device)
        scheduler.step()
        log(f"Epoch {epoch} | Steps: {len(train_loader)} | Loss: {loss:.4f}")

    save_model(model, args.out / "model.pt")
    total, count = evaluate(model, test_loader, device)
    log(format_metric(total, count))


def train_one_epoch(
    model: nn.Module,
    loader: DataLoader,
    optimizer: Optimizer,
    args: argparse.Namespace,
    device: torch.device,
) -> float:
    """Take a step on each batch, and return the epoch's mean loss."""
    loss_sum = torch.zeros((), device=device)
    start = time.perf_counter()
    for step, (inputs, targets) in enumerate(loader, start=1):
        inputs = inputs.to(device, non_blocking=True)
        targets = targets.to(device, non_blocking=True)

        optimizer.zero_grad()
        loss = compute_loss(model(inputs), targets)
        loss.backward()
        optimizer.step()

        loss_sum += loss.detach()  # It stays on the device, because reading it waits for the GPU.
        if step % args.log_every == 0 or step == len(loader):
            mean_loss = require_finite(loss_sum.item() / step, "loss")
            speed = step * args.batch_size / (time.perf_counter() - start)
            log(f"  step {step}/{len(loader)} | loss {mean_loss:.4f} | {speed:,.0f} samples/s")
    return mean_loss


@torch.no_grad()
def evaluate(model: nn.Module, loader: DataLoader, device: torch.device) -> tuple[float, float]:
    """Return the metric's sum and count over the test set."""
    model.eval()
    totals = torch.zeros(2, dtype=torch.float64, device=device)
    for inputs, targets in loader:
        outputs = model(inputs.to(device, non_blocking=True))
        batch_sum, batch_count = compute_metric(outputs, targets.to(device, non_blocking=True))
        totals[0] += batch_sum
        totals[1] += batch_count
    total, count = totals.tolist()
    return require_finite(total, METRIC_NAME), count


def build_loaders(
    train_set: Dataset, test_set: Dataset, args: argparse.Namespace, device: torch.device
) -> tuple[DataLoader, DataLoader]:
    train_loader = DataLoader(
        train_set,
        batch_size=args.batch_size,
        shuffle=True,
        drop_last=True,  # BatchNorm can fail on a last batch of one sample.
        num_workers=args.workers,
        persistent_workers=args.workers > 0,
        pin_memory=device.type == "cuda",
    )
    if len(train_loader) == 0:
        raise SystemExit("The training samples do not fill one step. Lower --batch-size.")
    test_loader = DataLoader(
        test_set,
        batch_size=args.batch_size,
        num_workers=args.workers,
        pin_memory=device.type == "cuda",
    )
    return train_loader, test_loader


def main(argv: list[str] | None = None) -> None:
    args = parse_args(argv)
    if os.environ.get("WORLD_SIZE", "1") != "1":
        raise SystemExit("Several ranks would each repeat the same work. Use train_ddp.py.")
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    # cuDNN times its convolution algorithms on the first batch, and keeps the fastest.
    torch.backends.cudnn.benchmark = not torch.are_deterministic_algorithms_enabled()
    configure_workers(args, device)
    with lock_folder(args.out):
        train(args, device)


# ----- Saving files safely ------------------------------------------------------------------------


def save_model(model: nn.Module, path: Path) -> None:
    weights = cpu_weights(model)
    rename_existing(path)
    save_atomically(weights, path)


def cpu_weights(model: nn.Module) -> dict[str, Tensor]:
    """Copy the state_dict to the CPU, so that it loads anywhere. Tied weights stay tied."""
    require_finite_weights(model)
    file = io.BytesIO()
    torch.save(model.state_dict(), file)
    file.seek(0)
    return torch.load(file, map_location="cpu", weights_only=False)


def rename_existing(path: Path) -> None:
    """Rename an existing model.pt to model.1.pt, or to the next free number."""
    if path.exists():
        names = (path.with_suffix(f".{number}{path.suffix}") for number in itertools.count(1))
        new_path = next(name for name in names if not name.exists())
        path.rename(new_path)
        log(f"Kept the earlier {path.name} as {new_path}")


def save_atomically(contents: Any, path: Path) -> None:
    """Save to a temporary file and rename it, so that a crash never leaves half a file."""
    partial_path = path.with_name(f"{path.name}.partial")
    with partial_path.open("wb") as file:
        torch.save(contents, file)
        file.flush()
        os.fsync(file.fileno())
    partial_path.replace(path)


@contextmanager
def lock_folder(out: Path) -> Iterator[None]:
    """Create the output folder, and keep other jobs out of it for as long as this one lives."""
    out.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(out / ".lock").acquire(timeout=10)  # A killed job needs time to let go.
    except Timeout:
        raise SystemExit(f"Another job is writing to {out}. Change --out.") from None
    with lock:
        yield


# ----- Refusing NaN and inf -----------------------------------------------------------------------


def require_finite(value: float, name: str) -> float:
    if not math.isfinite(value):
        raise SystemExit(f"The {name} is {value}. Lower --lr, or look for NaN or inf in the data.")
    return value


def require_finite_weights(model: nn.Module) -> None:
    """The last update can spoil the weights although every loss so far was finite."""
    # An attention mask may rightly hold -inf, so the buffers' negative values are not checked.
    buffers = [buffer.clamp(min=0) for buffer in model.buffers() if buffer.is_floating_point()]
    require_finite_tensors([*model.parameters(), *buffers])


def require_finite_tensors(tensors: list[Tensor]) -> None:
    if sum((~tensor.isfinite()).sum() for tensor in tensors) > 0:
        raise SystemExit("Training has produced NaN or inf, which was not saved. Lower --lr.")


# ----- Small helpers ------------------------------------------------------------------------------


def configure_workers(args: argparse.Namespace, device: torch.device) -> None:
    """Choose a default for --workers, which is 0 on a CPU because the model needs the cores."""
    if args.workers is None and device.type == "cpu":
        args.workers = 0
    elif args.workers is None:
        cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
        cores //= int(os.environ.get("LOCAL_WORLD_SIZE", 1))  # torchrun's ranks share the cores.
        args.workers = min(max(cores - 1, 1), 16)  # One core is left to drive the GPU.
    # Python 3.14 uses a fork server, which cannot pass lambdas to workers, and dies on SIGTERM.
    if sys.platform == "linux":
        multiprocessing.set_start_method("fork", force=True)


def find_frozen_layers(model: nn.Module) -> nn.Module:
    """Collect the layers that are both frozen and in eval mode, so that they can stay that way."""
    frozen_layers = nn.ModuleList()
    for layer in model.modules():
        trainable = [parameter.requires_grad for parameter in layer.parameters()]
        if not layer.training and trainable and not any(trainable):
            frozen_layers.append(layer)
    return frozen_layers


def log(message: str) -> None:
    print(message, flush=True)


def format_metric(total: float, count: float) -> str:
    if count == 0:
        return "There is no test data, so the model was not evaluated."
    return f"Test {METRIC_NAME}: {total / count:.4f} ({total:.10g}/{count:.0f})"


if __name__ == "__main__":
    main()
