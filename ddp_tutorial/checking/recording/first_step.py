"""Stores the weights and the batches of the first step, or replays those of another run."""

import inspect
import itertools
import math
import os
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import closing, suppress
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import distributed_c10d
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.data import default_collate, get_worker_info
from torch.utils.data._utils.fetch import _IterableDatasetFetcher, _MapDatasetFetcher
from torch.utils.data.dataloader import _BaseDataLoaderIter
from torch.utils.weak import WeakIdKeyDictionary

from ddp_tutorial.checking.events import FirstStep, StoredBatch, StoredPass
from ddp_tutorial.checking.recording.randomness import RandomnessControl
from ddp_tutorial.checking.recording.steps import StepHooks, weights_of
from ddp_tutorial.checking.recording.stored_values import (
    batch_digest,
    concatenate,
    load,
    serialize,
    store,
    write_file,
)
from ddp_tutorial.checking.recording.tensor_summaries import (
    PROJECTION_SIZE,
    is_readable,
    rng_hashes_by_library,
    tensors_in,
)
from ddp_tutorial.data.batches import BatchSource
from ddp_tutorial.instrumenting.patching import Function, intercept, on_import
from ddp_tutorial.instrumenting.wording import Location

MAX_BATCHES = 128  # Of each pass, and also the most backward passes that are recorded.
MAX_BYTES_PER_PASS = 2**28
MAX_BYTES_OF_WEIGHTS = 2**30
GATHERS = ("all_gather", "all_gather_into_tensor", "all_gather_single")
LIGHTNING_CLASSES = {
    "lightning.pytorch": "Trainer",
    "pytorch_lightning": "Trainer",
    "lightning.fabric": "Fabric",
}


