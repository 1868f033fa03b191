"""Working on the tensors inside nested batches and state dicts."""

import copy
import dataclasses
from collections import UserDict
from collections.abc import Callable, Mapping
from typing import Any

import torch

PLAIN_TYPES = (bool, int, float, str, type(None))


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    """Copy nested dicts, lists and tuples, and apply `function` to everything else in them."""
    if type(value) in (list, tuple):
        return type(value)([map_leaves(function, item) for item in value])
    # PackedSequence is a named tuple too, but its own to() knows which fields stay on the CPU.
    if isinstance(value, tuple) and hasattr(value, "_make") and not hasattr(value, "to"):
        return value._make(map_leaves(function, item) for item in value)
    if isinstance(value, dict | UserDict):
        value = copy.copy(value)  # This keeps its type, and a state_dict's metadata.
        for key in value:
            value[key] = map_leaves(function, value[key])
        return value
    return function(value)


def leaves_of(value: Any) -> list[Any]:
    """Return everything inside nested dicts, lists and tuples as one list."""
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return [leaf for item in value for leaf in leaves_of(item)]
    return [value]


def to_device(batch: Any, device: torch.device) -> Any:
    def move(leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor):
            if device.type == "cuda" and leaf.is_cpu and not leaf.is_sparse:
                # A copy from pinned memory is asynchronous, so the CPU does not wait for it.
                return leaf.pin_memory().to(device, non_blocking=True)
            return leaf.to(device)
        if hasattr(leaf, "to"):
            return leaf.to(device)
        if dataclasses.is_dataclass(leaf):
            leaf = copy.copy(leaf)
            for field in dataclasses.fields(leaf):  # setattr() fails on a frozen dataclass.
                object.__setattr__(leaf, field.name, to_device(getattr(leaf, field.name), device))
        return leaf

    return map_leaves(move, batch)


def is_finite(tensor: torch.Tensor) -> bool:
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor)
    is_dense_float = tensor.is_floating_point() and tensor.layout == torch.strided
    if not is_dense_float or tensor.numel() == 0 or tensor.itemsize == 1:
        return True
    # Checking the minimum and maximum avoids allocating a mask as large as the tensor.
    return bool(torch.stack(tensor.detach().aminmax()).isfinite().all())


def is_plain(value: Any) -> bool:
    """Return True if `value` holds only tensors and built-in types, as a snapshot must."""
    if type(value) in (list, tuple):
        return all(map(is_plain, value))
    if type(value) is dict:
        return all(map(is_plain, value.items()))
    return isinstance(value, PLAIN_TYPES) or type(value) is torch.Tensor
