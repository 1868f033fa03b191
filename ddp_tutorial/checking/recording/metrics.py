"""Records a rank's own part of an evaluation, and how it may share it without a collective."""

import builtins
import io
import os
import sys
import weakref
from collections.abc import Callable, Hashable
from functools import partial
from multiprocessing.connection import Connection
from multiprocessing.queues import Queue, SimpleQueue
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, RandomSampler, SequentialSampler, TensorDataset

from ddp_tutorial.checking.cuda.tensors import KeepOnCpu
from ddp_tutorial.checking.events import DataShared, MetricComputed, MetricsCounted, SliceEvaluated
from ddp_tutorial.checking.recording.conditions import as_number
from ddp_tutorial.checking.recording.recorder import Recorder
from ddp_tutorial.checking.recording.tensor_summaries import (
    as_bytes,
    digest,
    is_readable,
    tensors_in,
)
from ddp_tutorial.instrumenting.patching import Function, intercept

REDUCTIONS: tuple[Function, ...] = (
    *(torch.sum, torch.Tensor.sum, torch.mean, torch.Tensor.mean),
    *(torch.count_nonzero, torch.Tensor.count_nonzero),
    *(functional.cross_entropy, functional.kl_div, functional.cosine_similarity),
    *(functional.binary_cross_entropy, functional.binary_cross_entropy_with_logits),
    *(function for name, function in vars(functional).items() if name.endswith("_loss")),
)
FUNCTIONAL_COLLECTIVES = ("all_reduce", "all_reduce_coalesced", "all_gather_into_tensor")
# What these packages open is a log, a pipe to a child or the checker's own record, and no result.
IGNORED_WRITERS = (
    *("logging.", "loguru.", "tensorboard.", "tensorboardX."),
    *("subprocess.", "multiprocessing.", "ddp_tutorial.checking.", "ddp_tutorial.instrumenting."),
)
MAX_EVENTS = 5000
MAX_METRICS = 8
ROWS_TO_HASH = 4


def is_ignored_writer(frame: FrameType) -> bool:
    """Look through the standard library, such as pathlib and shutil, for who wants the file."""
    module = str(frame.f_globals.get("__name__"))
    if f"{module}.".startswith(IGNORED_WRITERS):
        return True
    is_standard = module.partition(".")[0] in sys.stdlib_module_names
    return is_standard and frame.f_back is not None and is_ignored_writer(frame.f_back)


