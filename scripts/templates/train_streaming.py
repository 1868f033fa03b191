"""Train a model with DDP on WebDataset shards. It stops and resumes as train_resumable.py does.

One GPU:
    python train_streaming.py --precision bf16 \\
        --shards 'data/train-{000..127}.tar' --test-shards 'data/test-{000..007}.tar'
One node, with a rank for each GPU:
    torchrun --standalone --nproc-per-node=gpu train_streaming.py --precision bf16 --shards ...
Two nodes (run this on each, with N = 0 or 1, and node 0's address as NODE_0):
    torchrun --nnodes=2 --nproc-per-node=gpu --node-rank=N --master-addr=NODE_0 \\
        train_streaming.py --precision bf16 --shards ...
Two ranks on a laptop, with shards that it packs from build_data():
    torchrun --standalone --local-addr=127.0.0.1 --nproc-per-node=2 train_streaming.py --device cpu

Shuffle the samples as you write the shards, and write many more shards than ranks times workers.
To train your own model, edit the section "Your part". With --shards, build_data() is not called.
Without it, each sample is packed once, so put random augmentation in transform().

If the nodes cannot connect, set GLOO_SOCKET_IFNAME to their network interface, such as eth0.
Left out: gradient accumulation, and resuming with another number of ranks or workers.
"""

from __future__ import annotations

import argparse
import base64
import gzip
import http.client
import io
import itertools
import json
import math
import multiprocessing
import os
import random
import re
import resource
import signal
import socket
import subprocess
import sys
import tarfile
import threading
import time
import urllib.error
import urllib.parse
import urllib.request
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from datetime import timedelta
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
import torch.distributed.nn  # Imported before any process group exists, or gloo can crash at exit.
import torch.nn.functional as F
import webdataset as wds
from filelock import FileLock, Timeout
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.distributed.elastic.multiprocessing.errors import record
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ExponentialLR, LRScheduler
from torch.utils.data import (
    DataLoader,
    Dataset,
    IterableDataset,
    TensorDataset,
    default_collate,
    get_worker_info,
)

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


def decode(sample: dict[str, bytes]) -> tuple[Any, Any]:
    """Turn one sample's files, keyed by their extensions, into an (input, target) pair."""
    if "npy" in sample:
        inputs = torch.from_numpy(np.load(io.BytesIO(sample["npy"])))
    else:
        # "torchl" gives a greyscale tensor. Use "pil" for colour, and convert it in transform().
        image = wds.imagehandler("torchl")("jpg", sample.get("png") or sample["jpg"])
        inputs = image.unsqueeze(0)
    if "target.npy" in sample:
        return inputs, torch.from_numpy(np.load(io.BytesIO(sample["target.npy"])))
    return inputs, int(sample["cls"])


def transform(inputs: Any, targets: Any, training: bool) -> tuple[Any, Any]:
    """Preprocess one decoded sample. Apply random augmentation only if `training` is true."""
    return inputs, targets


def build_optimizer(model: nn.Module, args: argparse.Namespace) -> tuple[Optimizer, LRScheduler]:
    """Return your optimizer and its learning-rate scheduler, which is stepped once per epoch."""
    optimizer = torch.optim.SGD(model.parameters(), lr=args.lr, momentum=0.9)
    scheduler = ExponentialLR(optimizer, gamma=0.9)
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
HIGHER_IS_BETTER = True  # This decides which epoch's weights are kept in best.pt.


def compute_metric(outputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor | int]:
    """Return a batch's sum and count. The metric is the total sum divided by the total count."""
    # For regression: return (outputs - targets.view_as(outputs)).abs().sum(), targets.numel()
    counted = targets != IGNORE_INDEX
    correct = counted & (outputs.argmax(dim=1) == targets)
    return correct.sum(), counted.sum()


# ----- Flags --------------------------------------------------------------------------------------


def parse_args(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser()
    parser.add_argument("--shards", help="a folder, or a path or URL with a range like {000..127}")
    parser.add_argument("--test-shards", help="the shards to evaluate on, in the same form")
    parser.add_argument("--epochs", type=positive_int, default=5)
    parser.add_argument("--batch-size", type=positive_int, default=32, help="per rank")
    parser.add_argument("--lr", type=float, default=0.03, help="the initial learning rate")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default="runs/train_streaming", help="the run's folder")
    parser.add_argument("--workers", type=int, help="per rank; by default 0 on a CPU")
    parser.add_argument("--log-every", type=positive_int, default=50, help="in steps, per epoch")
    parser.add_argument("--save-every", type=positive_int, default=500, help="in steps, per epoch")
    parser.add_argument("--precision", choices=["fp32", "bf16", "fp16"], default="fp32")
    parser.add_argument("--device", choices=["auto", "cpu", "cuda"], default="auto")
    parser.add_argument("--compile", action="store_true", help="use torch.compile")
    args, unknown = parser.parse_known_args(argv)
    if unknown:  # argparse would print them all, with any token that a URL holds.
        parser.error(f"unrecognized argument {display_name(unknown[0])}. Is the pattern quoted?")
    if args.test_shards and not args.shards:
        parser.error("--test-shards needs --shards, or the model would train on unrelated data")
    return args


