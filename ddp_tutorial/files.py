"""Atomic file writes, and output folders."""

import os
import tempfile
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from ddp_tutorial.errors import UsageError


@contextmanager
def atomic_write(path: Path) -> Iterator[IO[bytes]]:
    """Open a temporary file that replaces `path` only after it is completely written to disk."""
    partial_path = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        with partial_path.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial_path.replace(path)
    except OSError as error:
        raise UsageError(
            f"Cannot write {path}: {error.strerror}. Any earlier version is intact. "
            "Free some space, or choose another folder."
        ) from None
    finally:
        with suppress(OSError):
            partial_path.unlink()
    # Sync the folder so that the rename survives a crash. Not every system supports this.
    with suppress(OSError):
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def write_text(path: Path, text: str) -> None:
    with atomic_write(path) as file:
        file.write(text.encode())


def writable_folder(folder: Path) -> Path:
    """Create the folder if necessary, and check that files can be written in it."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise UsageError(
            f"Cannot write in {folder}: {error.strerror}. Choose another folder for the output."
        ) from None
    return folder


def new_run_folder(name: str) -> Path:
    """Create a folder with a unique name under runs/."""
    stamp = time.strftime("%Y%m%d-%H%M%S")
    return writable_folder(Path("runs", f"{name}-{stamp}-{uuid.uuid4().hex[:6]}"))
