"""Redirects Python's file operations to the overlay."""

import builtins
import bz2
import errno
import fcntl
import glob
import inspect
import io
import os
import pathlib
import shutil
import sys
import tarfile
import tokenize
from collections.abc import Callable, Iterator
from typing import Any

from ddp_tutorial.instrumenting.overlay import Overlay
from ddp_tutorial.instrumenting.patching import Function, intercept, set_attributes

WRITING_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
READING_FUNCTIONS = ("stat", "access", "chdir", "listxattr", "getxattr", "statvfs")
MODIFYING_FUNCTIONS = ("chmod", "chown", "utime", "truncate", "setxattr", "mkfifo")


class OverlayDirEntry:
    """Like os.DirEntry, for a folder whose contents are partly in the overlay."""

    def __init__(self, folder: str, name: str) -> None:
        self.name, self.path = name, os.path.join(folder, name)

    def __fspath__(self) -> str:
        return self.path

    def is_symlink(self) -> bool:
        return os.path.islink(self.path)

    def is_junction(self) -> bool:
        return False

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return os.path.isdir(self.path) and (follow_symlinks or not self.is_symlink())

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return os.path.isfile(self.path) and (follow_symlinks or not self.is_symlink())

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        return os.stat(self.path, follow_symlinks=follow_symlinks)


class OverlayScandirIterator:
    """Like the result of os.scandir."""

    def __init__(self, folder: str, names: list[str]) -> None:
        self.entries = (OverlayDirEntry(folder, name) for name in names)

    def __iter__(self) -> Iterator[OverlayDirEntry]:
        return self

    def __next__(self) -> OverlayDirEntry:
        return next(self.entries)

    def __enter__(self) -> "OverlayScandirIterator":
        return self

    def close(self, *error: object) -> None:
        self.entries.close()

    __exit__ = close


def os_error(code: int, path: str) -> OSError:
    return OSError(code, os.strerror(code), path)


def path_of(descriptor: int) -> str:
    if sys.platform == "darwin":
        return os.fsdecode(fcntl.fcntl(descriptor, fcntl.F_GETPATH, bytes(1024)).rstrip(b"\0"))
    else:
        return os.readlink(f"/proc/self/fd/{descriptor}")


def resolve_descriptors(name: str, args: tuple, kwargs: dict[str, Any]) -> list[Any]:
    """Return the arguments, with each `dir_fd` taken out of `kwargs` and joined to its path."""
    arguments = [os.fsdecode(args[0]), *args[1:]]
    if "dst" in kwargs:
        arguments.append(kwargs.pop("dst"))
    positions = {"dir_fd": 1 if name == "symlink" else 0, "src_dir_fd": 0, "dst_dir_fd": 1}
    for keyword, position in positions.items():
        if (descriptor := kwargs.pop(keyword, None)) is not None:
            path = os.fsdecode(arguments[position])
            arguments[position] = os.path.join(path_of(descriptor), path)
    return arguments