def positive_int(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not a positive integer")
    return int(text)


# ----- Training -----------------------------------------------------------------------------------


def train(args: argparse.Namespace, device: torch.device) -> bool:
    """Return True if the run has finished, and False if a signal has stopped it."""
    stop = StopRequest()

    # Build the data, the model and the optimizer.
    seed_everything(args.seed)  # The same on every rank, so that a random split is too.
    with rank_0_first():
        shards, test_shards = find_shards(args)
        model = build_model().to(device)
    frozen_layers = find_frozen_layers(model)
    ddp_model = DistributedDataParallel(model, gradient_as_bucket_view=True)
    optimizer, scheduler = build_optimizer(model, args)
    scaler = GradScaler(device.type, enabled=args.precision == "fp16")
    args.workers = min(gather_from_ranks(args.workers))  # It affects the order of the samples.
    test_loader = build_test_loader(test_shards, args, device)
    check_ranks_agree(args, shards, test_shards)
    seed_everything(args.seed + 1 + dist.get_rank())  # Each rank draws its own dropout masks.

    # Resume, if --out has a snapshot of this same run.
    state = TrainState(model, optimizer, scheduler, scaler, device)
    state.settings = describe_run(state, shards, args)
    if snapshot := load_snapshot(args.out, state.settings):
        warm_up_ddp(ddp_model, shards, args, device)
        state.load_state_dict(snapshot)
        log(f"Resuming from {args.out}/snapshot.pt at epoch {state.epoch}, step {state.step}")
        del snapshot  # It holds a second copy of the model.
    if state.epoch >= args.epochs:
        log(f"This run has already finished --epochs {args.epochs}, so nothing was trained.")
        log("Raise --epochs to continue it, or change --out to start a new run.")
        return True

    # Train, evaluate and save, one epoch at a time.
    if args.compile:
        model.compile()  # This is torch.compile in place, so the state_dict keeps its keys.
    logger = MetricsLogger(state, args.out / "metrics.jsonl")
    stop.listen()
    for epoch in range(state.epoch, args.epochs):
        model.train()
        frozen_layers.eval()  # Undo train() for any layers that you have frozen.
        batches = epoch_batches(shards, epoch, state.step, args, device)
        train_one_epoch(ddp_model, batches, state, logger, stop, args)
        save_snapshot(state, args.out)  # Save before evaluating, which may be slow or may fail.
        if stop.requested_on_any_rank():
            return False

        total, count = evaluate(model, test_loader, args.precision, device)
        logger.log_epoch(total, count)
        save_if_best(state, total, count, args.out / "best.pt")
        if epoch + 1 == args.epochs and dist.get_rank() == 0:
            save_model(model, args.out / "model.pt")
        scheduler.step()
        state.start_next_epoch()
        save_snapshot(state, args.out)  # Save again, so that a resumed run does not evaluate twice.
    log(format_metric(total, count))
    return True


def train_one_epoch(
    ddp_model: nn.Module,
    batches: Iterable[tuple[Tensor, Tensor, float]],
    state: TrainState,
    logger: MetricsLogger,
    stop: StopRequest,
    args: argparse.Namespace,
) -> None:
    """Train until the epoch ends, or until a signal asks the job to stop."""
    optimizer, scaler, device = state.optimizer, state.scaler, state.device
    for inputs, targets, weight in logger.time_loading(batches):
        inputs = inputs.to(device, non_blocking=True)
        targets = targets.to(device, non_blocking=True)

        optimizer.zero_grad()
        with autocast(args.precision, device):
            loss = weight * compute_loss(ddp_model(inputs), targets)
        scaler.scale(loss).backward()  # DDP averages the gradients during the backward pass.
        scaler.step(optimizer)  # Unless the precision is fp16, this is just optimizer.step().
        scaler.update()

        state.step += 1  # It counts from 0 in each epoch.
        logger.add_step(loss, len(inputs) if weight else 0)

        # These calls communicate, so do not put them under `if rank == 0`.
        if stop.requested_on_any_rank():
            break  # train() saves the snapshot.
        if state.step % args.log_every == 0 or state.step % args.save_every == 0:
            logger.reduce_and_log()  # It exits if the loss is NaN, so that NaN is never saved.
        if state.step % args.save_every == 0:
            save_snapshot(state, args.out)
    logger.reduce_and_log()


@torch.no_grad()
def evaluate(
    model: nn.Module, loader: DataLoader, precision: str, device: torch.device
) -> tuple[float, float]:
    """Return the metric's sum and count. Every rank must call this, with the unwrapped model."""
    model.eval()
    for buffer in model.buffers():  # BatchNorm's statistics differ by rank, and rank 0's are saved.
        dist.broadcast(buffer, src=0)
    totals = torch.zeros(2, dtype=torch.float64, device=device)
    for inputs, targets in loader:
        with autocast(precision, device):
            outputs = model(inputs.to(device, non_blocking=True))
            batch_sum, batch_count = compute_metric(outputs, targets.to(device, non_blocking=True))
        totals[0] += batch_sum
        totals[1] += batch_count
    dist.all_reduce(totals)
    total, count = totals.tolist()
    return require_finite(total, METRIC_NAME), count


# ----- Snapshots ----------------------------------------------------------------------------------


SNAPSHOT_FORMAT = 2


class TrainState:
    """What a snapshot holds. Add any state of your own to state_dict and load_state_dict.

    A resumed run builds everything as a new run does, loads this state, and skips the epoch's first
    `step` batches. It then has the same samples and random numbers as an uninterrupted run.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer,
        scheduler: LRScheduler,
        scaler: GradScaler,
        device: torch.device,
    ) -> None:
        self.model = model
        self.optimizer = optimizer
        self.scheduler = scheduler
        self.scaler = scaler
        self.device = device
        self.settings: dict[str, Any] = {}  # What must not change when the run is resumed.
        self.epoch = 0
        self.step = 0  # The number of steps that are done in this epoch.
        self.loss_sum = 0.0  # The sum of those steps' losses.
        self.best_score: float | None = None

    def start_next_epoch(self) -> None:
        self.epoch += 1
        self.step = 0
        self.loss_sum = 0.0

    def state_dict(self) -> dict[str, Any]:
        """Every rank must call this, because it gathers their RNG states."""
        return {
            "format": SNAPSHOT_FORMAT,
            "settings": self.settings,
            "model": self.model.state_dict(),
            "optimizer": self.optimizer.state_dict(),
            "scheduler": self.scheduler.state_dict(),
            "scaler": self.scaler.state_dict(),
            "progress": (self.epoch, self.step, self.loss_sum),
            "best_score": self.best_score,
            "rng_states": gather_from_ranks(get_rng_state(self.device)),
        }

    def load_state_dict(self, snapshot: dict[str, Any]) -> None:
        self.model.load_state_dict(snapshot["model"])
        self.optimizer.load_state_dict(snapshot["optimizer"])
        self.scheduler.load_state_dict(snapshot["scheduler"])
        self.scaler.load_state_dict(snapshot["scaler"])
        self.epoch, self.step, self.loss_sum = snapshot["progress"]
        self.best_score = snapshot["best_score"]
        if dist.get_rank() < len(snapshot["rng_states"]):  # The job may have more ranks now.
            set_rng_state(snapshot["rng_states"][dist.get_rank()], self.device)


def save_snapshot(state: TrainState, out: Path) -> None:
    """Every rank must call this, although only rank 0 writes."""
    snapshot = state.state_dict()
    if dist.get_rank() == 0:
        require_finite_weights(state.model)
        require_finite_optimizer(state.optimizer)
        save_atomically(snapshot, out / "snapshot.pt")
    dist.barrier()  # No rank may exit before the file is complete.


def load_snapshot(out: Path, settings: dict[str, Any]) -> dict[str, Any] | None:
    """Return the snapshot to resume from, or None for a new run. Every rank must call this."""
    path = out / "snapshot.pt"
    snapshot = read_snapshot(path) if path.exists() else None

    # The nodes may not share a disk, so all ranks take the newest snapshot that any of them sees.
    positions = gather_from_ranks(snapshot["progress"] if snapshot else ())  # () sorts first.
    objects = [snapshot]
    dist.broadcast_object_list(objects, src=positions.index(max(positions)))
    snapshot = objects[0]

    if snapshot is not None:
        require_same_settings(snapshot["settings"], settings, path)
    elif dist.get_rank() == 0:  # Any results in the folder are another run's, so set them aside.
        rename_existing(out / "best.pt")
        rename_existing(out / "metrics.jsonl")
    return snapshot


def get_rng_state(device: torch.device) -> dict[str, Any]:
    algorithm, keys, *position = np.random.get_state()
    return {
        "python": random.getstate(),
        "numpy": (algorithm, np.asarray(keys).tolist(), *position),  # torch.load rejects arrays.
        "torch": torch.get_rng_state(),
        "cuda": torch.cuda.get_rng_state(device) if device.type == "cuda" else None,
    }


def set_rng_state(rng_state: dict[str, Any], device: torch.device) -> None:
    random.setstate(rng_state["python"])
    np.random.set_state(rng_state["numpy"])
    torch.set_rng_state(rng_state["torch"])
    if device.type == "cuda" and rng_state["cuda"] is not None:
        torch.cuda.set_rng_state(rng_state["cuda"], device)


# ----- Setting up the process group ---------------------------------------------------------------


@record  # If a rank fails, torchrun's final report shows its traceback.
def main(argv: list[str] | None = None) -> None:
    args = parse_args(argv)
    device = choose_device(args.device)
    configure_workers(args, device)
    init_distributed(device)
    with lock_folder(args.out) if dist.get_rank() == 0 else nullcontext():
        finished = train(args, device)
    dist.destroy_process_group()  # Only after train() has freed DDP, or gloo can hang at exit.
    if not finished:  # Exit with an error, or a scheduler would think that the job is done.
        raise SystemExit("Stopped by a signal, and saved. Run the same command to resume.")


def choose_device(requested: str) -> torch.device:
    """Return this rank's GPU. "auto" gives the CPU only if the node has no GPU at all."""
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if requested == "cpu" or (requested == "auto" and gpus == 0):
        return torch.device("cpu")
    if gpus == 0:
        raise SystemExit("torch sees no GPU on this node. Check nvidia-smi, or use --device cpu.")
    ranks = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if ranks > gpus:
        raise SystemExit(
            f"{ranks} ranks on this node but {gpus} GPUs. "
            f"Use --nproc-per-node={gpus}, or --device cpu."
        )
    # Slurm can show each rank only its own GPU, which then has index 0.
    device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)) % gpus)
    torch.cuda.set_device(device)
    # cuDNN times its convolution algorithms on the first batch, and keeps the fastest.
    torch.backends.cudnn.benchmark = not torch.are_deterministic_algorithms_enabled()
    return device


