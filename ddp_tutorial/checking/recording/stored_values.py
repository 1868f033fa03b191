"""Stores batches and weights in files, so that another run can use them, and joins batches."""

import io
import os
import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ddp_tutorial.checking.recording.tensor_summaries import as_bytes, digest, tensors_in

OPEN_FILE = os.open  # The unpatched function, because these files are not the script's.


class TensorPickler(pickle.Pickler):
    """Stores a tensor's own values. torch would store the whole dataset that it is a view of."""

    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return NotImplemented
        return rebuild_tensor, (as_bytes(value), value.dtype, tuple(value.shape))


def rebuild_tensor(contents: np.ndarray, dtype: torch.dtype, shape: tuple) -> torch.Tensor:
    if not contents.size:
        return torch.empty(shape, dtype=dtype)
    return torch.from_numpy(contents.copy()).view(dtype).reshape(shape)


def serialize(value: Any) -> bytes:
    file = io.BytesIO()
    TensorPickler(file).dump(value)
    return file.getvalue()


def write_file(path: Path, contents: bytes) -> Path:
    with open(OPEN_FILE(path, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
        file.write(contents)
    return path


def store(folder: Path, value: Any) -> Path:
    contents = serialize(value)
    return write_file(folder / f"{digest(contents):x}", contents)


def load(path: Path) -> Any:
    with open(OPEN_FILE(path, os.O_RDONLY), "rb") as file:
        return pickle.load(file)


def batch_digest(batch: Any) -> int:
    """A hash that is the same in a loader's worker and in the rank that receives the batch."""
    parts = [as_bytes(tensor).tobytes() for tensor in tensors_in(batch)]
    return digest(*parts) if parts else digest(repr(batch).encode())


def concatenate(batches: list[Any]) -> Any:
    """Join batches of the same structure along the first dimension of each tensor."""
    first = batches[0]
    if isinstance(first, torch.Tensor) and first.dim():
        return torch.cat(batches)
    if isinstance(first, np.ndarray) and first.ndim:
        return np.concatenate(batches)
    kind: Any = type(first)
    if isinstance(first, Mapping):
        return kind({key: concatenate([batch[key] for batch in batches]) for key in first})
    if isinstance(first, list | tuple):
        if all(isinstance(item, str) for item in first):
            return kind(item for batch in batches for item in batch)
        fields = [concatenate(list(parts)) for parts in zip(*batches, strict=True)]
        return kind(*fields) if hasattr(first, "_fields") else kind(fields)
    if any(batch != first for batch in batches):
        raise ValueError(f"the ranks' batches each hold a {kind.__name__}, which cannot be joined")
    return first