def find_rows(view: object) -> tuple[int, range] | None:
    """If the tensor is a slice of another's rows, return a hash of that one, and the rows."""
    with torch._C.DisableTorchFunction():
        if type(view) is not torch.Tensor or not is_readable(view) or view._base is None:
            return None
        whole = view._base
        if not (view.dim() and view.numel() and whole.dim() and whole.is_contiguous()):
            return None
        if view.shape[1:] != whole.shape[1:] or view.stride(0) < whole.stride(0):
            return None
        start = (view.storage_offset() - whole.storage_offset()) // whole.stride(0)
        stride = view.stride(0) // whole.stride(0)
        sample = whole[:: max(1, len(whole) // ROWS_TO_HASH)]
        return digest(as_bytes(sample).tobytes()), range(start, start + stride * len(view), stride)


class MetricHooks:
    """Install these after the overlay, whose own file operations they must not see."""

    def __init__(self, recorder: Recorder, mode: KeepOnCpu) -> None:
        self.recorder = recorder
        self.recorded: set[Hashable] = set()
        self.batch = 0
        self.batch_size: int | None = None
        self.batch_metrics: set[float | None] = set()
        self.files: weakref.WeakSet[Any] = weakref.WeakSet()
        for function in REDUCTIONS:
            mode.observers[function] = partial(self.reduced, mode.observers.get(function))
        for name in FUNCTIONAL_COLLECTIVES:
            if operation := getattr(torch.ops._c10d_functional, name, None):
                mode.observers[operation] = lambda result: self.record_sharing("a collective")
        self.loaded_slice: torch.Tensor | None = None
        intercept(nn.Module, "_call_impl")(self.forward)
        intercept(DataLoader, "__iter__")(self.start_loader)
        intercept(builtins, "open", io)(self.open)
        intercept(Connection, "send")(self.send)
        for owner, name in [(Queue, "put"), (SimpleQueue, "put")]:
            intercept(owner, name)(partial(self.call_by_user, "a queue"))
        for name in ("set", "add"):
            intercept(dist.Store, name)(partial(self.call_by_user, "a store"))

    def is_first(self, key: Hashable) -> bool:
        if len(self.recorded) >= MAX_EVENTS:
            self.recorder.note("too many metrics")
            return False
        is_first = key not in self.recorded
        self.recorded.add(key)
        return is_first

    def start_loader(self, original: Function, loader: DataLoader) -> Any:
        """A batch is a copy, so remember the tensor if the loader reads all of it."""
        dataset, sampler = loader.dataset, loader.sampler
        self.loaded_slice = None
        if type(dataset) is TensorDataset and type(sampler) in (SequentialSampler, RandomSampler):
            self.loaded_slice = dataset.tensors[0] if loader.batch_size else None
        return original(loader)

    def forward(self, original: Function, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        recorder = self.recorder
        is_evaluating = recorder.in_top_level_code and not torch.is_grad_enabled()
        if is_evaluating and next(module.parameters(), None) is not None:
            inputs = next(tensors_in([args, kwargs]), None)
            self.batch_size = len(inputs) if inputs is not None and inputs.dim() else None
            loaded = None if recorder.loader_pass is None else self.loaded_slice
            found = find_rows(inputs) or find_rows(loaded)
            if found and self.is_first((recorder.counts.steps, *found)):
                location = recorder.current_location()
                recorder.write(SliceEvaluated(location, recorder.counts.steps, *found))
        return original(module, *args, **kwargs)

    def reduced(self, other_observer: Callable[[Any], None] | None, result: Any) -> None:
        if other_observer:
            other_observer(result)
        recorder = self.recorder
        if recorder.in_fetch or recorder.in_backward or type(result) is not torch.Tensor:
            return
        key = recorder.counts.forwards, result.requires_grad
        if result.numel() == 1 and self.is_first(key):
            has_open_file = any(not file.closed for file in self.files)
            recorder.write(
                MetricComputed(recorder.loader_pass, result.requires_grad, has_open_file)
            )
        if result.numel() == 1 and not torch.is_grad_enabled():
            self.count_metric(result)

    def count_metric(self, result: torch.Tensor) -> None:
        """Count a batch's distinct values, so that `loss.mean()` is not a second metric.

        A count of the batch's samples is no metric either.
        """
        recorder = self.recorder
        if self.batch != recorder.counts.forwards:
            self.batch, self.batch_metrics = recorder.counts.forwards, set()
        if recorder.in_forward:  # Only the model's last result can be its loss.
            self.batch_metrics = {as_number(result)} if result.is_floating_point() else set()
        elif result.is_floating_point() or as_number(result) != self.batch_size:
            self.batch_metrics.add(as_number(result))
        count = len(self.batch_metrics)
        key = "count", recorder.counts.steps, recorder.loader_pass, count
        if 1 < count <= MAX_METRICS and self.is_first(key):
            recorder.write(MetricsCounted(recorder.loader_pass, count))

    def record_sharing(self, means: str) -> None:
        counts = self.recorder.counts
        key = means, counts.forwards, counts.steps, counts.collectives
        if not self.recorder.in_fetch and self.is_first(key):
            self.recorder.write(DataShared(means))

    def open(
        self, original: Function, file: Any, mode: str = "r", *args: Any, **kwargs: Any
    ) -> Any:
        opened = original(file, mode, *args, **kwargs)
        is_written = set(mode) & set("wax+") and file != os.devnull
        if is_written and not is_ignored_writer(sys._getframe(2)):
            self.files.add(opened)
            self.record_sharing("a file")
        return opened

    def send(self, original: Function, *args: Any, **kwargs: Any) -> Any:
        self.record_sharing("a pipe")
        return original(*args, **kwargs)

    def call_by_user(self, means: str, original: Function, *args: Any, **kwargs: Any) -> Any:
        """DataLoader and torch.distributed use queues and stores too."""
        if self.recorder.is_user_file(sys._getframe(2).f_code.co_filename):
            self.record_sharing(means)
        return original(*args, **kwargs)