class FirstStepHooks:
    def __init__(self, steps: StepHooks) -> None:
        self.steps, self.recorder = steps, steps.recorder
        self.plan, self.folder = self.recorder.plan, self.recorder.scratch.first_step
        self.has_ended = False
        self.passes: list[StoredPass] = []
        self.stored_bytes: Counter[object] = Counter()
        self.in_loader = False
        self.seen_weights = WeakIdKeyDictionary()
        self.weights: list[Path | None] = []
        self.losses: list[float] = []
        self.local_grads: list[dict[int, np.ndarray]] = []  # After each backward pass.
        self.latest_gather: Location | None = None
        self.gather: Location | None = None  # The latest one that a backward pass followed.
        self.randomness = RandomnessControl(steps.mode, self.plan.first_step_only, self.in_step)

        intercept(_MapDatasetFetcher, "fetch")(self.fetch)
        intercept(_IterableDatasetFetcher, "fetch")(self.fetch)
        intercept(_BaseDataLoaderIter, "__next__")(self.next_batch)
        intercept(BatchSource, "local_batches")(self.local_batches)
        intercept(nn.Module, "_call_impl")(self.call)
        intercept(torch.autograd, "_engine_run_backward")(self.backward)
        for name in GATHERS:
            if hasattr(dist, name):
                intercept(dist, name, distributed_c10d)(self.all_gather)
        register_optimizer_step_post_hook(self.after_step)
        if self.plan.replay:
            intercept(dist, "init_process_group", distributed_c10d)(require_one_rank)
            on_import(dict.fromkeys(LIGHTNING_CLASSES, use_one_device))

    @property
    def is_active(self) -> bool:
        if self.recorder.counts.steps:  # A step without an optimizer does not reach `after_step`.
            self.randomness.remove()
        return not self.recorder.counts.steps

    def in_step(self) -> bool:
        return self.is_active and bool(self.passes) and not self.is_loading()

    def is_loading(self) -> bool:
        return self.in_loader or self.recorder.in_fetch or get_worker_info() is not None

    def fetch(self, original: Function, fetcher: Any, indices: Any) -> Any:
        """Store a batch's samples if a collate_fn may pad them. This may run in a worker."""
        collate_fn = fetcher.collate_fn
        is_stacked = collate_fn is default_collate or not fetcher.auto_collation
        is_needed = self.is_active and not self.plan.replay and not is_stacked
        if not is_needed or (self.folder / "ended").exists():
            return original(fetcher, indices)

        def store_and_collate(samples: Any) -> Any:
            contents = b""
            with suppress(Exception):  # Not every sample can be pickled.
                if self.stored_bytes[id(fetcher)] < MAX_BYTES_PER_PASS:
                    contents = serialize(samples)
            rng_hashes = rng_hashes_by_library()
            batch = collate_fn(samples)
            # A random collate_fn would give one process other masks, so its result is used.
            if contents and rng_hashes == rng_hashes_by_library():
                self.stored_bytes[id(fetcher)] += max(
                    len(contents), MAX_BYTES_PER_PASS // MAX_BATCHES
                )
                with suppress(Exception):
                    write_file(self.samples_path(batch), contents)
            return batch

        fetcher.collate_fn = store_and_collate
        try:
            return original(fetcher, indices)
        finally:
            fetcher.collate_fn = collate_fn

    def samples_path(self, batch: Any) -> Path:
        return self.folder / f"samples-{batch_digest(batch):x}"

    def next_batch(self, original: Function, loader_iter: Any) -> Any:
        is_wanted = self.is_active or self.plan.replay
        if not is_wanted or self.is_loading() or not self.recorder.in_top_level_code:
            return original(loader_iter)
        self.in_loader = True
        try:
            is_first = loader_iter._num_yielded == 0 or not hasattr(loader_iter, "stored_pass")
            batch = original(loader_iter)
            if is_first:
                loader_iter.stored_pass = self.begin_pass()
            return self.deliver(batch, loader_iter.stored_pass, loader_iter._collate_fn)
        finally:
            self.in_loader = False

    def local_batches(self, original: Function, *args: Any, **kwargs: Any) -> Iterator[Any]:
        """`fit` loads its batches without a DataLoader."""
        number = self.begin_pass()
        with closing(original(*args, **kwargs)) as batches:
            while True:
                self.in_loader = self.is_active
                try:
                    batch = next(batches)
                except StopIteration:
                    return
                finally:
                    self.in_loader = False
                yield self.deliver(batch, number, None) if self.is_active else batch

    def begin_pass(self) -> int:
        self.passes.append(StoredPass(self.recorder.current_location(), []))
        return len(self.passes) - 1

    def deliver(self, batch: Any, number: int, collate_fn: Any) -> Any:
        """Store a batch on its way to the script, or replace it with the one to replay."""
        batches = self.passes[number].batches
        if not self.plan.replay:
            if len(batches) < MAX_BATCHES:
                batches.append(self.store_batch(batch, number))
            return batch
        parts = self.plan.replay.batches.get((number, len(batches)))
        batches.append(None)
        if not parts:
            return batch
        values = [load(part.path) for part in parts]
        if parts[0].is_collated:
            return concatenate(values)
        return collate_fn(list(itertools.chain(*values)))

    def store_batch(self, batch: Any, number: int) -> StoredBatch | None:
        with suppress(Exception):  # Neither an odd batch nor a full disk may stop the script.
            if (path := self.samples_path(batch)).exists():
                return StoredBatch(path, is_collated=False)
            if self.stored_bytes[number] < MAX_BYTES_PER_PASS:
                path = store(self.folder, batch)
                self.stored_bytes[number] += path.stat().st_size
                return StoredBatch(path, is_collated=True)
        return None

    def call(self, original: Function, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        is_traced = torch.jit.is_tracing() or torch.compiler.is_compiling()
        if not is_traced and self.in_step() and self.recorder.in_top_level_code:
            for weight in itertools.chain(module.parameters(), module.buffers()):
                if weight not in self.seen_weights and is_readable(weight):
                    self.seen_weights[weight] = True
                    self.weights.append(self.store_or_replace(weight.data))
        return original(module, *args, **kwargs)

    def store_or_replace(self, weight: torch.Tensor) -> Path | None:
        """Weights are matched by their order of use, because a wrapper changes their names."""
        if replay := self.plan.replay:
            if path := replay.weights.get(len(self.weights)):
                stored = load(path)
                if stored.shape == weight.shape and not torch.equal(stored, weight):
                    weight.copy_(stored)
        elif dist.is_initialized() and dist.get_rank() == 0:
            self.stored_bytes["weights"] += weight.nbytes
            if self.stored_bytes["weights"] <= MAX_BYTES_OF_WEIGHTS:
                with suppress(Exception):  # The disk may be full, or the tensor of an odd type.
                    return store(self.folder, weight)
        return None

    def all_gather(self, original: Function, *args: Any, **kwargs: Any) -> Any:
        """Note a gather of features. A loss or a count that is gathered has fewer dimensions."""
        if self.in_step() and self.weights and not self.recorder.in_backward:
            tensors = list(tensors_in([args, kwargs]))
            if all(tensor.is_floating_point() and tensor.dim() > 1 for tensor in tensors):
                self.latest_gather = self.recorder.current_location()
        return original(*args, **kwargs)

    def backward(self, original: Function, roots: Any, *args: Any, **kwargs: Any) -> Any:
        is_outermost = kwargs.get("accumulate_grad") and not self.recorder.in_backward
        if not is_outermost or not self.is_active or len(self.losses) >= MAX_BATCHES:
            return original(roots, *args, **kwargs)
        self.gather = self.latest_gather
        result = original(roots, *args, **kwargs)
        loss = roots[0]
        is_scalar = torch.is_tensor(loss) and is_readable(loss) and loss.numel() == 1
        self.losses.append(loss.item() if is_scalar else math.nan)
        self.local_grads.append(
            {id(weight): history.local_grads for weight, history in self.steps.gradients.items()}
        )
        return result

    def after_step(self, optimizer: Optimizer, *call: object) -> None:
        if self.is_active or self.has_ended:
            return
        self.has_ended = True
        with suppress(OSError):
            write_file(self.folder / "ended", b"")
        self.recorder.write(self.describe_step(weights_of(optimizer)))
        if self.plan.first_step_only:
            threading.Event().wait()  # The checker ends the job once every rank has got here.

    def describe_step(self, weights: list[torch.Tensor]) -> FirstStep:
        zeros = np.zeros(PROJECTION_SIZE)
        totals = [
            [grads.get(id(weight), zeros) for weight in weights] for grads in self.local_grads
        ]
        shape = len(totals), len(weights) * PROJECTION_SIZE
        dtypes = {weight.dtype for weight in weights if weight.requires_grad}
        return FirstStep(
            passes=self.passes,
            weights={number: path for number, path in enumerate(self.weights) if path},
            losses=self.losses,
            local_grads=np.diff(np.reshape(totals, shape), axis=0, prepend=0),
            gather=self.gather,
            epsilon=max((torch.finfo(dtype).eps for dtype in dtypes), default=0),
            needs_control=self.randomness.needs_control,
        )


def require_one_rank(original: Function, *args: Any, **kwargs: Any) -> None:
    """Fail at once if the script has a fixed world size, rather than wait for the other ranks."""
    world_size = inspect.signature(original).bind(*args, **kwargs).arguments.get("world_size", -1)
    if world_size == -1:
        world_size = int(os.environ.get("WORLD_SIZE", 1))
    if world_size > 1:
        raise SystemExit(f"it asks for {world_size} ranks")
    original(*args, **kwargs)


def use_one_device(lightning: ModuleType) -> None:
    """Lightning takes the job's layout from the script, and refuses a launcher that differs."""

    @intercept(getattr(lightning, LIGHTNING_CLASSES[lightning.__name__]), "__init__")
    def init(original: Function, *args: Any, **kwargs: Any) -> None:
        original(*args, **{**kwargs, "devices": 1, "num_nodes": 1})
