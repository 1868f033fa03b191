"""Records checkpoint saves, and redirects them to the overlay."""

import os
import pickle
import re
from collections.abc import Callable, Iterator, Mapping
from types import ModuleType
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from ddp_tutorial.checking.events import CheckpointSaved
from ddp_tutorial.checking.recording.recorder import Recorder
from ddp_tutorial.instrumenting.file_operations import FileOperations
from ddp_tutorial.instrumenting.patching import Function, intercept

CHECKPOINT_NAME = re.compile(
    r"\.(pt|pth|ckpt|safetensors)$|(checkpoint|ckpt|snapshot|state).*\.(pkl|np[yz]|bin|json)$"
    r"|(model|weights).*\.(pkl|np[yz]|bin)$"
)
WRAPPER_PREFIXES = ("module.", "_orig_mod.module.")
MAX_RECORDED_SAVES = 1000


class CheckpointHooks:
    def __init__(self, recorder: Recorder, file_operations: FileOperations) -> None:
        self.recorder, self.overlay = recorder, file_operations.overlay
        self.checkpoints: set[str] = set()
        self.ddp_state_dict_was_called = False
        self.on_save: Callable[[object], None] = lambda contents: None
        file_operations.on_write, file_operations.on_rename = self.opened_to_write, self.renamed
        intercept(torch, "save")(self.torch_save)
        intercept(pickle, "dump")(self.pickle_dump)
        intercept(torch.jit.RecursiveScriptModule, "save", torch.jit.ScriptModule)(self.torch_save)
        intercept(DistributedDataParallel, "state_dict")(self.ddp_state_dict)

    def patch_safetensors(self, module: ModuleType) -> None:
        intercept(module, "save_file")(self.save_file)

    def record(self, path: str, contents: object = None) -> None:
        with self.overlay.bypassed():
            name = self.overlay.canonical_path(path) or os.path.realpath(path)
        if len(self.checkpoints) >= MAX_RECORDED_SAVES or name == os.devnull:
            return
        self.checkpoints.add(name)
        self.on_save(contents)
        is_wrapped = list(self.wrapper_keys_in(contents))
        has_wrapper_keys = any(is_wrapped) if is_wrapped else None
        has_trained = self.recorder.counts.backwards > 0
        stack = self.recorder.stack()
        self.recorder.write(
            CheckpointSaved(stack[0], name, has_wrapper_keys, has_trained, stack[1:])
        )

    def wrapper_keys_in(self, contents: object, depth: int = 0) -> Iterator[bool]:
        """For each state dict in `contents`, yield whether it came from a DDP wrapper."""
        if isinstance(contents, nn.Module):
            yield isinstance(contents, DistributedDataParallel)
        elif isinstance(contents, Mapping) and contents and depth < 3:
            if all(isinstance(k, str) and torch.is_tensor(v) for k, v in contents.items()):
                # The prefix alone is not proof: AveragedModel also keeps its model under "module".
                has_prefix = all(key.startswith(WRAPPER_PREFIXES) for key in contents)
                yield has_prefix and self.ddp_state_dict_was_called
                return
            for value in contents.values():
                yield from self.wrapper_keys_in(value, depth + 1)

    def ddp_state_dict(self, original: Function, *args: Any, **kwargs: Any) -> Any:
        self.ddp_state_dict_was_called = True
        return original(*args, **kwargs)

    def opened_to_write(self, path: str) -> None:
        if CHECKPOINT_NAME.search(os.path.basename(path)):
            self.record(path)

    def renamed(self, source: str, target: str) -> None:
        name = self.overlay.canonical_path(source) or os.path.realpath(source)
        if name in self.checkpoints or CHECKPOINT_NAME.search(os.path.basename(target)):
            self.record(target)

    def destination(self, path: str, contents: object) -> str:
        self.record(path, contents)
        with self.overlay.bypassed():
            return self.overlay.path_for_writing(path, keep=False)

    def torch_save(self, original: Function, obj: Any, f: Any, *args: Any, **kwargs: Any) -> None:
        if isinstance(f, str | os.PathLike):
            f = self.destination(os.fspath(f), obj)
        elif isinstance(getattr(f, "name", None), str):  # A real file, not an in-memory buffer.
            self.record(f.name, obj)
        original(obj, f, *args, **kwargs)

    def pickle_dump(
        self, original: Function, obj: Any, file: Any, *args: Any, **kwargs: Any
    ) -> None:
        has_weights = any(True for _ in self.wrapper_keys_in(obj))
        if has_weights and isinstance(getattr(file, "name", None), str):
            self.record(file.name, obj)
        original(obj, file, *args, **kwargs)

    def save_file(
        self, original: Function, tensors: Any, filename: Any, *args: Any, **kwargs: Any
    ) -> None:
        original(tensors, self.destination(os.fspath(filename), tensors), *args, **kwargs)
