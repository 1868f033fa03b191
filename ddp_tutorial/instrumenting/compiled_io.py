"""Redirects to the overlay the paths that common libraries open from C, C++ or Rust."""

import inspect
import os
from contextlib import suppress
from functools import partial, reduce
from multiprocessing import resource_tracker
from types import ModuleType
from typing import Any
from urllib.parse import quote, unquote, urlsplit

import numpy as np
import torch

from ddp_tutorial.instrumenting.overlay import SHARED_MEMORY, Overlay
from ddp_tutorial.instrumenting.patching import Function, intercept, on_import

# For each module, the functions that take a path: (name, the path's position, its keyword, mode).
# Without a mode, the function takes one as the argument after the path.
PATH_ARGUMENTS: dict[str, list[tuple[str, int, str, str | None]]] = {
    "torch": [
        ("jit.load", 0, "f", "r"),
        ("_C.PyTorchFileWriter.__init__", 1, "file_name", "w"),
        ("autograd.profiler.profile.export_chrome_trace", 1, "path", "w"),
    ],
    "safetensors": [("serialize_file", 1, "filename", "w")],
    "tokenizers": [
        ("Tokenizer.save", 1, "path", "w"),
        ("Tokenizer.from_file", 0, "path", "r"),
        ("models.Model.save", 1, "folder", "w"),
    ],
    "sentencepiece": [("SentencePieceProcessor.LoadFromFile", 1, "filename", "r")],
    "pyarrow": [
        ("memory_map", 0, "path", None),
        ("create_memory_map", 0, "path", "w"),
        ("input_stream", 0, "source", "r"),
        ("output_stream", 0, "source", "w"),
    ],
    "pyarrow.parquet": [
        ("read_table", 0, "source", "r"),
        ("ParquetFile.__init__", 1, "source", "r"),
        ("ParquetWriter.__init__", 1, "where", "w"),
    ],
    "h5py": [("File.__init__", 1, "name", None)],
    "cv2": [("imread", 0, "filename", "r"), ("imwrite", 0, "filename", "w")],
}
MAX_COPIED_MAP_BYTES = 2**30