TIMEOUT = timedelta(minutes=10)  # How long a rank waits for the others, also while one downloads.


def init_distributed(device: torch.device) -> None:
    # CPU tensors go through gloo, so the ranks can agree to stop without waiting for their GPUs.
    backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
    if "WORLD_SIZE" in os.environ:  # torchrun has described the job in environment variables.
        init_restartable_process_group(backend, device)
    else:  # Plain python runs a job of one rank.
        gpu = device if device.type == "cuda" else None
        store = dist.HashStore()
        dist.init_process_group(backend, store=store, rank=0, world_size=1, device_id=gpu)
    log_placement(device)


def init_restartable_process_group(backend: str, device: torch.device) -> None:
    """This is dist.init_process_group(backend), with a workaround for torchrun's --max-restarts.

    torchrun keeps its store across restarts, so new ranks could read the addresses of dead ones.
    """
    store, rank, world_size = next(dist.rendezvous("env://", timeout=TIMEOUT))
    attempt = store.add("attempts", 0)  # Adding 0 reads the counter.
    store.delete_key("exception_dump")  # NCCL sets this key on a failure, and aborts if it sees it.
    with require_same_device_type(device):
        dist.init_process_group(
            backend,
            store=dist.PrefixStore(f"attempt {attempt}", store),
            rank=rank,
            world_size=world_size,
            timeout=TIMEOUT,
            device_id=device if device.type == "cuda" else None,
        )
    store.add("attempts", 1)  # All ranks have connected, so they have all read the old value.


