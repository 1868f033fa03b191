"""Redirects to the overlay the paths that common libraries open from C, C++ or Rust."""

import os
from types import ModuleType
from typing import Any

import torch

from ddp_tutorial.checking.patching import Function, intercept
from ddp_tutorial.checking.recording.overlay import Overlay
from ddp_tutorial.checking.recording.side_effects import on_import


class CompiledIo:
    def __init__(self, overlay: Overlay) -> None:
        self.overlay = overlay

    def install(self) -> None:
        self.redirect(torch.jit, "load", "f", 0, writes=False)
        intercept(torch, "from_file")(self.map_file)
        # torch.load(mmap=True) calls this one.
        intercept(torch.UntypedStorage, "from_file")(self.map_file)
        make_static(torch.UntypedStorage, "from_file")
        on_import(
            {
                "safetensors": self.patch_safetensors,
                "tokenizers": self.patch_tokenizers,
                "sqlite3": self.patch_sqlite,
            }
        )

    def patch_safetensors(self, module: ModuleType) -> None:
        self.redirect(module, "serialize_file", "filename", 1, writes=True)

        @intercept(module, "safe_open")
        def safe_open(original: Function, filename: Any, *args: Any, **kwargs: Any) -> Any:
            if "device" in kwargs:
                kwargs["device"] = "cpu"
            return original(self.locate(filename, writes=False), *args, **kwargs)

    def patch_tokenizers(self, module: ModuleType) -> None:
        self.redirect(module.Tokenizer, "save", "path", 1, writes=True)
        self.redirect(module.Tokenizer, "from_file", "path", 0, writes=False)
        make_static(module.Tokenizer, "from_file")
        self.redirect(module.models.Model, "save", "folder", 1, writes=True)

    def patch_sqlite(self, module: ModuleType) -> None:
        @intercept(module, "connect")
        def connect(original: Function, database: Any, *args: Any, **kwargs: Any) -> Any:
            if database not in ("", ":memory:") and not kwargs.get("uri"):
                database = self.locate(database, writes=True, keep=True)
            return original(database, *args, **kwargs)

    def map_file(self, original: Function, filename: Any, *args: Any, **kwargs: Any) -> Any:
        """A change to a shared memory map is a write to its file."""
        is_shared = bool(args[0] if args else kwargs.get("shared"))
        return original(self.locate(filename, writes=is_shared, keep=True), *args, **kwargs)

    def redirect(self, owner: object, name: str, keyword: str, position: int, writes: bool) -> None:
        """Redirect the path that `owner.name` receives as `keyword` or at `position`."""

        @intercept(owner, name)
        def redirected(original: Function, /, *args: Any, **kwargs: Any) -> Any:
            arguments = list(args)
            if keyword in kwargs:
                kwargs[keyword] = self.locate(kwargs[keyword], writes)
            elif position < len(arguments):
                arguments[position] = self.locate(arguments[position], writes)
            return original(*arguments, **kwargs)

    def locate(self, path: Any, writes: bool, keep: bool = False) -> Any:
        """Return the path to open instead. Anything else, such as an open file, is unchanged."""
        if not isinstance(path, str | bytes | os.PathLike):
            return path
        with self.overlay.bypassed():
            if writes:
                return self.overlay.path_for_writing(os.fsdecode(path), keep=keep)
            return self.overlay.path_for_reading(os.fsdecode(path))


def make_static(owner: type, name: str) -> None:
    setattr(owner, name, staticmethod(getattr(owner, name)))
