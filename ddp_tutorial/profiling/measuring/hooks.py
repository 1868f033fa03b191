"""Hooks into torch that mark the phases of a step on the timeline."""

import os
import sys
import threading
import warnings
import weakref
from collections.abc import Callable, Mapping, MutableMapping
from functools import partial, wraps
from itertools import count
from types import FunctionType
from typing import Any, cast

import torch
import torch._dynamo
import torch.distributed as dist
from torch import nn
from torch._dynamo.eval_frame import skip_code
from torch.distributed import distributed_c10d
from torch.nn.modules.module import _global_forward_pre_hooks
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import (
    Optimizer,
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.utils._pytree import tree_leaves
from torch.utils.data import default_collate
from torch.utils.data.dataloader import DataLoader, _BaseDataLoaderIter

from ddp_tutorial.instrumenting.patching import Function, intercept
from ddp_tutorial.instrumenting.wording import Location
from ddp_tutorial.profiling.measurements import (
    BACKWARD,
    BETWEEN,
    DATA,
    FORWARD,
    OPTIMIZER,
    WAITING,
    Loader,
)
from ddp_tutorial.profiling.measuring.missing_steps import MissingSteps
from ddp_tutorial.profiling.measuring.stacks import Stack, capture
from ddp_tutorial.profiling.measuring.timeline import Call, Timeline

COLLECTIVES = (
    *("all_reduce", "reduce", "broadcast", "barrier", "monitored_barrier", "send", "recv"),
    *("all_gather", "all_gather_into_tensor", "gather", "scatter", "all_to_all"),
    *("all_to_all_single", "reduce_scatter", "reduce_scatter_tensor"),
    *("all_gather_object", "broadcast_object_list", "gather_object", "scatter_object_list"),
)
# A key that never changes, because torch.compile would recompile for each new one.
FORWARD_HOOK_KEY = -1


def first_tensor(value: object) -> torch.Tensor | None:
    if isinstance(value, torch.Tensor):
        return value if value.dim() else None
    if isinstance(value, Mapping):
        value = list(value.values())
    items = value if isinstance(value, list | tuple) else ()
    return next((tensor for tensor in map(first_tensor, items) if tensor is not None), None)


def count_samples(call: Call, batch: object) -> None:
    if (tensor := first_tensor(batch)) is not None:
        call.samples, call.elements = tensor.size(0), tensor.numel()


def samples_in_batch(batch: object, iterator: Any) -> int:
    """A custom collate function may pack the samples, list them, or put the time axis first."""
    batch_size: int = getattr(iterator._index_sampler, "batch_size", None) or 1
    tensor = first_tensor(batch)
    if tensor is None or (batch_size > 1 and iterator._collate_fn is not default_collate):
        return batch_size if batch_size > 1 else 0
    return tensor.size(0)


class PhaseHooks:
    def __init__(
        self,
        timeline: Timeline,
        missing_steps: MissingSteps,
        locate: Callable[[Stack], Location],
        on_step: Callable[[Optimizer], None],
    ) -> None:
        self.timeline, self.missing_steps = timeline, missing_steps
        self.locate, self.on_step = locate, on_step
        self.thread = threading.get_ident()
        self.loader_lines: dict[int, Location] = {}
        self.epochs: MutableMapping[object, tuple[Loader, int]] = weakref.WeakKeyDictionary()
        self.epoch_numbers = count(1)
        self.last_loader: Loader | None = None
        self.trained_modules: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self.will_all_reduce = False
        self.updates: list[Call] = []
        self.stepped_optimizers: list[int] = []

    def install(self) -> None:
        intercept(DataLoader, "__init__")(self.create_loader)
        self.patch(DataLoader, "__iter__", self.start_epoch)
        self.patch(_BaseDataLoaderIter, "__next__", self.fetch)
        intercept(torch, "compile")(self.compile)
        self.patch(torch.autograd, "backward", self.backward)
        self.patch(DistributedDataParallel, "_pre_forward", self.prepare_ddp)

        wait = partial(self.timed, WAITING)
        for name in COLLECTIVES:
            self.patch(dist, name, wait, distributed_c10d)
        self.patch(dist.Work, "wait", wait)
        self.patch(DistributedDataParallel, "_sync_buffers", wait)

        update = partial(self.timed, OPTIMIZER)
        for name in ("clip_grad_norm_", "clip_grad_value_"):
            self.patch(nn.utils, name, update)
        for name in ("unscale_", "step", "update"):
            self.patch(torch.amp.GradScaler, name, update)
        self.patch(Optimizer, "zero_grad", self.zero_grad)
        self.patch(nn.Module, "zero_grad", self.zero_grad)
        register_optimizer_step_pre_hook(torch.compiler.disable(self.before_update))
        register_optimizer_step_post_hook(torch.compiler.disable(self.after_update))

        warnings.filterwarnings("ignore", r"Using `torch.compile\(module\)` when there are global")
        self.watch_for_forward_pass()
        # A loader's worker must not record the CUDA events of the rank that forked it.
        os.register_at_fork(after_in_child=partial(setattr, self.timeline, "is_recording", False))

    def patch(self, owner: object, name: str, hook: Function, *other_owners: object) -> None:
        hook = torch.compiler.disable(hook)

        def call_hook(original: Function, /, *args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling() or threading.get_ident() != self.thread:
                return original(*args, **kwargs)
            return hook(original, *args, **kwargs)

        intercept(owner, name, *other_owners)(call_hook)
        # After a graph break, torch.compile would compile these wrappers too, over and over.
        skip_code(call_hook.__code__)
        skip_code(getattr(owner, name).__code__)

    def enter(self, phase: str, **details: Any) -> Call:
        stack = capture(sys._getframe(1)) if self.timeline.is_recording else ()
        outer = (call.phase for call in reversed(self.timeline.open_calls))
        enclosing = next((phase for phase in outer if phase != WAITING), BETWEEN)
        call = Call(phase, stack, enclosing_phase=enclosing, **details)
        self.timeline.enter(call)
        self.watch_for_forward_pass()
        return call

    def leave(self, call: Call) -> None:
        self.timeline.leave(call)
        self.watch_for_forward_pass()

    def timed(self, phase: str, original: Function, /, *args: Any, **kwargs: Any) -> Any:
        call = self.enter(phase)
        try:
            return original(*args, **kwargs)
        finally:
            self.leave(call)

    # ----- Data

    def create_loader(self, original: Function, loader: Any, *args: Any, **kwargs: Any) -> None:
        original(loader, *args, **kwargs)
        # Accelerate and Lightning make a copy of the user's loader, which has the same dataset.
        self.loader_lines.setdefault(id(loader.dataset), self.locate(capture(sys._getframe())))

    def start_epoch(self, original: Function, loader: DataLoader) -> Any:
        file, line = self.loader_lines.get(id(loader.dataset)) or self.locate(())
        depth = loader.num_workers * (loader.prefetch_factor or 0)
        settings = Loader(file, line, loader.num_workers, depth, loader.persistent_workers)
        epoch = next(self.epoch_numbers)
        call = self.enter(DATA, loader=settings, starts_epoch=True, epoch=epoch)
        try:
            iterator = original(loader)
        finally:
            self.leave(call)
        self.epochs[iterator] = settings, epoch
        return iterator

    def fetch(self, original: Function, iterator: _BaseDataLoaderIter) -> Any:
        self.last_loader, epoch = self.epochs.get(iterator, (None, 0))
        is_first = not iterator._num_yielded
        call = self.enter(DATA, loader=self.last_loader, starts_epoch=is_first, epoch=epoch)
        try:
            batch = original(iterator)
        finally:
            self.leave(call)
        call.samples = samples_in_batch(batch, iterator)
        return batch

    # ----- Forward and backward

    def watch_for_forward_pass(self) -> None:
        """Hook every module, but only between calls. So a model's layers run at full speed."""
        if not self.timeline.open_calls:
            _global_forward_pre_hooks[FORWARD_HOOK_KEY] = self.before_forward
        else:
            _global_forward_pre_hooks.pop(FORWARD_HOOK_KEY, None)

    def before_forward(self, module: nn.Module, args: tuple) -> None:
        if torch.compiler.is_compiling() or threading.get_ident() != self.thread:
            return
        if next(module.parameters(), None) is None:  # A loss, a metric or an augmentation.
            return
        is_training = module.training and torch.is_grad_enabled()
        if is_training and module not in self.trained_modules:
            self.trained_modules.update(module.modules())
        self.missing_steps.count_forward()
        call = self.enter(
            FORWARD,
            is_training=is_training,
            is_eval_mode=not module.training,
            is_trained_model=module in self.trained_modules,
        )

        def after_forward(module: nn.Module, args: tuple, *kwargs_and_output: Any) -> None:
            handle.remove()
            self.leave(call)
            count_samples(call, (args, kwargs_and_output[:-1]))

        # TorchScript modules override this method to refuse hooks, but they do call them.
        handle = nn.Module.register_forward_hook(
            module, after_forward, with_kwargs=True, always_call=True
        )

    def compile(self, original: Function, *args: Any, **kwargs: Any) -> Any:
        """No hook sees a model that is called inside a compiled function, so time the function."""
        compiled = original(*args, **kwargs)
        if not isinstance(compiled, FunctionType) or not (args or "model" in kwargs):
            return compiled
        has_trained = False

        @wraps(compiled)
        def run_compiled(*args: Any, **kwargs: Any) -> Any:
            nonlocal has_trained
            if torch.compiler.is_compiling():
                return compiled(*args, **kwargs)
            if self.timeline.open_calls or threading.get_ident() != self.thread:
                return compiled(*args, **kwargs)
            backward_passes = self.missing_steps.backward_passes
            call = self.enter(FORWARD, is_eval_mode=not torch.is_grad_enabled())
            try:
                output = compiled(*args, **kwargs)
            finally:
                self.leave(call)
            call.is_training = self.missing_steps.backward_passes > backward_passes or any(
                isinstance(leaf, torch.Tensor) and leaf.requires_grad
                for leaf in tree_leaves(output)
            )
            call.is_trained_model = has_trained = has_trained or call.is_training
            if not has_trained:  # It may be an augmentation or a metric. Its line will tell.
                call.phase = BETWEEN
            count_samples(call, (args, kwargs))
            return output

        skip_code(cast(FunctionType, run_compiled).__code__)
        return run_compiled

    def prepare_ddp(self, original: Function, model: Any, /, *args: Any, **kwargs: Any) -> Any:
        self.will_all_reduce |= model.require_backward_grad_sync and torch.is_grad_enabled()
        return original(model, *args, **kwargs)

    def backward(self, original: Function, tensors: Any, *args: Any, **kwargs: Any) -> None:
        loss = tensors[0] if isinstance(tensors, list | tuple) and tensors else tensors
        is_nested = any(call.phase == BACKWARD for call in self.timeline.open_calls)
        if is_nested or not (isinstance(loss, torch.Tensor) and loss.requires_grad):
            original(tensors, *args, **kwargs)
            return
        self.missing_steps.count_backward()
        call = self.enter(BACKWARD, all_reduces=self.will_all_reduce)
        self.will_all_reduce = False

        # Autograd runs its callbacks in order, once all gradients are computed. Ours is queued
        # first, so it runs just before the one in which DDP or FSDP waits for its collectives.
        def queue_callback(gradient: torch.Tensor) -> None:
            waiting = Call(WAITING, call.stack, enclosing_phase=BACKWARD)
            start_waiting = partial(self.timeline.enter, waiting)
            torch.autograd.Variable._execution_engine.queue_callback(start_waiting)

        has_peers = dist.is_initialized() and dist.get_world_size() > 1
        handle = loss.register_hook(queue_callback) if has_peers else None
        try:
            original(tensors, *args, **kwargs)
        finally:
            self.leave(call)
            if handle:
                handle.remove()

    # ----- The optimizer

    def zero_grad(self, original: Function, *args: Any, **kwargs: Any) -> Any:
        self.missing_steps.count_zero_grad()
        return self.timed(OPTIMIZER, original, *args, **kwargs)

    def before_update(self, optimizer: Optimizer, args: tuple, kwargs: dict) -> tuple[tuple, dict]:
        self.updates.append(self.enter(OPTIMIZER))
        if kwargs.get("closure"):
            kwargs = {**kwargs, "closure": partial(self.run_closure, kwargs["closure"])}
        elif len(args) > 1 and callable(args[1]):  # The first argument is the optimizer.
            args = (args[0], partial(self.run_closure, args[1]), *args[2:])
        return args, kwargs

    @torch.compiler.disable(recursive=False)
    def run_closure(self, closure: Function, /, *args: Any, **kwargs: Any) -> Any:
        """Lightning runs the rest of the step in a closure. That time is not the optimizer's."""
        suspended = list(self.timeline.open_calls)
        if suspended:
            self.leave(suspended[0])
        try:
            return closure(*args, **kwargs)
        finally:
            for call in suspended:
                self.timeline.enter(call)
            self.watch_for_forward_pass()

    def after_update(self, optimizer: Optimizer, args: object, kwargs: object) -> None:
        self.leave(self.updates.pop())
        if self.updates:  # This optimizer is inside another, such as ZeroRedundancyOptimizer.
            return
        # With several optimizers, as for a GAN, a step ends when one of them comes round again.
        if self.stepped_optimizers and id(optimizer) not in self.stepped_optimizers:
            self.stepped_optimizers.append(id(optimizer))
            return
        self.stepped_optimizers = [id(optimizer)]
        self.on_step(optimizer)