# ----- Loading data -------------------------------------------------------------------------------


def epoch_batches(
    shards: list[str], epoch: int, first_step: int, args: argparse.Namespace, device: torch.device
) -> Iterator[tuple[Tensor, Tensor, float]]:
    """Yield inputs, targets and a weight for their loss, until every rank has run out of data."""
    rank, world_size = dist.get_rank(), dist.get_world_size()
    shards = random.Random(args.seed + epoch).sample(shards, len(shards))  # The same on all ranks.
    seed = (args.seed + epoch) * world_size + rank
    own_batches = load_batches(shards[rank::world_size], seed, first_step, args, device)
    dummy_batches = None
    for step in itertools.count():
        batch = next(own_batches, None)
        ranks_with_data = torch.tensor(int(batch is not None))
        dist.all_reduce(ranks_with_data)
        if ranks_with_data == 0:
            break
        # DDP divides by the world size, but the mean should be over the ranks that have data.
        weight = world_size / ranks_with_data.item()
        if batch is None:  # This rank must still join DDP's all-reduce, so it adds zeros to it.
            if dummy_batches is None:
                dummy_batches = load_batches(shards, seed, first_step - step, args, device)
            batch = next(dummy_batches)
            weight = 0.0
        if step >= first_step:
            inputs, targets = batch
            yield inputs, targets, weight
    if step == 0:
        raise SystemExit("The training samples do not fill one step. Lower --batch-size.")


def load_batches(
    shards: list[str], seed: int, skip: int, args: argparse.Namespace, device: torch.device
) -> Iterator[Any]:
    """Yield full batches of these shards. The workers' short last batches are merged at the end."""
    loader = DataLoader(
        TrainingBatches(shards, args.batch_size, seed, skip),
        batch_size=None,  # The dataset yields whole batches.
        num_workers=args.workers,
        pin_memory=device.type == "cuda",
        worker_init_fn=shield_worker,
        generator=torch.Generator(),  # Otherwise starting the loader changes the global RNG state.
    )
    leftovers: list[Any] = []
    for batch in loader:
        if batch and len(batch[0]) < args.batch_size:
            leftovers += zip(*batch)
        else:
            yield batch
    yield from wds.batched(args.batch_size, default_collate, partial=False)(leftovers)


class TrainingBatches(IterableDataset):
    """Shuffled batches. Those of the first `skip` steps are empty, to save decoding them."""

    def __init__(self, shards: list[str], batch_size: int, seed: int, skip: int) -> None:
        self.shards = shards
        self.batch_size = batch_size
        self.seed = seed
        self.skip = skip

    def __iter__(self) -> Iterator[Any]:
        worker = get_worker_info()
        worker_id, num_workers = (worker.id, worker.num_workers) if worker else (0, 1)
        samples = read_shards(self.shards[worker_id::num_workers])
        shuffled = wds.shuffle(1000, seed=self.seed)(samples)
        batches = wds.batched(self.batch_size, collation_fn=list, partial=num_workers > 1)(shuffled)
        for index, batch in enumerate(batches):
            # The workers take turns, so the batch comes at this step, or sooner if some run out.
            latest_step = index * num_workers + worker_id
            if latest_step < self.skip and len(batch) == self.batch_size:
                yield []
                continue
            if worker:  # A snapshot cannot reach a worker's RNG state, so seed each batch.
                seed_everything(hash((self.seed, latest_step)))
            yield default_collate([load_sample(sample, training=True) for sample in batch])


def build_test_loader(
    test_shards: list[str], args: argparse.Namespace, device: torch.device
) -> DataLoader:
    return DataLoader(
        EvaluationSamples(test_shards[dist.get_rank() :: dist.get_world_size()]),
        batch_size=args.batch_size,
        num_workers=args.workers,
        persistent_workers=args.workers > 0,
        pin_memory=device.type == "cuda",
        worker_init_fn=shield_worker,
        generator=torch.Generator(),
    )


class EvaluationSamples(IterableDataset):
    """Every sample of these shards, once."""

    def __init__(self, shards: list[str]) -> None:
        self.shards = shards

    def __iter__(self) -> Iterator[Any]:
        for sample in read_shards(list(wds.split_by_worker(self.shards))):
            yield load_sample(sample, training=False)


def load_sample(sample: dict[str, Any], training: bool) -> tuple[Any, Any]:
    try:
        inputs, targets = decode(sample)
        return transform(inputs, targets, training)
    except Exception as error:
        raise RuntimeError(
            f"Cannot decode sample {sample['__key__']} of {sample['__url__']}: {error!r}. "
            "Repair the shard, or edit decode()."
        ) from error


# ----- Finding and reading shards -----------------------------------------------------------------


def find_shards(args: argparse.Namespace) -> tuple[list[str], list[str]]:
    """Return the training shards and the test shards."""
    if not args.shards:
        train_set, test_set = build_data()
        shards = pack_shards(train_set, args.out / "shard", shuffle=True)
        return shards, pack_shards(test_set, args.out / "test", shuffle=False)
    shards = list_shards(args.shards, for_training=True)
    test_shards = list_shards(args.test_shards, for_training=False) if args.test_shards else []
    test_paths = set(map(os.path.realpath, test_shards))
    for shard in shards:
        if os.path.realpath(shard) in test_paths:
            raise SystemExit(f"{display_name(shard)} is in both --shards and --test-shards.")
    log(f"Training on {len(shards)} shards, and testing on {len(test_shards)} (--test-shards).")
    return shards, test_shards


