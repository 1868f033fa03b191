"""Convert a run's files to the format that its template reads, and keep the originals.

To add a format, raise its writer's entry in CURRENT_FORMATS, and add to CONVERTERS a function that
converts the format before it.
"""

import filecmp
import itertools
import json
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
from ddp_tutorial.files import atomic_write, write_text
from ddp_tutorial.training.files import save_atomically
from ddp_tutorial.training.snapshot import SNAPSHOT_FORMAT, SNAPSHOT_KEYS, load_verified
from ddp_tutorial.training.tensors import leaves_of
from ddp_tutorial.upgrade import classifiers, language_model

Snapshot = dict[str, Any]

FIT = "fit"
FINE_TUNING = "finetune_lm.py"
LANGUAGE_MODEL = "train_lm.py"
RESUMABLE = "train_resumable.py"
STREAMING = "train_streaming.py"
CURRENT_FORMATS = {
    FIT: SNAPSHOT_FORMAT,
    FINE_TUNING: 2,
    LANGUAGE_MODEL: 2,
    RESUMABLE: 2,
    STREAMING: 2,
}
CONVERTERS: dict[tuple[str, int], Callable[[Snapshot], Snapshot]] = {
    (LANGUAGE_MODEL, 1): language_model.from_format_1,
    (RESUMABLE, 1): classifiers.resumable_from_format_1,
    (STREAMING, 1): classifiers.streaming_from_format_1,
}


def upgrade_run(folder: Path) -> None:
    path = folder / "snapshot.pt"
    model_path = folder / "model.pt"
    try:
        if not path.is_file() and not model_path.is_file():
            raise UsageError(f"There is no {path}. Give the folder that was the run's --out.")
        with FileLock(folder / ".lock", timeout=0):  # The lock that a running template holds.
            if path.is_file():
                upgrade_snapshot(path)
            else:
                upgrade_model_without_snapshot(model_path)
    except Timeout:
        raise UsageError(f"A job is running in {folder}. Stop it, and try again.") from None
    except OSError as error:
        raise UsageError(f"Cannot upgrade {folder}: {error.strerror}.") from None


def upgrade_snapshot(path: Path) -> None:
    original = read_checkpoint(path)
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
    except (AttributeError, KeyError, TypeError, ValueError):
        raise UsageError(
            f"{path} is not as {writer} wrote it. If you edited how your copy saves a snapshot, "
            "finish the run with that copy."
        ) from None
    require_finite_weights(upgraded["model"], path)

    # The snapshot is replaced last, so that an interrupted upgrade can simply be run again.
    if writer == LANGUAGE_MODEL:
        upgrade_files_for_generating(upgraded, path.parent)
    else:
        save_missing_model(upgraded, path.with_name("model.pt"))
    keep_original(path, version, is_private=holds_url(original))
    save_atomically(upgraded, path)
    print(f"Upgraded {path} to format {current}. Resume it with {writer} and the same flags.")
    if writer == STREAMING:  # On a GPU, the default is another number.
        print(f"Those include --workers {upgraded['settings']['--workers']}.")
    if writer == LANGUAGE_MODEL:
        print(*language_model.advice(upgraded), sep="\n")


def upgrade_files_for_generating(snapshot: Snapshot, folder: Path) -> None:
    """Convert train_lm.py's model.pt, and record the sizes that its --generate needs."""
    model_path = folder / "model.pt"
    if model_path.exists():
        upgrade_weights(model_path)
        if snapshot["step"] < snapshot["settings"]["--steps"]:
            print(
                f"The snapshot's run has not finished, so {model_path} is from another run. "
                "Until it has, --generate uses that model, and assumes the snapshot's sizes."
            )
    config_path = folder / "config.json"
    config = json.dumps(language_model.sizes_from_settings(snapshot["settings"]))
    if config_path.exists() and config_path.read_bytes() != config.encode():
        keep_original(config_path, version=1)
    write_text(config_path, config)
    print(f"Wrote the model's sizes to {config_path}")


