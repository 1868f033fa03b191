"""`ddp-tutorial upgrade`: convert a run's snapshot to the format that its template reads.

To add a format, raise its writer's entry in CURRENT_FORMATS, and add to CONVERTERS a function that
converts the format before it.
"""

import filecmp
import itertools
import os
import shutil
import stat
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from filelock import FileLock, Timeout

from ddp_tutorial.errors import UsageError
from ddp_tutorial.files import atomic_write
from ddp_tutorial.training.files import save_atomically
from ddp_tutorial.training.snapshot import SNAPSHOT_FORMAT, SNAPSHOT_KEYS, load_verified
from ddp_tutorial.training.tensors import leaves_of

Snapshot = dict[str, Any]

FIT = "fit"
LANGUAGE_MODEL = "train_lm.py"
RESUMABLE = "train_resumable.py"
STREAMING = "train_streaming.py"
CURRENT_FORMATS = {FIT: SNAPSHOT_FORMAT, LANGUAGE_MODEL: 1, RESUMABLE: 2, STREAMING: 2}


def upgrade_run(folder: Path) -> None:
    path = folder / "snapshot.pt"
    try:
        if not path.is_file():
            raise UsageError(f"There is no {path}. Give the folder that was the run's --out.")
        with FileLock(folder / ".lock", timeout=0):  # The lock that a running template holds.
            upgrade_snapshot(path)
    except Timeout:
        raise UsageError(f"A job is running in {folder}. Stop it, and try again.") from None
    except OSError as error:
        raise UsageError(f"Cannot upgrade {path}: {error.strerror}.") from None


def upgrade_snapshot(path: Path) -> None:
    original = read_snapshot(path)
    writer, version = identify(original, path)
    current = CURRENT_FORMATS[writer]
    if version > current:
        raise UsageError(f"{path} has the newer format {version}. Upgrade ddp-tutorial.")
    if version == current:
        print(f"{path} is in {writer}'s current format, and needs no upgrade.")
        return

    upgraded = original
    try:
        for old_version in range(version, current):
            upgraded = CONVERTERS[writer, old_version](upgraded)
    except (KeyError, TypeError, ValueError):
        raise UsageError(
            f"{path} is not as {writer} wrote it. If you edited how your copy saves a snapshot, "
            "finish the run with that copy."
        ) from None
    require_finite_weights(upgraded, path)

    # The snapshot is replaced last, so that an interrupted upgrade can simply be run again.
    keep_original(path, version, is_private=holds_url(original))
    save_missing_model(upgraded, path.with_name("model.pt"))
    save_atomically(upgraded, path)
    print(f"Upgraded {path} to format {current}. Resume it with {writer} and the same flags.")
    if writer == STREAMING:  # On a GPU, the default is another number.
        print(f"Those include --workers {upgraded['settings']['--workers']}.")


def read_snapshot(path: Path) -> Any:
    # The templates allow NumPy's floats, which a schedule may leave in the optimizer's state.
    numpy_float: list[Any] = [np.float64().__reduce__()[0], np.dtype, type(np.dtype(float))]
    with path.open("rb") as file, torch.serialization.safe_globals(numpy_float):
        try:
            return load_verified(file)
        except Exception:  # A damaged file can raise almost anything.
            raise UsageError(
                f"{path} is damaged, or is not a snapshot. Restore it from a backup."
            ) from None


def identify(snapshot: Any, path: Path) -> tuple[str, int]:
    """Return which program wrote the snapshot, and the number of its format."""
    settings = snapshot.get("settings") if isinstance(snapshot, dict) else None
    if isinstance(settings, dict):
        version = snapshot.get("format", settings.get("format"))
        if isinstance(version, int):
            if snapshot.keys() >= SNAPSHOT_KEYS:
                return FIT, version
            if "context" in settings:
                return LANGUAGE_MODEL, version
            if "data" in settings or settings.get("data source") == "shards":
                return STREAMING, version
            if "progress" in snapshot:
                return RESUMABLE, version
    raise UsageError(f"{path} was not written by a template or by fit, so it cannot be upgraded.")


def require_finite_weights(snapshot: Snapshot, path: Path) -> None:
    """An earlier template saved a diverged run too. An attention mask may rightly hold -inf."""
    for value in leaves_of(snapshot["model"]):
        is_float = isinstance(value, torch.Tensor) and value.is_floating_point()
        if is_float and not value.clamp(min=0).isfinite().all():
            raise UsageError(f"The weights in {path} hold NaN or inf. Start a new run.")


def holds_url(snapshot: Snapshot) -> bool:
    """A token can be anywhere in a URL or in a pipe: command, so assume that each has one."""
    texts = [value for value in leaves_of(snapshot["settings"]) if isinstance(value, str)]
    return any("://" in text or "pipe:" in text for text in texts)


def keep_original(path: Path, version: int, is_private: bool) -> None:
    """Copy the file to snapshot.format1.pt, or to a numbered name if another file has that one."""
    copy = path.with_suffix(f".format{version}.pt")
    numbers = itertools.count(1)
    while copy.exists() and not filecmp.cmp(path, copy, shallow=False):
        copy = path.with_suffix(f".format{version}.{next(numbers)}.pt")
    with path.open("rb") as source, atomic_write(copy) as file:
        os.chmod(file.name, 0o600 if is_private else stat.S_IMODE(path.stat().st_mode))
        shutil.copyfileobj(source, file)
    print(f"Kept the original as {copy}")
    if is_private:
        print("It holds the shards' URL or command, with any token, so only you can read it.")


def save_missing_model(snapshot: Snapshot, path: Path) -> None:
    """A template does not save model.pt for a run that it finds finished.

    The snapshot does not record --epochs, so the end of any epoch may be the end of the run.
    """
    epochs, step, _ = snapshot["progress"]
    if step == 0 and not path.exists():
        save_atomically(snapshot["model"], path)
        print(f"Saved the weights after {epochs} epochs as {path}, in case the run had finished.")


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


CONVERTERS: dict[tuple[str, int], Callable[[Snapshot], Snapshot]] = {
    (RESUMABLE, 1): resumable_from_format_1,
    (STREAMING, 1): streaming_from_format_1,
}
