"""Writing results so that a crash cannot leave half a file."""

import io
import itertools
import os
import shutil
import tempfile
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

import torch
from torch import nn

from ddp_tutorial.errors import UsageError


@contextmanager
def atomic_write(path: Path) -> Iterator[IO[bytes]]:
    """A file that replaces `path` only once all of it is on the disk."""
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
    with suppress(OSError):  # The rename is on the disk once its folder is, where that is possible.
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def save_atomically(contents: object, path: Path) -> None:
    buffer = io.BytesIO()  # Writing straight to a full disk, torch.save hides the cause.
    torch.save(contents, buffer)
    with atomic_write(path) as file:
        file.write(buffer.getbuffer())


def save_checkpoint(model: nn.Module, path: Path) -> None:
    """Save the weights on the CPU, so that they load on any machine."""
    weights = model.state_dict()
    weights.update({name: tensor.cpu() for name, tensor in weights.items()})
    save_atomically(weights, path)


def writable_folder(folder: Path) -> Path:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise UsageError(
            f"Cannot write in {folder}: {error.strerror}. Choose another folder for the output."
        ) from None
    return folder


def new_run_folder(name: str) -> Path:
    """A folder under runs/ that no other run has."""
    stamp = time.strftime("%Y%m%d-%H%M%S")
    return writable_folder(Path("runs", f"{name}-{stamp}-{uuid.uuid4().hex[:6]}"))


def checkpoint_path(out: Path | None, name: str) -> Path:
    """Where this run saves: checked before training, and with an earlier run's result kept."""
    path = (writable_folder(out) if out else new_run_folder(name)) / "checkpoint.pt"
    if path.exists():
        spares = (path.with_name(f"checkpoint.{n}.pt") for n in itertools.count(1))
        spare = next(spare for spare in spares if not spare.exists())
        with atomic_write(spare) as copy, path.open("rb") as earlier:
            shutil.copyfileobj(earlier, copy)
        print(f"Kept the earlier checkpoint as {spare}", flush=True)
    return path