class FileOperations:
    """Replacements for `open` and the `os` functions. Each receives the original function first."""

    def __init__(self, overlay: Overlay) -> None:
        self.overlay = overlay
        self.on_access: Callable[[str, str], None] = lambda function, path: None
        self.on_write: Callable[[str], None] = lambda path: None
        self.on_rename: Callable[[str, str], None] = lambda source, target: None

    def install(self) -> None:
        self.redirect(builtins, "open", self.open, "file")
        self.redirect(io, "open", self.open, "file")
        # These modules keep their own reference to the original.
        set_attributes(tarfile, bltn_open=builtins.open)
        set_attributes(bz2, _builtin_open=builtins.open)
        set_attributes(tokenize, _builtin_open=builtins.open)
        self.redirect(io, "open_code", self.read, "path")
        handlers: dict[str, Function] = {
            "open": self.open_descriptor,
            "mkdir": self.mkdir,
            "rmdir": self.rmdir,
            "listdir": self.listdir,
            "scandir": self.scandir,
        }
        handlers |= dict.fromkeys(READING_FUNCTIONS, self.read)
        handlers |= dict.fromkeys(MODIFYING_FUNCTIONS, self.change)
        handlers |= dict.fromkeys(("lstat", "readlink"), self.read_link)
        handlers |= dict.fromkeys(("remove", "unlink"), self.remove)
        for name, handler in handlers.items():
            if hasattr(os, name):
                self.redirect(os, name, handler, "path")
        for name, handler in {"symlink": self.symlink, "link": self.link}.items():
            self.redirect(os, name, handler, "src")
        for name in ("rename", "replace"):
            self.redirect(os, name, self.rename, "src")
        # The default rmtree walks by file descriptor, and such a listing omits the overlay.
        set_attributes(shutil, _use_fd_functions=False, _rmtree_impl=vars(shutil)["_rmtree_unsafe"])
        # In some Python versions, pathlib and glob copy their functions from os at import time.
        for holder in (vars(pathlib).get("_NormalAccessor"), vars(glob).get("_StringGlobber")):
            for name in vars(holder or object).keys() & {*handlers, "rename", "replace", "symlink"}:
                # The others are wrappers that call os.
                if inspect.isbuiltin(getattr(holder, name)):
                    setattr(holder, name, staticmethod(getattr(io if name == "open" else os, name)))

    def redirect(self, owner: object, name: str, handler: Function, keyword: str) -> None:
        original = getattr(owner, name)

        @intercept(owner, name)
        def redirected(original: Function, /, *args: Any, **kwargs: Any) -> Any:
            if not args and keyword in kwargs:
                args = (kwargs.pop(keyword),)
            if not args and name in ("listdir", "scandir"):
                args = (".",)
            is_path = args and isinstance(args[0], str | bytes | os.PathLike)
            will_call_os_open = kwargs.get("opener") is not None
            if self.overlay.is_bypassed or not is_path or will_call_os_open:
                return original(*args, **kwargs)
            with self.overlay.bypassed():
                arguments = resolve_descriptors(name, args, kwargs)
                self.on_access(name, arguments[0])
                return handler(original, *arguments, **kwargs)

        for supported in (os.supports_follow_symlinks, os.supports_fd, os.supports_dir_fd):
            if original in supported:
                supported.add(getattr(owner, name))

    def open(
        self, original: Function, path: str, mode: str = "r", *args: Any, **kwargs: Any
    ) -> Any:
        if not set(mode) & set("wax+"):
            return original(self.overlay.path_for_reading(path), mode, *args, **kwargs)
        if "w" in mode:
            self.on_write(path)
        return original(
            self.overlay.path_for_writing(path, keep="w" not in mode), mode, *args, **kwargs
        )

    def open_descriptor(
        self, original: Function, path: str, flags: int, *args: Any, **kwargs: Any
    ) -> int:
        if flags & WRITING_FLAGS:
            path = self.overlay.path_for_writing(path, keep=not flags & os.O_TRUNC)
        else:
            path = self.overlay.path_for_reading(path)
        descriptor: int = original(path, flags, *args, **kwargs)
        return descriptor

    def read(self, original: Function, path: str, *args: Any, **kwargs: Any) -> Any:
        follow = kwargs.get("follow_symlinks", True)
        return original(self.overlay.path_for_reading(path, follow), *args, **kwargs)

    def read_link(self, original: Function, path: str, **kwargs: Any) -> Any:
        return original(self.overlay.path_for_reading(path, follow=False), **kwargs)

    def change(self, original: Function, path: str, *args: Any, **kwargs: Any) -> Any:
        return original(self.overlay.path_for_writing(path), *args, **kwargs)

    def listdir(self, original: Function, path: str) -> Any:
        names = self.overlay.list_folder(path)
        return original(self.overlay.path_for_reading(path)) if names is None else names

    def scandir(self, original: Function, path: str) -> Any:
        names, visible_path = self.overlay.list_folder(path), self.overlay.path_for_reading(path)
        if names is None and visible_path == path:
            return original(path)
        return OverlayScandirIterator(path, os.listdir(visible_path) if names is None else names)

    def exists(self, path: str) -> bool:
        return os.path.lexists(self.overlay.path_for_reading(path, follow=False))

    def mkdir(self, original: Function, path: str, *args: Any, **kwargs: Any) -> None:
        if self.exists(path):
            raise os_error(errno.EEXIST, path)
        original(self.overlay.path_for_writing(path), *args, **kwargs)

    def remove(self, original: Function, path: str, **kwargs: Any) -> None:
        visible_path = self.overlay.path_for_reading(path, follow=False)
        name = self.overlay.canonical_path(path, follow=False)
        if (
            name is None
            or visible_path.startswith(self.overlay.root)
            or not os.path.lexists(visible_path)
        ):
            original(visible_path)
        elif os.path.isdir(visible_path) and not os.path.islink(visible_path):
            raise os_error(errno.EISDIR, path)
        self.overlay.mark_deleted(path)

    def rmdir(self, original: Function, path: str, **kwargs: Any) -> None:
        if self.listdir(os.listdir, path):
            raise os_error(errno.ENOTEMPTY, path)
        original(self.overlay.path_for_writing(path, follow=False))
        self.overlay.mark_deleted(path)

    def rename(self, original: Function, source: str, dst: Any, **kwargs: Any) -> None:
        target = os.fsdecode(dst)
        if not self.exists(source):
            raise os_error(errno.ENOENT, source)
        self.on_rename(source, target)
        moved = self.move_to_overlay(source)
        original(moved, self.overlay.path_for_writing(target, keep=False, follow=False))

    def move_to_overlay(self, path: str) -> str:
        """Copy a file or a whole folder into the overlay, and hide the original."""
        visible_path = self.overlay.path_for_reading(path, follow=False)
        if os.path.isdir(visible_path) and not os.path.islink(visible_path):
            for name in self.listdir(os.listdir, path):
                self.move_to_overlay(os.path.join(path, name))
        copy = self.overlay.path_for_writing(path, follow=False)
        self.overlay.mark_deleted(path)
        return copy

    def symlink(self, original: Function, source: str, dst: Any, *args: Any, **kwargs: Any) -> None:
        link = os.fsdecode(dst)
        if self.exists(link):
            raise os_error(errno.EEXIST, link)
        original(source, self.overlay.path_for_writing(link, follow=False))

    def link(self, original: Function, source: str, dst: Any, **kwargs: Any) -> None:
        link = os.fsdecode(dst)
        if self.exists(link):
            raise os_error(errno.EEXIST, link)
        original(
            self.overlay.path_for_writing(source), self.overlay.path_for_writing(link, follow=False)
        )