URL_PREFIXES = ("http://", "https://", "file:")


def list_shards(location: str, for_training: bool) -> list[str]:
    if os.path.isdir(location):
        return shards_in_folder(Path(location), for_training)
    try:
        shards = wds.shardlists.expand_urls(location)
    except ValueError:  # Its message would quote the whole URL.
        raise SystemExit("The braces in the shards' pattern do not match.") from None
    for shard in shards:
        if not shard.startswith((*URL_PREFIXES, "pipe:")) and not os.path.isfile(shard):
            raise SystemExit(
                f"There is no shard {display_name(shard)}. "
                "Give a folder, a path, an HTTP URL or pipe:COMMAND."
            )
    return shards


TEST_SHARD_NAME = re.compile(r"(?<![a-z])(test|eval|held|hold|valid|(val|dev)(set)?(?![a-z]))")


def shards_in_folder(folder: Path, for_training: bool) -> list[str]:
    """A folder may hold several splits, so choose its shards by their names."""
    paths = sorted(folder.glob("[!.]*"))
    shards = [path for path in paths if path.name.endswith((".tar", ".tar.gz", ".tgz"))]
    test_shards = [path for path in shards if TEST_SHARD_NAME.search(path.name.lower())]
    others = sorted(set(shards) - set(test_shards))
    train_shards = [path for path in others if "train" in path.name.lower()]
    chosen = (train_shards or others) if for_training else (test_shards or others)
    if not chosen:
        raise SystemExit(f"{folder} has no shards of the right split. Give a pattern of files.")
    if len(chosen) < len(shards):
        purpose = "training" if for_training else "testing"
        log(f"Using {len(chosen)} of {len(shards)} shards for {purpose}, such as {chosen[0]}.")
    return [str(path) for path in chosen]


def pack_shards(dataset: Any, prefix: Path, shuffle: bool) -> list[str]:
    """Write a dataset as 16 shards, once on each node in case disks are not shared."""
    shards = [f"{prefix}-{number:02}.tar" for number in range(16)]
    if os.environ.get("LOCAL_RANK", "0") != "0":
        return shards
    prefix.parent.mkdir(parents=True, exist_ok=True)
    order = torch.randperm(len(dataset)) if shuffle else torch.arange(len(dataset))
    for shard, indices in zip(shards, order.tensor_split(16)):
        partial_path = f"{shard}.{dist.get_rank()}.partial"
        with open(partial_path, "wb") as file, wds.TarWriter(file) as tar:
            for index in indices.tolist():
                inputs, target = map(np.asarray, dataset[index])
                is_class = target.ndim == 0 and target.dtype.kind in "iu"
                label = {"cls": int(target)} if is_class else {"target.npy": target}
                tar.write({"__key__": str(index), "npy": inputs, **label})
        os.replace(partial_path, shard)
    return shards


def read_shards(shards: list[str]) -> Iterator[dict[str, Any]]:
    """Yield each sample as a dict of its files' bytes."""
    for shard in shards:
        try:
            with open_shard(shard) as stream:
                yield from wds.tariterators.group_by_keys(read_tar(stream, display_name(shard)))
        except Exception as error:
            # The error may quote the URL, with its token.
            is_invalid = isinstance(error, http.client.InvalidURL)
            reason = "its URL is invalid." if is_invalid else str(error).partition("?")[0]
            raise RuntimeError(f"Cannot read shard {display_name(shard)}: {reason}") from None


def read_tar(stream: Any, name: str) -> Iterator[dict[str, Any]]:
    """Yield an archive's files, and raise an error unless it ends as a complete archive does."""
    if stream.peek(2).startswith(b"\x1f\x8b"):
        stream = gzip.GzipFile(fileobj=stream)  # Unlike tarfile, this verifies the checksum.
    with tarfile.open(fileobj=stream, mode="r|*") as tar:
        for member in tar:
            if member.issym() or member.islnk():
                raise tarfile.ReadError(f"{member.name} is a link. Use tar -h --hard-dereference.")
            is_hidden = os.path.basename(member.name).startswith(".")  # macOS adds such files.
            if member.isfile() and not is_hidden and (file := tar.extractfile(member)):
                yield {"fname": member.name, "data": file.read(), "__url__": name}
        # tarfile treats any bad header as the end. A real end is followed by a little zero padding.
        padding = tar.fileobj.read(tarfile.RECORDSIZE + 1)
    if any(padding) or not tarfile.BLOCKSIZE <= len(padding) <= tarfile.RECORDSIZE:
        raise tarfile.ReadError("it is truncated or damaged. Copy or write it again.")


def open_shard(shard: str) -> Any:
    if shard.startswith("pipe:"):  # The command must outlive a stop signal, as the workers do.
        command = "trap '' INT TERM USR1; " + shard.removeprefix("pipe:")
        return subprocess.Popen(command, shell=True, stdout=subprocess.PIPE).stdout
    if not shard.startswith(URL_PREFIXES):
        return open(shard, "rb")
    url = urllib.parse.urlsplit(shard)
    credentials, _, host = url.netloc.rpartition("@")
    request = urllib.request.Request(url._replace(netloc=host).geturl())
    if credentials:
        encoded = base64.b64encode(urllib.parse.unquote_to_bytes(credentials)).decode()
        request.add_unredirected_header("Authorization", f"Basic {encoded}")
    for delay in (1, 2, 4, 8):
        try:
            return urllib.request.urlopen(request, timeout=60)
        except OSError as error:
            if isinstance(error, urllib.error.HTTPError) and error.code < 500 and error.code != 429:
                raise  # Waiting does not cure a missing file or a bad token.
            time.sleep(max(delay, requested_wait(error)))
    return urllib.request.urlopen(request, timeout=60)