class CompiledIo:
    def __init__(self, overlay: Overlay) -> None:
        self.overlay = overlay

    def install(self) -> None:
        intercept(torch, "from_file")(self.map_file)
        # torch.load(mmap=True) calls this one.
        intercept_attribute(torch, "UntypedStorage.from_file", self.map_file)
        intercept_attribute(np, "memmap.__new__", self.map_array)
        on_import(dict.fromkeys(PATH_ARGUMENTS, self.redirect_paths))
        on_import(
            {
                "safetensors": self.patch_safetensors,
                "sqlite3": self.patch_sqlite,
                "lmdb": self.patch_lmdb,
                "huggingface_hub.file_download": self.patch_downloads,
                "multiprocessing.shared_memory": self.patch_shared_memory,
            }
        )

    def redirect_paths(self, module: ModuleType) -> None:
        for name, position, keyword, mode in PATH_ARGUMENTS[module.__name__]:
            with suppress(AttributeError):  # Not every version has every function.
                intercept_attribute(module, name, partial(self.redirect, position, keyword, mode))

    def redirect(
        self,
        position: int,
        keyword: str,
        mode: str | None,
        original: Function,
        /,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        arguments = list(args)
        if mode is None:
            mode = args[position + 1] if position + 1 < len(args) else kwargs.get("mode")
        if keyword in kwargs:
            kwargs[keyword] = self.locate(kwargs[keyword], mode or "r")
        elif position < len(arguments):
            arguments[position] = self.locate(arguments[position], mode or "r")
        return original(*arguments, **kwargs)

    def locate(self, path: Any, mode: str) -> Any:
        """Return the path to open instead. Anything else, such as an open file, is unchanged."""
        if not isinstance(path, str | bytes | os.PathLike) or "://" in os.fsdecode(path):
            return path
        with self.overlay.bypassed():
            if mode in ("r", "rb"):
                return self.overlay.path_for_reading(os.fsdecode(path))
            return self.overlay.path_for_writing(os.fsdecode(path), keep=mode not in ("w", "wb"))

    def map_file(self, original: Function, filename: Any, *args: Any, **kwargs: Any) -> Any:
        """A change to a shared memory map is a write to its file."""
        is_shared = args[0] if args else kwargs.get("shared")
        return original(self.locate(filename, "r+" if is_shared else "r"), *args, **kwargs)

    def map_array(self, original: Function, *args: Any, **kwargs: Any) -> Any:
        """Map a huge file privately instead of copying it.

        np.memmap opens a file for writing by default, but most scripts only read it.
        """
        call = inspect.signature(original).bind(*args, **kwargs)
        path = self.locate(call.arguments["filename"], "r")
        is_original = isinstance(path, str) and not path.startswith(self.overlay.scratch_root)
        is_update = call.arguments.get("mode", "r+") in ("r+", "readwrite")
        if is_original and is_update and os.path.getsize(path) > MAX_COPIED_MAP_BYTES:
            # A writable private map fails if it is larger than the machine's memory.
            for mode in ("c", "r"):
                call.arguments["mode"] = mode
                with suppress(OSError, ValueError):
                    return original(*call.args, **call.kwargs)
        return original(*args, **kwargs)

    def patch_safetensors(self, module: ModuleType) -> None:
        @intercept(module, "safe_open")
        def safe_open(original: Function, filename: Any, *args: Any, **kwargs: Any) -> Any:
            if "device" in kwargs:
                kwargs["device"] = "cpu"
            return original(self.locate(filename, "r"), *args, **kwargs)

    def patch_sqlite(self, module: ModuleType) -> None:
        @intercept(module, "connect", module.dbapi2)
        def connect(original: Function, database: Any, *args: Any, **kwargs: Any) -> Any:
            if kwargs.get("uri") and str(database).startswith("file:"):
                uri = urlsplit(str(database))
                if uri.path not in ("", ":memory:") and "mode=memory" not in uri.query:
                    path = self.locate(unquote(uri.path), "r" if "mode=ro" in uri.query else "r+")
                    database = f"file:{quote(path)}?{uri.query}"
            elif database not in ("", ":memory:"):
                database = self.locate(database, "r+")
            return original(database, *args, **kwargs)

    def patch_lmdb(self, module: ModuleType) -> None:
        @intercept(module, "open")
        def open_database(original: Function, path: Any, *args: Any, **kwargs: Any) -> Any:
            mode = "r" if kwargs.get("readonly") else "r+"
            if mode == "r":
                kwargs["lock"] = False  # Even a reader writes to the lock file.
            if not kwargs.get("subdir", True):
                return original(self.locate(path, mode), *args, **kwargs)
            if mode == "r+":
                os.makedirs(path, exist_ok=True)
            data = self.locate(os.path.join(os.fsdecode(path), "data.mdb"), mode)
            return original(os.path.dirname(data), *args, **kwargs)

    def patch_downloads(self, module: ModuleType) -> None:
        """Give the script the overlay's path of a download, which any compiled code can open."""

        def find_download(original: Function, /, *args: Any, **kwargs: Any) -> Any:
            path = original(*args, **kwargs)
            if not isinstance(path, str):
                return path
            with self.overlay.bypassed():
                copy = self.overlay.path_for_reading(path, follow=False)
                return copy if os.path.exists(copy) else path

        for name in ("hf_hub_download", "try_to_load_from_cache"):
            intercept(module, name)(find_download)

    def patch_shared_memory(self, module: ModuleType) -> None:
        """On Linux, a named SharedMemory is a file in /dev/shm, and outlives the script."""
        if not os.path.isdir(SHARED_MEMORY):
            return

        @intercept(module._posixshmem, "shm_open")
        def shm_open(original: Function, name: str, flags: int, mode: int = 0o777) -> int:
            return os.open(f"{SHARED_MEMORY}/{name}", flags, mode)

        @intercept(module._posixshmem, "shm_unlink")
        def shm_unlink(original: Function, name: str) -> None:
            os.unlink(f"{SHARED_MEMORY}/{name}")

        # The resource tracker would unlink the real file when the script ends.
        def track(original: Function, name: str, kind: str) -> None:
            if kind != "shared_memory":
                original(name, kind)

        for name in ("register", "unregister"):
            intercept(resource_tracker, name)(track)


def intercept_attribute(module: object, dotted_name: str, wrapper: Function) -> None:
    """Like `intercept`, for a name such as "Class.method". A static method stays static."""
    *path, name = dotted_name.split(".")
    owner = reduce(getattr, path, module)
    is_static = isinstance(inspect.getattr_static(owner, name), staticmethod)
    intercept(owner, name)(wrapper)
    if is_static:
        setattr(owner, name, staticmethod(getattr(owner, name)))