def upgrade_model_without_snapshot(path: Path) -> None:
    weights = upgrade_weights(path)
    if not language_model.is_current_gpt(weights):
        raise UsageError(
            f"There is no {path.with_name('snapshot.pt')}, and {path} does not hold "
            f"{LANGUAGE_MODEL}'s GPT, so there is nothing to upgrade."
        )
    config_path = path.with_name("config.json")
    if config_path.exists():
        print(f"{path} is in {LANGUAGE_MODEL}'s current format, and {config_path} exists.")
        return
    # Any number of heads that divides the width would load, and silently give other logits.
    print(
        f"The weights do not show the number of heads. For --generate, create {config_path} with "
        "this line. Replace HEADS with the run's --heads, which was 4 if you gave none."
    )
    print(language_model.config_without_heads(weights))
    for line in language_model.vocabulary_advice(weights):
        print(line)


def upgrade_weights(path: Path) -> Any:
    """Rename the weights in a model.pt if they are the GPT of format 1, and return them."""
    weights = read_checkpoint(path)
    if language_model.is_format_1_gpt(weights):
        require_finite_weights(weights, path)
        weights = language_model.rename_weights(weights)
        keep_original(path, version=1)
        save_atomically(weights, path)
        print(f"Renamed the weights in {path}")
    return weights


def read_checkpoint(path: Path) -> Any:
    # The templates allow NumPy's floats, which a schedule may leave in the optimizer's state.
    numpy_float: list[Any] = [np.float64().__reduce__()[0], np.dtype, type(np.dtype(float))]
    with path.open("rb") as file, torch.serialization.safe_globals(numpy_float):
        try:
            return load_verified(file)
        except Exception:  # A damaged file can raise almost anything.
            raise UsageError(
                f"{path} is damaged, or is not a checkpoint. Restore it from a backup."
            ) from None


def identify(snapshot: Any, path: Path) -> tuple[str, int]:
    """Return which program wrote the snapshot, and the number of its format."""
    settings = snapshot.get("settings") if isinstance(snapshot, dict) else None
    if isinstance(settings, dict):
        version = snapshot.get("format", settings.get("format"))
        if isinstance(version, int):
            if snapshot.keys() >= SNAPSHOT_KEYS:
                return FIT, version
            if settings.get("script") in (LANGUAGE_MODEL, FINE_TUNING):
                return settings["script"], version
            if "context" in settings:
                return LANGUAGE_MODEL, version
            if "data" in settings or settings.get("data source") == "shards":
                return STREAMING, version
            if "progress" in snapshot:
                return RESUMABLE, version
    raise UsageError(f"{path} was not written by a template or by fit, so it cannot be upgraded.")


def require_finite_weights(weights: Any, path: Path) -> None:
    """An earlier template saved a diverged run too. An attention mask may rightly hold -inf."""
    for value in leaves_of(weights):
        is_float = isinstance(value, torch.Tensor) and value.is_floating_point()
        if is_float and not value.clamp(min=0).isfinite().all():
            raise UsageError(f"The weights in {path} hold NaN or inf. Start a new run.")


def holds_url(snapshot: Snapshot) -> bool:
    """A token can be anywhere in a URL or in a pipe: command, so assume that each has one."""
    texts = [value for value in leaves_of(snapshot["settings"]) if isinstance(value, str)]
    return any("://" in text or "pipe:" in text for text in texts)


def keep_original(path: Path, version: int, is_private: bool = False) -> None:
    """Copy the file to snapshot.format1.pt, or to a numbered name if another file has that one."""
    copy = path.with_suffix(f".format{version}{path.suffix}")
    numbers = itertools.count(1)
    while copy.exists() and not filecmp.cmp(path, copy, shallow=False):
        copy = path.with_suffix(f".format{version}.{next(numbers)}{path.suffix}")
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
