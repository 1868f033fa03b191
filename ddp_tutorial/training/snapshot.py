"""The snapshot file: writing it safely, and finding the newest on any node."""

import io
import zipfile
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
import torch.distributed as dist
from torch.nn.parameter import is_lazy

from ddp_tutorial.errors import UsageError
from ddp_tutorial.training.files import save_atomically
from ddp_tutorial.training.tensors import map_leaves
from ddp_tutorial.world import env_int, from_every_rank, rank_and_size

SNAPSHOT_FORMAT = 1
SNAPSHOT_KEYS = {"model", "optimizer", "scheduler", "scaler", "random", "step", "settings", "log"}
START_AFRESH = "Use another output folder, or move the file away to start afresh."
PARCEL_BYTES = 4 << 20


def write_snapshot(contents: dict[str, Any], path: Path) -> None:
    # The two that are ours are long, and known to be plain.
    states = portable({name: contents[name] for name in contents if name not in ("random", "log")})
    require_loadable(states)
    save_atomically({"format": SNAPSHOT_FORMAT, **contents, **states}, path)


def portable(state: Any) -> Any:
    """Tensors on the CPU, and NumPy's numbers (a common learning rate) as Python's."""

    def convert(leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor):
            return leaf.cpu()
        return leaf.item() if isinstance(leaf, np.generic) else leaf

    return map_leaves(convert, state)


def require_loadable(state: Any) -> None:
    def without_numbers(leaf: Any) -> Any:
        is_plain_tensor = type(leaf) in (torch.Tensor, torch.nn.Parameter) or is_lazy(leaf)
        return None if is_plain_tensor or isinstance(leaf, np.generic) else leaf

    buffer = io.BytesIO()
    try:
        torch.save(map_leaves(without_numbers, state), buffer)
        buffer.seek(0)
        unsafe = torch.serialization.get_unsafe_globals_in_checkpoint(buffer)
    except Exception as error:  # Whatever an object raises when it cannot be pickled.
        unsafe = [f"an object ({error})"]
    if unsafe:
        raise UsageError(
            f"The snapshot would hold {', '.join(unsafe)}, which cannot be loaded safely. "
            "Keep only tensors and built-in types in every state_dict()."
        )


def is_intact(file: IO[bytes]) -> bool:
    """torch.load looks at none of the checksums that torch.save writes."""
    with zipfile.ZipFile(file) as archive:
        # No checksum covers this field. If it marks a folder, torch leaves the tensor unfilled.
        if any(entry.external_attr & 0xFFFF for entry in archive.infolist()):
            return False
        return not (torch.serialization.get_crc32_options() and archive.testzip())


def parse_snapshot(file: IO[bytes], path: Path) -> dict[str, Any]:
    try:
        if not is_intact(file):
            raise zipfile.BadZipFile
        file.seek(0)
        snapshot = torch.load(file, map_location="cpu", weights_only=True)
    except Exception:
        raise UsageError(f"{path} is cut, damaged or not a snapshot. {START_AFRESH}") from None
    version = snapshot.get("format") if isinstance(snapshot, dict) else None
    if isinstance(version, int) and version > SNAPSHOT_FORMAT:
        raise UsageError(f"{path} has the newer format {version}. Upgrade ddp-tutorial.")
    if not isinstance(version, int) or not snapshot.keys() >= SNAPSHOT_KEYS:
        raise UsageError(f"{path} was not written by fit. {START_AFRESH}")
    return snapshot


def newest_snapshot(path: Path, verify: Callable[[dict], None]) -> dict[str, Any] | None:
    """The same snapshot, or the same refusal, on every rank.

    A restart can make another node rank 0, so one rank on each node looks on its disk.
    """
    rank = rank_and_size()[0]
    file: Any = None
    snapshot = None

    def look() -> int:
        nonlocal file, snapshot
        if rank > 0 and env_int("LOCAL_RANK", 0) > 0:
            return -1
        try:
            file = open_files.enter_context(path.open("rb"))
        except (FileNotFoundError, NotADirectoryError):
            return -1
        except OSError as error:
            raise UsageError(f"Cannot read {path}: {error.strerror}. {START_AFRESH}") from None
        snapshot = parse_snapshot(file, path)
        verify(snapshot)
        return snapshot["step"]

    with ExitStack() as open_files:
        steps = from_every_rank(look)
        if max(steps) < 0:
            return None
        holder = steps.index(max(steps))
        if rank == holder:
            send_file(file)
            return snapshot
    snapshot = None  # Free it before the newer one arrives.
    return parse_snapshot(receive_file(holder), path)


def send_file(file: IO[bytes]) -> None:
    """To all other ranks, in parcels, since a broadcast copies what it carries several times."""
    rank, size = rank_and_size()
    if size == 1:
        return
    file.seek(0)
    while parcel := file.read(PARCEL_BYTES):
        dist.broadcast_object_list([parcel], src=rank)
    dist.broadcast_object_list([b""], src=rank)


def receive_file(sender: int) -> IO[bytes]:
    file, parcel = io.BytesIO(), [b""]
    while True:
        dist.broadcast_object_list(parcel, src=sender)
        if not file.write(parcel[0]):
            return file
