"""Records what is needed to interrupt a run after a save, and to judge the run that resumes it.

The last checkpoint is of a finished run, so it is of no use. Instead the overlay is copied at the
first optimizer step after a save. By then the gradient all-reduce has shown that all ranks are done
with the save, including its renames and its pointers to the latest checkpoint.
"""

import copy
import fcntl
import json
import os
import pickle
import shutil
import sys
import threading
import weakref
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import CosineAnnealingWarmRestarts, LRScheduler

from ddp_tutorial.checking.events import CheckpointLoaded, FileLookup, StateSaved, TrainingState
from ddp_tutorial.checking.recording.checkpoints import CheckpointHooks
from ddp_tutorial.checking.recording.recorder import Recorder
from ddp_tutorial.checking.recording.steps import StepHooks, weights_of
from ddp_tutorial.checking.recording.tensor_summaries import (
    PROJECTION_SIZE,
    digest,
    is_readable,
    project_all,
)
from ddp_tutorial.instrumenting.file_operations import FileOperations
from ddp_tutorial.instrumenting.patching import Function, intercept
from ddp_tutorial.instrumenting.user_code import LIBRARIES

LOOKUPS, LISTINGS = ("stat", "lstat", "access", "readlink", "open"), ("listdir", "scandir")
MAX_LOOKUPS_PER_FOLDER, MAX_LOOKUPS = 200, 20_000
FORECAST_STEPS = 300
MAX_LIST_LENGTH = 600  # A longer list is data, a history or an RNG state.


