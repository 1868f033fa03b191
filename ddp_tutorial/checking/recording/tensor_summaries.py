"""Small summaries of tensors, so that the event logs do not grow with the model or the batch."""

import hashlib
import pickle
import random
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.nn.parameter import is_lazy

BUCKETS = 1021  # A prime, so that rows which cancel each other are unlikely to share a bucket.
PROJECTION_SIZE = 6
PROJECTION = np.random.default_rng(0).standard_normal((BUCKETS, PROJECTION_SIZE))
MAX_SAMPLES = 512


def project(tensor: torch.Tensor | None) -> np.ndarray:
    """Return a fixed random projection of the tensor to PROJECTION_SIZE numbers.

    It is linear, so the projection of a mean of gradients equals the mean of their projections.
    """
    if tensor is None:
        return np.zeros(PROJECTION_SIZE)
    with torch._C.DisableTorchFunction():
        flat = tensor.detach()
        flat = torch.view_as_real(flat) if flat.is_complex() else flat.to_dense()
        flat = flat.reshape(-1)
        full_length = len(flat) // BUCKETS * BUCKETS
        folded = flat[:full_length].view(-1, BUCKETS).sum(dim=0, dtype=torch.float64)
        folded[: len(flat) - full_length] += flat[full_length:]
    with np.errstate(all="ignore"):
        return np.einsum("f,fw->w", folded.numpy(), PROJECTION)


def project_all(tensors: Sequence[torch.Tensor | None]) -> np.ndarray:
    return np.array([project(tensor) for tensor in tensors]).reshape(-1, PROJECTION_SIZE)


def digest(*parts: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(b"".join(parts), digest_size=7).digest(), "little")


def tensors_in(value: Any, depth: int = 0) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif depth < 4 and not isinstance(value, torch.nn.Module | type):
        if isinstance(value, Mapping):
            value = list(value.values())
        elif not isinstance(value, list | tuple):
            value = list(getattr(value, "__dict__", {}).values())
        for item in value[:MAX_SAMPLES]:
            yield from tensors_in(item, depth + 1)


def is_readable(tensor: torch.Tensor) -> bool:
    """Whether the values can be read. FSDP's parameters, for example, are sharded or freed."""
    with torch._C.DisableTorchFunction():
        is_dense = tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_quantized)
        if not (is_dense and tensor.is_cpu) or hasattr(tensor, "placements") or is_lazy(tensor):
            return False
        if torch._C._functorch.is_functorch_wrapped_tensor(tensor):  # Inside vmap.
            return False
        return tensor.untyped_storage().nbytes() > 0 or tensor.numel() == 0


def as_bytes(tensor: torch.Tensor) -> np.ndarray:
    with torch._C.DisableTorchFunction():
        flat = tensor.detach().reshape(-1).clone(memory_format=torch.contiguous_format)
        return flat.view(torch.uint8).numpy()


def hash_samples(inputs: Any) -> list[int]:
    """Return one hash per sample. The batch size is taken from the largest input tensor."""
    tensors = [t for t in tensors_in(inputs) if is_readable(t) and t.dim() and t.numel()]
    if not tensors:
        return []
    batch_size = len(max(tensors, key=torch.Tensor.numel))
    tables = [
        as_bytes(tensor).reshape(batch_size, -1) for tensor in tensors if len(tensor) == batch_size
    ]
    return [
        digest(*(table[row].tobytes() for table in tables))
        for row in range(min(batch_size, MAX_SAMPLES))
    ]


def torch_rng_hash() -> int:
    with torch._C.DisableTorchFunction():
        return digest(torch.get_rng_state().numpy().tobytes())


def rng_hashes_by_library() -> dict[str, int]:
    return {
        "torch": torch_rng_hash(),
        "numpy": digest(pickle.dumps(np.random.get_state())),
        "random": digest(pickle.dumps(random.getstate())),
    }