def requested_wait(error: OSError) -> int:
    """The seconds that a busy server asks for, up to five minutes. Hugging Face uses RateLimit."""
    headers = getattr(error, "headers", None) or {}
    retry_after = re.fullmatch(r"(\d+)", headers.get("Retry-After", ""))
    seconds = retry_after or re.search(r"\br=0;\s*t=(\d+)", headers.get("RateLimit", ""))
    return min(int(seconds[1]), 300) if seconds else 0


def display_name(shard: str) -> str:
    """Name a shard in a message. Only a URL's file name is shown, as the rest may hold a token."""
    if os.path.exists(shard) or not re.search(r"[:?@]", shard):
        return shard
    file_names = re.findall(r"[^/\s'\"]+\.(?:tar\.gz|tar|tgz)\b", shard.partition("?")[0])
    return file_names[-1] if file_names else "(with no .tar in its URL)"


# ----- Logging ------------------------------------------------------------------------------------


class MetricsLogger:
    """Sums the loss on the device, and reports the steps since its last report."""

    def __init__(self, state: TrainState, path: Path) -> None:
        self.state = state
        self.path = path
        self.reset()
        if dist.get_rank() == 0 and path.exists():
            self.drop_records_after_snapshot()

    def reset(self) -> None:
        self.steps = 0
        self.samples = 0
        self.loss_sum = torch.zeros((), dtype=torch.float64, device=self.state.device)
        self.data_wait = 0.0
        self.start = time.perf_counter()

    def time_loading(self, batches: Iterable[Any]) -> Iterator[Any]:
        """Yield the batches, and measure how long the loop waits for them."""
        self.reset()
        requested_at = time.perf_counter()
        for batch in batches:
            self.data_wait += time.perf_counter() - requested_at
            yield batch
            requested_at = time.perf_counter()

    def add_step(self, loss: Tensor, samples: int) -> None:
        self.steps += 1
        self.samples += samples
        self.loss_sum += loss.detach()  # Reading it here would wait for the GPU at every step.

    def reduce_and_log(self) -> None:
        """Log the ranks' mean loss, and add it to the epoch's sum. Exit if it is not finite."""
        if self.steps == 0:
            return
        local_sums = [self.loss_sum.item(), self.samples, self.data_wait]
        sums = torch.tensor(local_sums, dtype=torch.float64)
        dist.all_reduce(sums)
        loss_sum, samples, data_wait = sums.tolist()
        world_size = dist.get_world_size()
        seconds = time.perf_counter() - self.start
        loss = require_finite(loss_sum / (self.steps * world_size), "loss")
        require_finite_gradients(self.state.scaler)
        self.state.loss_sum += loss_sum / world_size
        log(f"  step {self.state.step} | loss {loss:.4f} | {samples / seconds:,.0f} samples/s")
        self.write(
            step=self.state.step,
            loss=loss,
            lr=self.state.optimizer.param_groups[0]["lr"],
            samples_per_second=samples / seconds,
            data_wait_fraction=data_wait / (seconds * world_size),
            peak_memory_bytes=peak_memory_bytes(self.state.device),
        )
        self.reset()

    def log_epoch(self, total: float, count: float) -> None:
        metric = total / count if count else None
        loss = self.state.loss_sum / self.state.step
        summary = f"Epoch {self.state.epoch} | Steps: {self.state.step} | Loss: {loss:.4f}"
        log(summary if metric is None else f"{summary} | {METRIC_NAME}: {metric:.4f}")
        self.write(epoch_loss=loss, **{f"test_{METRIC_NAME}": metric})

    def write(self, **values: float | None) -> None:
        if dist.get_rank() == 0:
            with self.path.open("a") as file:
                file.write(json.dumps({"epoch": self.state.epoch, **values}) + "\n")

    def drop_records_after_snapshot(self) -> None:
        """A resumed run repeats the steps since its snapshot, and must not log them twice."""
        with self.path.open("rb+") as file:
            size = 0
            with suppress(ValueError):  # A crash may have cut the last line short.
                for line in file:
                    values = json.loads(line)
                    step = values.get("step", math.inf)  # An epoch's summary follows its steps.
                    if (values["epoch"], step) > (self.state.epoch, self.state.step):
                        break
                    size += len(line)
            file.truncate(size)


def peak_memory_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024  # Linux counts in KiB.


def log(message: str) -> None:
    if dist.get_rank() == 0:
        with suppress(BrokenPipeError):  # Ctrl-C also ends a `| tee`, and we still have to save.
            print(message, flush=True)


def log_placement(device: torch.device) -> None:
    backend = "nccl" if device.type == "cuda" else "gloo"
    rank = f"Rank {dist.get_rank()} of {dist.get_world_size()}"
    # One write, with its newline, so that the lines of different ranks cannot run together.
    print(f"{rank} on {socket.gethostname()}: {device}, {backend}\n", end="", flush=True)


def format_metric(total: float, count: float) -> str:
    if count == 0:
        return "There is no test data, so the model was not evaluated."
    return f"Test {METRIC_NAME}: {total / count:.4f} ({total:.10g}/{count:.0f})"


# ----- Stopping on a signal -----------------------------------------------------------------------


STOP_SIGNALS = [signal.SIGINT, signal.SIGTERM, signal.SIGUSR1]


