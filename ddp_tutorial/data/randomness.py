"""Seeding, saving and restoring the global RNGs of torch, NumPy and Python together."""

import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


def derive_seed(*parts: object) -> int:
    """Hash `parts` into a seed. Adding them would collide: seed 1 + rank 0 is seed 0 + rank 1."""
    digest = hashlib.blake2b(repr(parts).encode(), digest_size=4).digest()
    return int.from_bytes(digest, "big")


def seed_rngs(*parts: object, device: torch.device | None = None) -> None:
    """Seed the CPU's global RNGs from `parts`, and also the RNG of `device` if it is a GPU."""
    seed = derive_seed(*parts)
    torch.default_generator.manual_seed(seed)
    np.random.seed(seed ^ 0x5EED)  # Given the same seed, NumPy and torch produce the same bits.
    random.seed(seed)
    if device and device.type == "cuda":
        torch.cuda.default_generators[device.index].manual_seed(seed)


def get_rng_states(device: torch.device) -> dict:
    """Return the RNG states as tensors and built-in types, which load with weights_only=True."""
    algorithm, keys, *position = np.random.get_state()
    return {
        "torch": torch.get_rng_state(),
        "cuda": torch.cuda.get_rng_state(device) if device.type == "cuda" else None,
        "numpy": (algorithm, np.asarray(keys).tolist(), *position),
        "python": random.getstate(),
    }


def set_rng_states(states: dict, device: torch.device) -> None:
    torch.set_rng_state(states["torch"])
    np.random.set_state(states["numpy"])
    random.setstate(states["python"])
    if device.type == "cuda" and states["cuda"] is not None:
        torch.cuda.set_rng_state(states["cuda"], device)


@contextmanager
def preserve_rng_states() -> Iterator[None]:
    """Let data loading reseed the CPU's RNGs without changing the model's dropout masks."""
    torch_state = torch.get_rng_state()
    numpy_state = np.random.get_state()
    python_state = random.getstate()
    try:
        yield
    finally:
        torch.set_rng_state(torch_state)
        np.random.set_state(numpy_state)
        random.setstate(python_state)
