"""Recognising a run's training data, so that it is not resumed on other data of the same size.

A fingerprint summarises each field (input, label, ...) of a few samples. It is not a hash, because
decoding and resizing round differently from one machine to the next, and such a run must resume.
"""

import math
import os
from collections.abc import Iterator, Mapping
from dataclasses import is_dataclass
from functools import partial
from numbers import Real
from typing import Any

import numpy as np
import torch

from ddp_tutorial.data.batches import BatchSource
from ddp_tutorial.data.workers import load_in_workers
from ddp_tutorial.training.tensors import leaves_of

PROBED_SAMPLES = 16
MAX_VALUES_PER_TENSOR = 65_536

Summary = tuple[int, float, float]  # The number of values, a projection of them, and their spread.
Fingerprint = dict[str, list[Summary]]  # For each field, a summary of every probed sample.


def take_fingerprint(batches: BatchSource) -> Fingerprint:
    # If training uses workers, so must this: a dataset that opens its files on first use would
    # otherwise share one file handle with every worker that is forked later.
    num_workers = min(batches.num_workers, 1)
    first, second = load_in_workers(partial(probe, batches), range(2), num_workers, seed=0)
    # A field that differs between two loads is augmented by an RNG that we cannot seed.
    return {
        field: summaries for field, summaries in first.items() if second.get(field) == summaries
    }


def is_other_data(saved: Fingerprint, current: Fingerprint) -> bool:
    """Tolerate a few mismatches, which repaired files or a rare augmentation would cause."""
    for field in saved.keys() & current.keys():
        matches = list(map(summaries_match, saved[field], current[field]))
        if matches.count(False) > len(matches) / 4:
            return True
    return False


def summaries_match(saved: Summary, current: Summary) -> bool:
    saved_size, saved_projection, spread = saved
    size, projection, _ = current
    is_close = math.isclose(saved_projection, projection, rel_tol=1e-4, abs_tol=0.02 * spread)
    return size == saved_size and is_close


def probe(batches: BatchSource, repeats: range) -> Iterator[Fingerprint]:
    for _ in repeats:
        fingerprint: Fingerprint = {}
        for sample in batches.probe_samples(PROBED_SAMPLES):
            for field, value in fields_of(sample).items():
                fingerprint.setdefault(str(field), []).append(summarise(value))
        yield fingerprint


def fields_of(sample: Any) -> Mapping:
    if isinstance(sample, Mapping):
        return sample
    if is_dataclass(sample):
        return {name: getattr(sample, name) for name in sample.__dataclass_fields__}
    if isinstance(sample, tuple | list) and len(sample) <= 8:  # A longer one is a token sequence.
        return dict(enumerate(sample))
    return {"sample": sample}


def summarise(field: Any) -> Summary:
    parts = [np.zeros(0), *map(numbers_in, leaves_of(field))]
    values = np.nan_to_num(np.concatenate(parts), posinf=0, neginf=0)
    if len(values) == 0:
        return 0, 0.0, 0.0
    # Unlike a mean, a projection on a fixed irregular vector tells normalised samples apart.
    direction = np.cos(np.arange(len(values), dtype=np.float64) ** 2) / math.sqrt(len(values))
    return len(values), float((values * direction).sum()), float(values.std())


def numbers_in(leaf: Any) -> np.ndarray:
    """Return a flat array of the leaf's values, which is empty for an object of unknown type."""
    if isinstance(leaf, str):
        is_location = os.path.exists(leaf) or "://" in leaf  # The same data may move.
        leaf = b"" if is_location else leaf.encode(errors="replace")
    if isinstance(leaf, bytes):
        leaf = np.frombuffer(leaf, dtype=np.uint8)
    if isinstance(leaf, torch.Tensor) and leaf.layout == torch.strided and not leaf.is_nested:
        values = torch.real(leaf.detach()).flatten()
        return values[:: 1 + len(values) // MAX_VALUES_PER_TENSOR].cpu().double().numpy()
    if isinstance(leaf, Real) or hasattr(leaf, "__array_interface__"):  # NumPy, or a PIL image.
        array = np.asarray(leaf).ravel()
        if array.dtype.kind in "biuf":
            return array[:: 1 + len(array) // MAX_VALUES_PER_TENSOR].astype(np.float64)
    return np.zeros(0)
