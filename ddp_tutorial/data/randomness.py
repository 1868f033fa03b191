"""The global random generators of torch, NumPy and Python, handled together."""

import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


def derive_seed(*parts: object) -> int:
    """A seed that is unrelated to that of any other parts. (seed + rank is not: 1 + 0 = 0 + 1.)"""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=4).digest(), "big")


def seed_generators(*parts: object, device: torch.device | None = None) -> None:
    seed = derive_seed(*parts)
    torch.default_generator.manual_seed(seed)
    np.random.seed(seed ^ 0x5EED)  # From one seed, NumPy and torch would draw the same bits.
    random.seed(seed)
    if device and device.type == "cuda":
        torch.cuda.default_generators[device.index].manual_seed(seed)


def generator_states(device: torch.device) -> dict:
    """Only tensors and built-in types, so that it loads with weights_only=True."""
    kind, keys, *rest = np.random.get_state()
    return {
        "torch": torch.get_rng_state(),
        "cuda": torch.cuda.get_rng_state(device) if device.type == "cuda" else None,
        "numpy": (kind, np.asarray(keys).tolist(), *rest),
        "python": random.getstate(),
    }


def restore_generators(states: dict, device: torch.device) -> None:
    torch.set_rng_state(states["torch"])
    np.random.set_state(states["numpy"])
    random.setstate(states["python"])
    if device.type == "cuda" and states["cuda"] is not None:
        torch.cuda.set_rng_state(states["cuda"], device)


@contextmanager
def borrowed_generators() -> Iterator[None]:
    """Let data loading reseed the generators without disturbing the model's dropout."""
    torch_state, numpy_state = torch.get_rng_state(), np.random.get_state()
    python_state = random.getstate()
    try:
        yield
    finally:
        torch.set_rng_state(torch_state)
        np.random.set_state(numpy_state)
        random.setstate(python_state)