class StopRequest:
    """Notes a stop signal. A rank that exited by itself would leave the others waiting for it."""

    def __init__(self) -> None:
        self.requested = False
        self.launcher_pid = os.getppid()

    def listen(self) -> None:
        """Call this when training starts. Until then a signal ends the job, and loses nothing."""
        for signum in STOP_SIGNALS:
            signal.signal(signum, self.handle_signal)
        if sys.platform == "linux":  # This protects a new worker until it has run shield_worker().
            os.register_at_fork(
                before=lambda: signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS),
                after_in_parent=lambda: signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS),
            )

    def handle_signal(self, _signum: int, _frame: object) -> None:
        self.requested = True

    def requested_on_any_rank(self) -> bool:
        """Every rank must call this, and they all get the same answer."""
        # By default SIGUSR1 kills torchrun, which leaves this rank with another parent process.
        if dist.is_torchelastic_launched() and os.getppid() != self.launcher_pid:
            self.requested = True
        requests = torch.tensor(int(self.requested))
        dist.all_reduce(requests)
        return bool(requests)


def shield_worker(_worker_id: int) -> None:
    """Keep a loader worker alive through a stop signal, so that its rank can finish and save."""
    rank_pid = os.getppid()

    def forward_signals() -> None:
        while (received := signal.sigwaitinfo(STOP_SIGNALS)).si_pid != rank_pid:
            os.kill(rank_pid, received.si_signo)
        os._exit(0)  # The signal came from the rank itself, which is shutting its workers down.

    if sys.platform == "linux":
        signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        threading.Thread(target=forward_signals, daemon=True).start()
    else:
        os.setpgrp()  # Leave the process group that torchrun and Ctrl-C signal.


# ----- Saving files safely ------------------------------------------------------------------------


def save_if_best(state: TrainState, total: float, count: float, path: Path) -> None:
    if count == 0:
        return
    score = total / count if HIGHER_IS_BETTER else -total / count
    if state.best_score is None or score > state.best_score:
        state.best_score = score
        if dist.get_rank() == 0:
            save_atomically(cpu_weights(state.model), path)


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


# ----- Refusing a damaged snapshot, or another run's ----------------------------------------------


def read_snapshot(path: Path) -> dict[str, Any]:
    require_intact(path)
    # A schedule that is computed with NumPy leaves NumPy's floats in the optimizer's state.
    numpy_float: list[Any] = [np.float64().__reduce__()[0], np.dtype, type(np.dtype(float))]
    with torch.serialization.safe_globals(numpy_float):
        snapshot = torch.load(path, map_location="cpu", weights_only=True)
    if snapshot.get("format") != SNAPSHOT_FORMAT:
        raise SystemExit(
            f"{path} is not in format {SNAPSHOT_FORMAT}. If an earlier version of this template "
            f"wrote it, run `ddp-tutorial upgrade {path.parent}`. Otherwise change --out."
        )
    return snapshot


def require_intact(path: Path) -> None:
    """torch.save writes a zip archive with checksums, but torch.load does not verify them."""
    with path.open("rb") as file:
        try:
            archive = zipfile.ZipFile(file)
            # No checksum covers this field. If it marks a folder, torch leaves the tensor unfilled.
            has_folder = any(entry.external_attr & 0xFFFF for entry in archive.infolist())
            damaged = has_folder or archive.testzip() is not None
        except Exception:  # Which exception it is depends on where the damage lies.
            damaged = True
    if damaged:
        raise SystemExit(f"{path} is damaged. Restore it from a backup, or change --out.")


def require_same_settings(saved: dict[str, Any], current: dict[str, Any], path: Path) -> None:
    for name, value in current.items():
        saved_value = saved.get(name, value)
        if isinstance(value, list):  # A fingerprint may be rounded differently on another machine.
            if len(saved_value) != len(value) or not np.allclose(saved_value, value, rtol=1e-3):
                raise SystemExit(f"{path} is for other {name}. Restore the data, or change --out.")
        elif saved_value != value:
            raise SystemExit(
                f"{path} is for a run whose {name} is {saved_value}, not {value}. "
                "Match it, or change --out."
            )


def describe_run(state: TrainState, train_data: Any, args: argparse.Namespace) -> dict[str, Any]:
    """Return the settings that a snapshot must match in order to be resumed."""
    rng_state = get_rng_state(state.device)
    samples, same_samples = probe_samples(train_data, args)
    set_rng_state(rng_state, state.device)
    settings = describe_data(train_data, args)
    settings |= describe_optimizer(state.optimizer, state.scheduler, args)
    return settings | fingerprint(samples, same_samples)


def describe_data(shards: list[str], args: argparse.Namespace) -> dict[str, Any]:
    file_names = " ".join(Path(display_name(shard)).name for shard in shards)
    settings = {
        "data source": "shards",
        "number of shards": len(shards),
        "checksum of the shards' names": zlib.crc32(file_names.encode()),
        "number of ranks": dist.get_world_size(),
        "--batch-size": args.batch_size,
        "--workers": args.workers,
        "--seed": args.seed,
    }
    if all(map(os.path.isfile, shards)):
        settings["total size of the shards"] = sum(map(os.path.getsize, shards))
    return settings


def describe_optimizer(
    optimizer: Optimizer, scheduler: LRScheduler, args: argparse.Namespace
) -> dict[str, Any]:
    """Loading a snapshot would silently undo an edit to any of these hyperparameters."""
    settings = {
        "--lr": args.lr,
        "--precision": args.precision,
        "optimizer": type(optimizer).__name__,
        "scheduler": type(scheduler).__name__,
    }
    for name in optimizer.defaults:
        settings[name] = ", ".join(str(group[name]) for group in optimizer.param_groups)
    for name, value in scheduler.state_dict().items():
        if not name.startswith("_") and not callable(value):
            settings[name] = str(value)
    return settings


