"""Sending Python's file operations to the shadow."""

import builtins
import errno
import glob
import inspect
import io
import os
import pathlib
import shutil
from collections.abc import Callable, Iterator
from typing import Any

from ddp_tutorial.checking.patching import Function, around, replace
from ddp_tutorial.checking.watching.shadow import Shadow

WRITING_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
READERS = ("stat", "access", "chdir", "listxattr", "getxattr", "statvfs")
CHANGERS = ("chmod", "chown", "utime", "truncate", "setxattr", "mkfifo")


class Entry:
    """Like os.DirEntry, for a folder whose contents are partly in the shadow."""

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


class Entries:
    """Like the result of os.scandir."""

    def __init__(self, folder: str, names: list[str]) -> None:
        self.entries = (Entry(folder, name) for name in names)

    def __iter__(self) -> Iterator[Entry]:
        return self

    def __next__(self) -> Entry:
        return next(self.entries)

    def __enter__(self) -> "Entries":
        return self

    def close(self, *error: object) -> None:
        self.entries.close()

    __exit__ = close


def failure(code: int, path: str) -> OSError:
    return OSError(code, os.strerror(code), path)


class FileCalls:
    """Each method stands for the function of its name, and is given the real one."""

    def __init__(self, shadow: Shadow) -> None:
        self.shadow = shadow
        self.on_write: Callable[[str], None] = lambda path: None
        self.on_rename: Callable[[str, str], None] = lambda source, target: None

    def install(self) -> None:
        self.cover(builtins, "open", self.open, "file")
        self.cover(io, "open", self.open, "file")
        handlers: dict[str, Function] = {
            "open": self.open_descriptor,
            "mkdir": self.mkdir,
            "rmdir": self.rmdir,
            "listdir": self.listdir,
            "scandir": self.scandir,
        }
        handlers |= dict.fromkeys(READERS, self.read) | dict.fromkeys(CHANGERS, self.change)
        handlers |= dict.fromkeys(("lstat", "readlink"), self.read_link)
        handlers |= dict.fromkeys(("remove", "unlink"), self.remove)
        for name, handler in handlers.items():
            if hasattr(os, name):
                self.cover(os, name, handler, "path")
        for name, handler in {"symlink": self.symlink, "link": self.link}.items():
            self.cover(os, name, handler, "src")
        for name in ("rename", "replace"):
            self.cover(os, name, self.rename, "src")
        # The usual rmtree walks by file descriptor, which would lead to the originals.
        replace(shutil, _use_fd_functions=False, _rmtree_impl=vars(shutil)["_rmtree_unsafe"])
        # In some versions of Python, these took their functions from os as they were imported.
        for holder in (vars(pathlib).get("_NormalAccessor"), vars(glob).get("_StringGlobber")):
            for name in vars(holder or object).keys() & {*handlers, "rename", "replace", "symlink"}:
                if inspect.isbuiltin(getattr(holder, name)):  # Others are wrappers, which ask os.
                    setattr(holder, name, staticmethod(getattr(io if name == "open" else os, name)))

    def cover(self, owner: object, name: str, handler: Function, keyword: str) -> None:
        real = getattr(owner, name)

        @around(owner, name)
        def covered(real: Function, /, *args: Any, **options: Any) -> Any:
            if not args and keyword in options:
                args = (options.pop(keyword),)
            if not args and name in ("listdir", "scandir"):
                args = (".",)
            is_path = args and isinstance(args[0], str | bytes | os.PathLike)
            by_descriptor = any(options[key] is not None for key in options if "dir_fd" in key)
            will_call_os_open = options.get("opener") is not None
            if self.shadow.is_uncovered or not is_path or by_descriptor or will_call_os_open:
                return real(*args, **options)
            with self.shadow.uncovered():
                return handler(real, os.fsdecode(args[0]), *args[1:], **options)

        for able in (os.supports_follow_symlinks, os.supports_fd, os.supports_dir_fd):
            if real in able:
                able.add(getattr(owner, name))

    def open(self, real: Function, path: str, mode: str = "r", *args: Any, **rest: Any) -> Any:
        if not set(mode) & set("wax+"):
            return real(self.shadow.to_read(path), mode, *args, **rest)
        if "w" in mode:
            self.on_write(path)
        return real(self.shadow.to_write(path, keep="w" not in mode), mode, *args, **rest)

    def open_descriptor(
        self, real: Function, path: str, flags: int, *args: Any, **rest: Any
    ) -> int:
        if flags & WRITING_FLAGS:
            path = self.shadow.to_write(path, keep=not flags & os.O_TRUNC)
        else:
            path = self.shadow.to_read(path)
        descriptor: int = real(path, flags, *args, **rest)
        return descriptor

    def read(self, real: Function, path: str, *args: Any, **options: Any) -> Any:
        follow = options.get("follow_symlinks", True)
        return real(self.shadow.to_read(path, follow), *args, **options)

    def read_link(self, real: Function, path: str, **options: Any) -> Any:
        return real(self.shadow.to_read(path, follow=False), **options)

    def change(self, real: Function, path: str, *args: Any, **options: Any) -> Any:
        return real(self.shadow.to_write(path), *args, **options)

    def listdir(self, real: Function, path: str) -> Any:
        names = self.shadow.names_in(path)
        return real(self.shadow.to_read(path)) if names is None else names

    def scandir(self, real: Function, path: str) -> Any:
        names, seen = self.shadow.names_in(path), self.shadow.to_read(path)
        if names is None and seen == path:
            return real(path)
        return Entries(path, os.listdir(seen) if names is None else names)

    def exists(self, path: str) -> bool:
        return os.path.lexists(self.shadow.to_read(path, follow=False))

    def mkdir(self, real: Function, path: str, *args: Any, **options: Any) -> None:
        if self.exists(path):
            raise failure(errno.EEXIST, path)
        real(self.shadow.to_write(path), *args, **options)

    def remove(self, real: Function, path: str, **options: Any) -> None:
        seen = self.shadow.to_read(path, follow=False)
        name = self.shadow.real_name(path, follow=False)
        if name is None or seen.startswith(self.shadow.root) or not os.path.lexists(seen):
            real(seen)
        elif os.path.isdir(seen) and not os.path.islink(seen):
            raise failure(errno.EISDIR, path)
        self.shadow.forget(path)

    def rmdir(self, real: Function, path: str, **options: Any) -> None:
        if self.listdir(os.listdir, path):
            raise failure(errno.ENOTEMPTY, path)
        real(self.shadow.to_write(path, follow=False))
        self.shadow.forget(path)

    def rename(self, real: Function, source: str, dst: Any, **options: Any) -> None:
        target = os.fsdecode(dst)
        if not self.exists(source):
            raise failure(errno.ENOENT, source)
        self.on_rename(source, target)
        moved = self.take_out(source)
        real(moved, self.shadow.to_write(target, keep=False, follow=False))

    def take_out(self, path: str) -> str:
        """Make a whole copy of a file or folder in the shadow, and hide the original."""
        seen = self.shadow.to_read(path, follow=False)
        if os.path.isdir(seen) and not os.path.islink(seen):
            for name in self.listdir(os.listdir, path):
                self.take_out(os.path.join(path, name))
        copy = self.shadow.to_write(path, follow=False)
        self.shadow.forget(path)
        return copy

    def symlink(self, real: Function, source: str, dst: Any, *args: Any, **options: Any) -> None:
        link = os.fsdecode(dst)
        if self.exists(link):
            raise failure(errno.EEXIST, link)
        real(source, self.shadow.to_write(link, follow=False))

    def link(self, real: Function, source: str, dst: Any, **options: Any) -> None:
        link = os.fsdecode(dst)
        if self.exists(link):
            raise failure(errno.EEXIST, link)
        real(self.shadow.to_write(source), self.shadow.to_write(link, follow=False))
