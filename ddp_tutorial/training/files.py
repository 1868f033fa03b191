"""Saving a checkpoint, which holds a model's weights and nothing else."""

import itertools
import shutil
from pathlib import Path

import torch
from torch import nn

from ddp_tutorial.files import atomic_write, new_run_folder, writable_folder


def save_atomically(contents: object, path: Path) -> None:
    with atomic_write(path) as file:
        try:
            torch.save(contents, file)
        except RuntimeError as error:  # On a full disk, torch.save hides the OSError behind this.
            raise (error.__context__ or error) from None


def save_checkpoint(model: nn.Module, path: Path) -> None:
    """Save the weights on the CPU, so that they load on any machine."""
    weights = model.state_dict()
    weights.update({name: tensor.cpu() for name, tensor in weights.items()})
    save_atomically(weights, path)


def checkpoint_path(out: Path | None, name: str) -> Path:
    """Return a writable path for the checkpoint, after backing up an earlier one that is there."""
    path = (writable_folder(out) if out else new_run_folder(name)) / "checkpoint.pt"
    if path.exists():
        candidates = (path.with_name(f"checkpoint.{n}.pt") for n in itertools.count(1))
        backup = next(backup for backup in candidates if not backup.exists())
        with atomic_write(backup) as copy, path.open("rb") as earlier:
            shutil.copyfileobj(earlier, copy)
        print(f"Kept the earlier checkpoint as {backup}", flush=True)
    return path