class ResumeHooks:
    def __init__(
        self,
        recorder: Recorder,
        steps: StepHooks,
        file_operations: FileOperations,
        checkpoints: CheckpointHooks,
    ) -> None:
        self.recorder, self.steps, self.overlay = recorder, steps, file_operations.overlay
        self.lookups: set[tuple[str, bool]] = set()
        self.lookups_in: Counter[str] = Counter()
        self.schedulers: list[weakref.ref[LRScheduler]] = []
        self.described: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self.saved_at = 0
        self.jumps = 0
        file_operations.on_access, checkpoints.on_save = self.record_lookup, self.record_save
        intercept(steps, "begin_step")(self.begin_step)
        intercept(torch, "load")(self.torch_load)
        intercept(nn.Module, "load_state_dict")(self.load_state_dict)
        intercept(LRScheduler, "__init__")(self.scheduler_init)
        for scheduler_type in (LRScheduler, CosineAnnealingWarmRestarts):
            intercept(scheduler_type, "step")(self.scheduler_step)

    def record_lookup(self, function: str, path: str) -> None:
        """A script that resumes by itself looks for its checkpoint before it trains."""
        recorder = self.recorder
        if recorder.counts.backwards or recorder.in_fetch or function not in LOOKUPS + LISTINGS:
            return
        lookup, folder = (path, function in LISTINGS), os.path.dirname(path)
        is_full = self.lookups_in[folder] >= MAX_LOOKUPS_PER_FOLDER
        if is_full or len(self.lookups) >= MAX_LOOKUPS or lookup in self.lookups:
            return
        if path.startswith(LIBRARIES) or is_making_folder():
            return
        self.lookups.add(lookup)
        self.lookups_in[folder] += 1
        with suppress(OSError, ValueError):  # The script's own call will report a bad path.
            if name := self.overlay.canonical_path(path):
                recorder.write(FileLookup(name, is_listing=function in LISTINGS))

    def torch_load(self, original: Function, f: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            contents = original(f, *args, **kwargs)
        except pickle.UnpicklingError:
            self.record_load(f, None)
            raise
        self.record_load(f, contents)
        return contents

    def record_load(self, file: Any, contents: object) -> None:
        path = file if isinstance(file, str | os.PathLike) else getattr(file, "name", None)
        is_resuming = self.recorder.plan.files_from and not self.recorder.counts.steps
        if is_resuming and isinstance(path, str | os.PathLike) and not self.recorder.in_fetch:
            with self.overlay.bypassed():
                name = self.overlay.canonical_path(os.fsdecode(path)) or ""
            parts = list(parts_of(contents))
            self.recorder.write(
                CheckpointLoaded(
                    self.recorder.current_location(),
                    name,
                    has_optimizer=any(map(is_optimizer_state, parts)),
                    has_counter=any(type(part) is int for part in parts),
                )
            )

    def load_state_dict(
        self, original: Function, module: nn.Module, /, *args: Any, **kwargs: Any
    ) -> Any:
        result = original(module, *args, **kwargs)
        names = {name for name, _ in module.named_parameters()}
        if names and result.unexpected_keys and names <= set(result.missing_keys):
            self.recorder.note("loaded no key")
        return result

    def record_save(self, contents: object) -> None:
        recorder, counts = self.recorder, self.recorder.counts
        if not counts.steps or not self.steps.is_recording or recorder.plan.stop_after_steps:
            return
        # A dataset may be filling its cache, and a save in the background may outlast the step.
        if recorder.in_fetch or threading.current_thread() is not threading.main_thread():
            return
        parts = list(parts_of(contents))
        tensors = [part for part in parts if isinstance(part, torch.Tensor)]
        recorder.write(
            StateSaved(
                location=recorder.current_location(),
                steps=counts.steps,
                backwards=counts.backwards,
                loop_runs=list(recorder.iterations),
                loader_pass=recorder.loader_pass,
                tensors=project_floats(tensors),
                integers={part for part in parts if type(part) is int},
                schedules=self.schedules(),
            )
        )
        with self.overlay.bypassed():
            (recorder.scratch.saves / str(counts.steps)).touch()

    def begin_step(self, original: Function, optimizer: Optimizer) -> None:
        original(optimizer)
        recorder, step, steps = self.recorder, self.steps.step, self.recorder.counts.steps
        with self.overlay.bypassed():
            if not steps:
                with suppress(FileExistsError):
                    recorder.scratch.training_began.touch(exist_ok=False)
            # After a loop has skipped ahead, this is not the step that a resumed run would take.
            if (recorder.scratch.saves / str(steps)).exists() and self.jumps == recorder.jumps:
                self.saved_at = steps
                self.described.clear()
                self.keep_files()
        self.jumps = recorder.jumps
        if step and step.names and optimizer not in self.described:
            self.described.add(optimizer)
            recorder.write(
                TrainingState(
                    saved_at=self.saved_at,
                    names=step.names,
                    weights=step.weights,
                    optimizer_state=project_state(optimizer),
                    schedules=self.schedules(optimizer),
                )
            )

    def keep_files(self) -> None:
        """Copy the overlay. The lock keeps the other ranks from changing it in the meantime."""
        scratch, steps = self.recorder.scratch, self.recorder.counts.steps
        kept = scratch.interrupted
        with (scratch.saves / "lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            earlier = json.loads(kept.summary.read_text()) if kept.summary.exists() else None
            named = self.files_in_resume_args()
            if earlier:
                # A later save shows more, such as a second epoch. Doubling keeps the copies few.
                is_due = steps >= 2 * earlier["steps"] and named == set(earlier["named"])
                if not (is_due or named > set(earlier["named"])):
                    return
            shutil.rmtree(kept.root, ignore_errors=True)
            # The disk may be full, or a thread of the script may still be moving files.
            with suppress(OSError):
                kept.copy_files_from(scratch)
                kept.summary.write_text(json.dumps({"steps": steps, "named": list(named)}))

    def files_in_resume_args(self) -> set[str]:
        """Return the paths in --resume-args that the script has written, and not yet deleted."""
        words = [word.rpartition("=")[2] for word in self.recorder.plan.resume_args or ()]
        paths = [self.overlay.canonical_path(word) for word in words if word]
        return {path for path in paths if path and os.path.lexists(self.overlay.root + path)}

    def scheduler_init(
        self, original: Function, scheduler: LRScheduler, /, *args: Any, **kwargs: Any
    ) -> None:
        original(scheduler, *args, **kwargs)
        self.schedulers.append(weakref.ref(scheduler))

    def scheduler_step(
        self, original: Function, scheduler: LRScheduler, /, *args: Any, **kwargs: Any
    ) -> Any:
        if any(epoch is not None for epoch in (*args, *kwargs.values())):  # It needs no counter.
            self.recorder.note("gave a scheduler the epoch")
        return original(scheduler, *args, **kwargs)

    def schedules(self, optimizer: Optimizer | None = None) -> list[int]:
        schedulers = filter(None, (reference() for reference in self.schedulers))
        return [forecast(each) for each in schedulers if optimizer in (None, each.optimizer)]


def is_making_folder() -> bool:
    """os.makedirs and Path.mkdir look for the folder too."""
    frame: Any = sys._getframe()
    for _ in range(9):
        if frame is None or frame.f_code.co_name in ("makedirs", "mkdir"):
            return frame is not None
        frame = frame.f_back
    return False


def parts_of(contents: Any, depth: int = 0) -> Iterator[Any]:
    """Yield a checkpoint and everything in it, except for the inside of an optimizer's state."""
    yield contents
    if isinstance(contents, nn.Module):
        yield from contents.parameters()
    elif depth < 5 and not is_optimizer_state(contents):
        if isinstance(contents, Mapping):
            contents = list(contents.values())
        elif not isinstance(contents, list | tuple) or len(contents) > MAX_LIST_LENGTH:
            return
        for part in contents:
            yield from parts_of(part, depth + 1)


def is_optimizer_state(part: object) -> bool:
    return isinstance(part, Optimizer) or (isinstance(part, Mapping) and "param_groups" in part)


def project_floats(tensors: list[torch.Tensor]) -> np.ndarray:
    # torch cannot sum 8-bit floats.
    floats = [each for each in tensors if each.is_floating_point() and each.element_size() > 1]
    return project_all([each for each in floats if is_readable(each)])


def project_state(optimizer: Optimizer) -> np.ndarray:
    """Return a row for each parameter, which sums its buffers, such as the momentum."""
    # ZeroRedundancyOptimizer keeps this rank's shard of the state in an inner optimizer.
    state = getattr(getattr(optimizer, "optim", optimizer), "state", {})
    rows = []
    for weight in weights_of(optimizer):
        values = parts_of(state.get(weight))
        buffers = [value for value in values if isinstance(value, torch.Tensor) and value.dim()]
        rows.append(project_floats(buffers).sum(axis=0))
    return np.array(rows).reshape(-1, PROJECTION_SIZE)


def forecast(scheduler: Any) -> int:
    """Hash what a scheduler would go on to make of the initial learning rate.

    The right learning rate is not enough: a StepLR that has lost its counter decays too late.
    """
    rates = []
    # A subclass of the script's own may have side effects, and OneCycleLR raises at its end.
    if type(scheduler).__module__.startswith("torch."):
        with suppress(Exception):
            groups = [
                group | {"lr": float(group["initial_lr"])}
                for group in scheduler.optimizer.param_groups
            ]
            scheduler = copy.copy(scheduler)
            scheduler.optimizer = SimpleNamespace(param_groups=groups)
            scheduler._get_lr_called_within_step = True
            scheduler._step_count = 2  # CosineAnnealingLR has another formula for its first step.
            for _ in range(FORECAST_STEPS):
                scheduler.last_epoch += 1
                for group, rate in zip(groups, scheduler.get_lr()):
                    group["lr"] = float(rate)
                    rates.append(float(rate))
    return digest(repr(rates).encode())
