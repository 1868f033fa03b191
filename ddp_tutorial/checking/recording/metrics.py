"""Records that a rank computes a metric, and the ways besides collectives that it may share one."""

import builtins
import io
import os
import sys
import weakref
from collections.abc import Callable, Hashable
from functools import partial
from multiprocessing.connection import Connection
from multiprocessing.queues import Queue, SimpleQueue
from typing import Any

import torch
import torch.distributed as dist
from torch.nn import functional

from ddp_tutorial.checking.cuda.tensors import KeepOnCpu
from ddp_tutorial.checking.events import DataShared, MetricComputed
from ddp_tutorial.checking.patching import Function, intercept
from ddp_tutorial.checking.recording.recorder import Recorder

REDUCTIONS = (
    *(torch.sum, torch.Tensor.sum, torch.mean, torch.Tensor.mean),
    *(torch.count_nonzero, torch.Tensor.count_nonzero),
    *(functional.cross_entropy, functional.kl_div, functional.cosine_similarity),
    *(functional.binary_cross_entropy, functional.binary_cross_entropy_with_logits),
    *(function for name, function in vars(functional).items() if name.endswith("_loss")),
)
FUNCTIONAL_COLLECTIVES = ("all_reduce", "all_reduce_coalesced", "all_gather_into_tensor")
# What these modules open is a log or a pipe to a child, and holds no results.
IGNORED_WRITERS = (
    "logging",
    "loguru",
    "tensorboard",
    "tensorboardX",
    "subprocess",
    "multiprocessing",
)
MAX_EVENTS = 2000


class MetricHooks:
    """Install these after the overlay, whose own file operations they must not see."""

    def __init__(self, recorder: Recorder, mode: KeepOnCpu) -> None:
        self.recorder = recorder
        self.recorded: set[Hashable] = set()
        self.files: weakref.WeakSet[Any] = weakref.WeakSet()
        for function in REDUCTIONS:
            mode.observers[function] = partial(self.reduced, mode.observers.get(function))
        for name in FUNCTIONAL_COLLECTIVES:
            if operation := getattr(torch.ops._c10d_functional, name, None):
                mode.observers[operation] = lambda result: self.record_sharing("a collective")
        intercept(builtins, "open", io)(self.open)
        intercept(Connection, "send")(self.send)
        for owner, name in [(Queue, "put"), (SimpleQueue, "put")]:
            intercept(owner, name)(partial(self.call_by_user, "a queue"))
        for name in ("set", "add"):
            intercept(dist.Store, name)(partial(self.call_by_user, "a store"))

    def is_first(self, key: Hashable) -> bool:
        if key in self.recorded or len(self.recorded) >= MAX_EVENTS:
            return False
        self.recorded.add(key)
        return True

    def reduced(self, other_observer: Callable[[Any], None] | None, result: Any) -> None:
        if other_observer:
            other_observer(result)
        recorder = self.recorder
        if recorder.in_fetch or recorder.in_backward or type(result) is not torch.Tensor:
            return
        if result.numel() != 1 or (result.requires_grad and recorder.loader_pass is None):
            return
        if self.is_first((recorder.loader_pass, recorder.counts.loader_passes)):
            has_open_file = any(not file.closed for file in self.files)
            recorder.write(MetricComputed(recorder.loader_pass, has_open_file))

    def record_sharing(self, means: str) -> None:
        counts = self.recorder.counts
        if not self.recorder.in_fetch and self.is_first((means, *vars(counts).values())):
            self.recorder.write(DataShared(means))

    def open(
        self, original: Function, file: Any, mode: str = "r", *args: Any, **kwargs: Any
    ) -> Any:
        opened = original(file, mode, *args, **kwargs)
        caller = sys._getframe(2).f_globals.get("__name__", "")
        is_ignored = caller.partition(".")[0] in IGNORED_WRITERS
        if set(mode) & set("wax+") and not is_ignored and file != os.devnull:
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
