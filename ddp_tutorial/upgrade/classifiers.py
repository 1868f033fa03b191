"""Converting the snapshots of train_resumable.py and train_streaming.py."""

from typing import Any

import numpy as np

Snapshot = dict[str, Any]


def resumable_from_format_1(snapshot: Snapshot) -> Snapshot:
    old = snapshot["settings"]
    data_settings = {
        "data source": "a dataset",
        "number of samples": old["samples"],
        "global batch size": old["global batch"],
    }
    return classifier_from_format_1(snapshot, data_settings)


def streaming_from_format_1(snapshot: Snapshot) -> Snapshot:
    old = snapshot["settings"]
    _, shard_count = old["data"]  # The location is left out, because it may hold a token.
    world_size, batch_size = old["batch"]
    data_settings = {
        "data source": "shards",
        "number of shards": shard_count,
        "number of ranks": world_size,
        "--batch-size": batch_size,
        "--workers": old["workers"],
    }
    return classifier_from_format_1(snapshot, data_settings)


def classifier_from_format_1(snapshot: Snapshot, data_settings: dict[str, Any]) -> Snapshot:
    """A template compares only the settings that a snapshot has, so none is guessed."""
    seed = snapshot["settings"]["seed"]
    lr = snapshot["settings"]["lr"]
    rng_states = [
        {"python": python, "numpy": numpy_rng_state(seed + 1 + rank), "torch": cpu, "cuda": cuda}
        for rank, (python, cpu, cuda) in enumerate(snapshot["generators"])
    ]
    # Whatever else the user's copy saved, such as an average of the weights, is carried over.
    others = {name: value for name, value in snapshot.items() if name != "generators"}
    return others | {
        "format": 2,
        "settings": data_settings | {"--seed": seed, "--lr": lr, "--precision": "fp32"},
        "model": snapshot["model"],
        "optimizer": snapshot["optimizer"],
        "scheduler": snapshot["scheduler"],
        "scaler": {},
        "progress": snapshot["progress"],
        "best_score": None,
        "rng_states": rng_states,
    }


def numpy_rng_state(seed: int) -> tuple[Any, ...]:
    """Format 1 has no state for NumPy, so each rank gets the one that a new run starts with."""
    algorithm, keys, *position = np.random.RandomState(seed % 2**32).get_state()
    return algorithm, np.asarray(keys).tolist(), *position
