"""A copy-on-write overlay of the file system: the script reads real files but changes only copies.

All ranks see whatever the script writes, renames or deletes.
"""

import errno
import fcntl
import hashlib
import os
import posix
import re
import shutil
import stat
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache

from ddp_tutorial.instrumenting.scratch import Scratch

SHARED_MEMORY = "/dev/shm"  # Unlike the rest of /dev, it holds ordinary files.
SYSTEM_PATH = re.compile(rf"(?!{SHARED_MEMORY}(/|$))/(dev|proc|sys)(/|$)")
MAX_SYMLINKS = 40


@lru_cache(maxsize=2**16)
def follow_real_links(folder: str) -> tuple[str, tuple[str, ...]]:
    """Return the folder's real path, and the symbolic links that lead to it."""
    parent, name = os.path.split(folder)
    if parent == folder:
        return "", ()
    real_parent, links = follow_real_links(parent)
    real = os.path.normpath(f"{real_parent}/{name}")
    if os.path.islink(real) and os.path.exists(real):
        target, more_links = follow_real_links(os.path.join(f"{real_parent}/", os.readlink(real)))
        return target, (*links, real, *more_links)
    return real.rstrip("/"), links


class Overlay:
    """The methods need the unpatched `os` functions, so call them inside `bypassed()`."""

    def __init__(self, scratch: Scratch) -> None:
        self.root, self.deleted = str(scratch.overlay), str(scratch.deleted)
        self.temp, self.scratch_root = str(scratch.temp), str(scratch.root)
        self.command_was_skipped = str(scratch.root / "command-skipped")
        self.thread = threading.local()

    @property
    def is_bypassed(self) -> bool:
        return getattr(self.thread, "is_bypassed", False)

    @contextmanager
    def bypassed(self) -> Iterator[None]:
        before, self.thread.is_bypassed = self.is_bypassed, True
        try:
            yield
        finally:
            self.thread.is_bypassed = before

    def canonical_path(self, path: str, follow: bool = True) -> str | None:
        """Return the resolved absolute path, or None if the path is exempt from the overlay."""
        if SYSTEM_PATH.match(os.path.abspath(path)):
            return None
        real = self.resolve(path, follow)
        is_exempt = SYSTEM_PATH.match(real) or f"{real}/".startswith(f"{self.scratch_root}/")
        return None if is_exempt else real

    def resolve(self, path: str, follow: bool) -> str:
        """Like os.path.realpath, but with the links that the script has made or removed."""
        absolute = path if os.path.isabs(path) else f"{os.getcwd()}/{path}"
        resolved, remaining, links = "", absolute.rstrip("/").split("/")[::-1], 0
        while remaining:
            name = remaining.pop()
            candidate = f"{resolved}/{name}"
            if name in ("", "."):
                continue
            if name == "..":
                resolved = resolved.rpartition("/")[0]
            # The script has changed into a folder that exists only in the overlay.
            elif candidate == self.root:
                resolved = ""
            elif (remaining or follow) and (target := self.link_at(candidate)):
                links += 1
                if links > MAX_SYMLINKS:
                    raise OSError(errno.ELOOP, os.strerror(errno.ELOOP), path)
                remaining += target.split("/")[::-1]
                resolved = "" if os.path.isabs(target) else resolved
            else:
                resolved = candidate
        return resolved or "/"

    def link_at(self, real: str) -> str | None:
        copy = self.root + real
        if os.path.lexists(copy):
            return os.readlink(copy) if os.path.islink(copy) else None
        return os.readlink(real) if os.path.islink(real) and self.has_original(real) else None

    def marker(self, real: str) -> str:
        return f"{self.deleted}/{hashlib.sha1(os.fsencode(real)).hexdigest()}"

    def has_original(self, real: str) -> bool:
        # A resolved path leads through a link only if the script has removed that link.
        is_cut_off = follow_real_links(os.path.dirname(real))[1]
        return not is_cut_off and os.path.lexists(real) and not os.path.exists(self.marker(real))

    def is_untouched_file(self, path: str) -> bool:
        """A quick test for the common case, because a data loader opens a file for each sample."""
        if "/../" in path:  # The folder before it may exist only in the overlay.
            return False
        folder, name = os.path.split(path if os.path.isabs(path) else f"{os.getcwd()}/{path}")
        real_folder, links = follow_real_links(folder)
        real = f"{real_folder}/{name}"
        try:
            if not stat.S_ISREG(posix.lstat(real).st_mode):
                return False
        except (OSError, ValueError):
            return False
        return not any(
            posix.access(trace, os.F_OK, follow_symlinks=False)
            for original in (real, *links)
            for trace in (self.root + original, self.marker(original))
        )

    def path_for_reading(self, path: str, follow: bool = True) -> str:
        if self.is_untouched_file(path):
            return path
        real = self.canonical_path(path, follow) if path else None
        if real is None:
            return path
        copy = self.root + real
        if self.has_original(real):
            is_in_overlay = os.path.lexists(copy) and not os.path.isdir(copy)
        else:
            is_in_overlay = os.path.lexists(copy) or os.path.lexists(real)
        if is_in_overlay:
            return copy
        return path if os.path.realpath(path) == real else real

    def path_for_writing(self, path: str, *, keep: bool = True, follow: bool = True) -> str:
        """Return the path of the overlay's copy. With `keep`, copy the original's data."""
        real = self.canonical_path(path, follow) if path else None
        if real is None:
            return path
        copy = self.root + real
        has_folder = os.path.isdir(self.path_for_reading(os.path.dirname(real)))
        # A skipped shell command may have been the mkdir that creates the folder.
        if not has_folder and not os.path.exists(self.command_was_skipped):
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path)
        os.makedirs(os.path.dirname(copy), exist_ok=True)
        if self.has_original(real) and not os.path.lexists(copy):
            if os.path.islink(real):
                if keep:
                    os.symlink(os.readlink(real), copy)
            elif os.path.isdir(real):
                os.makedirs(copy, exist_ok=True)
            elif keep and os.path.isfile(real):
                self.copy_once(real, copy)
        return copy

    def copy_once(self, real: str, copy: str) -> None:
        """Several ranks may do this at once. None may see half a copy, or undo another's write."""
        partial_copy = f"{self.temp}/copy-{os.path.basename(self.marker(real))}"
        with open(f"{partial_copy}.lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if os.path.lexists(copy):
                return
            shutil.copyfile(real, partial_copy)
            with suppress(FileExistsError):
                os.link(partial_copy, copy)
            os.unlink(partial_copy)

    def mark_deleted(self, path: str) -> None:
        """Hide the original of a file or an empty folder."""
        real = self.canonical_path(path, follow=False)
        if real is not None and os.path.lexists(real):
            os.makedirs(os.path.dirname(self.root + real), exist_ok=True)
            open(self.marker(real), "w").close()

    def list_folder(self, path: str) -> list[str] | None:
        """Return a folder's merged contents, or None if the script has not changed the folder."""
        real = self.canonical_path(path)
        if real is None or not os.path.isdir(self.root + real):
            return None
        names = set(os.listdir(self.root + real))
        if self.has_original(real):
            names |= {name for name in os.listdir(real) if self.has_original(f"{real}/{name}")}
        return sorted(names)