def probe_samples(shards: list[str], args: argparse.Namespace) -> list[list[Any]]:
    """Decode the first samples of three shards twice, with the same seed."""
    samples: list[dict[str, Any]] = []
    for start in sorted({0, len(shards) // 2, len(shards) - 1}):
        samples += itertools.islice(read_shards(shards[start:]), 6)
    if not samples:
        raise SystemExit("The shards hold no samples. Each needs files such as 1.jpg and 1.cls.")
    passes = []
    for _ in range(2):
        seed_everything(0)
        passes.append([load_sample(sample, training=True) for sample in samples])
    return passes


def fingerprint(samples: list[Any], same_samples: list[Any]) -> dict[str, list[float]]:
    """Summarize a few samples, so that other data of the same size can be recognized."""
    summaries = {}
    for column, name in enumerate(["inputs", "targets"]):
        means = [torch.as_tensor(sample[column]).double().abs().mean() for sample in samples]
        again = [torch.as_tensor(sample[column]).double().abs().mean() for sample in same_samples]
        if means == again:  # They differ if the augmentation has an RNG of its own.
            summaries[name] = [mean.item() for mean in means]
    return summaries


# ----- Refusing NaN and inf -----------------------------------------------------------------------


def require_finite(value: float, name: str) -> float:
    if not math.isfinite(value):
        raise SystemExit(f"The {name} is {value}. Lower --lr, or look for NaN or inf in the data.")
    return value


def require_finite_gradients(scaler: GradScaler) -> None:
    """The scaler skips a step with NaN gradients and halves its scale, even if it is every step."""
    if scaler.get_scale() < 0.001:
        raise SystemExit("The gradients are always NaN or inf. Lower --lr, or change --precision.")


def require_finite_weights(model: nn.Module) -> None:
    """The last update can spoil the weights although every loss so far was finite."""
    # An attention mask may rightly hold -inf, so the buffers' negative values are not checked.
    buffers = [buffer.clamp(min=0) for buffer in model.buffers() if buffer.is_floating_point()]
    require_finite_tensors([*model.parameters(), *buffers])


def require_finite_tensors(tensors: list[Tensor]) -> None:
    if sum((~tensor.isfinite()).sum() for tensor in tensors) > 0:
        raise SystemExit("Training has produced NaN or inf, which was not saved. Lower --lr.")


def require_finite_optimizer(optimizer: Optimizer) -> None:
    values = [value for state in optimizer.state.values() for value in state.values()]
    require_finite_tensors([value for value in values if isinstance(value, Tensor)])


# ----- Refusing nodes that differ -----------------------------------------------------------------


@contextmanager
def require_same_device_type(device: torch.device) -> Iterator[None]:
    """Stop the job if only some nodes have GPUs. NCCL and gloo would wait for each other."""
    store, rank, world_size = next(dist.rendezvous("env://", timeout=TIMEOUT))
    store.set(f"device type {rank}", device.type)
    types = store.multi_get([f"device type {peer}" for peer in range(world_size)])
    if len(set(types)) > 1:
        raise SystemExit(
            f"Rank {types.index(b'cpu')} has no GPU, but other ranks do. "
            "Check nvidia-smi on its node, or use --device cpu on every node."
        )
    yield  # Rank 0 may be hosting the store, so keep it open while the ranks connect.


def check_ranks_agree(args: argparse.Namespace, train_data: Any, test_data: Any) -> None:
    """Stop the job if the nodes differ in a way that would silently spoil it, or make it hang."""
    values = {name: value for name, value in vars(args).items() if isinstance(value, int | float)}
    del values["workers"]  # Its default depends on the node.
    values["precision"] = args.precision
    values["the size of the training data"] = len(train_data)
    values["the size of the test data"] = len(test_data)
    all_values = gather_from_ranks(values)
    for rank, other_values in enumerate(all_values):
        for name, expected in all_values[0].items():
            if other_values.get(name) != expected:
                raise SystemExit(
                    f"The ranks disagree on {name}: rank 0 has {expected}, and rank {rank} has "
                    f"{other_values.get(name)}. Give every node the same flags and data."
                )


# ----- Small helpers ------------------------------------------------------------------------------


def seed_everything(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.manual_seed(seed)


def autocast(precision: str, device: torch.device) -> torch.autocast:
    dtype = torch.float16 if precision == "fp16" else torch.bfloat16
    return torch.autocast(device.type, dtype=dtype, enabled=precision != "fp32")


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


@contextmanager
def rank_0_first() -> Iterator[None]:
    """Run the block in three turns, so that no two ranks download the same file at once."""
    if dist.get_rank() == 0:
        turn = 0
    elif os.environ.get("LOCAL_RANK") == "0":  # One rank per node, in case disks are not shared.
        turn = 1
    else:
        turn = 2
    for _ in range(turn):
        dist.barrier()
    yield
    for _ in range(2 - turn):
        dist.barrier()


def gather_from_ranks(value: Any) -> list[Any]:
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def warm_up_ddp(
    ddp_model: nn.Module, train_data: Any, args: argparse.Namespace, device: torch.device
) -> None:
    """Run a throwaway backward pass, so that the next step is rounded as in the original run.

    DDP regroups the gradients after its first backward pass, which changes the order of the sums.
    """
    if dist.get_world_size() > 2:  # With two ranks, the order makes no difference.
        samples, _ = probe_samples(train_data, args)
        inputs, targets = default_collate([samples[0]] * args.batch_size)
        ddp_model.train()
        with autocast(args.precision, device):
            loss = compute_loss(ddp_model(inputs.to(device)), targets.to(device))
        loss.backward()


if __name__ == "__main__":
    main()
