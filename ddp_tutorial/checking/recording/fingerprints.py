"""Dataset fingerprints.

Indices from two ranks or two epochs are comparable only if they index the same dataset.
"""

import os
import pickle
import random
import select
import signal
from typing import Any

import numpy as np
import torch
from torch.utils.data import Subset, TensorDataset

from ddp_tutorial.checking.recording.tensor_summaries import as_bytes, digest, tensors_in

TIMEOUT_SECONDS = 10  # The time that a dataset gets to return a few samples.
SAMPLES_TO_HASH = 4


def unwrap_subsets(dataset: Any, indices: np.ndarray) -> tuple[Any, np.ndarray]:
    while type(dataset) is Subset:
        dataset, indices = dataset.dataset, np.asarray(dataset.indices)[indices]
    return dataset, indices


def subset_hash(dataset: Any) -> int | None:
    """Hash which samples a Subset holds, in any order."""
    if type(dataset) is not Subset:
        return None
    _, indices = unwrap_subsets(dataset, np.arange(len(dataset)))
    return digest(np.sort(indices).tobytes())


def fingerprint(dataset: Any) -> int | None:
    """Hash a few samples. Return None if that fails, or if the dataset ignores its index."""
    if type(dataset) in (TensorDataset, torch.Tensor, list):
        try:
            return hash_of_samples(dataset, reseed=False)
        except Exception:
            return None
    # Fetch in a forked child, because fetching may open files, fill caches and consume RNG state.
    read_end, write_end = os.pipe()
    if not (child := os.fork()):
        try:
            torch.set_num_threads(1)
            os.write(write_end, str(hash_of_samples(dataset, reseed=True) or "").encode())
        finally:
            os._exit(0)
    os.close(write_end)
    text = os.read(read_end, 64) if select.select([read_end], [], [], TIMEOUT_SECONDS)[0] else b""
    os.close(read_end)
    os.kill(child, signal.SIGKILL)
    os.waitpid(child, 0)
    return int(text) if text else None


def hash_of_samples(dataset: Any, reseed: bool) -> int | None:
    hashes = []
    for index in np.linspace(0, len(dataset) - 1, SAMPLES_TO_HASH).astype(int).tolist():
        if reseed:  # Make random augmentation repeatable.
            random.seed(0)
            np.random.seed(0)
            torch.default_generator.manual_seed(0)
        sample = dataset[index]
        parts = [as_bytes(tensor).tobytes() for tensor in tensors_in(sample)]
        hashes.append(digest(*parts) if parts else digest(pickle.dumps(sample)))
    if len(set(hashes)) == 1:
        return None
    return digest(repr((len(dataset), hashes)).encode())
