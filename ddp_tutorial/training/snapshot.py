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
START_OVER = "Use another output folder, or move the file away to start from scratch."
BROADCAST_CHUNK_BYTES = 4 << 20


def write_snapshot(contents: dict[str, Any], path: Path) -> None:
    # The RNG states and the log are long, and are known to hold only safe types.
    states = {name: value for name, value in contents.items() if name not in ("random", "log")}
    states = to_portable(states)
    require_loadable(states)
    save_atomically({"format": SNAPSHOT_FORMAT, **contents, **states}, path)


def to_portable(state: Any) -> Any:
    """Move tensors to the CPU, and turn NumPy scalars, such as a learning rate, into Python's."""

    def convert(leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor):
            return leaf.cpu()
        return leaf.item() if isinstance(leaf, np.generic) else leaf

    return map_leaves(convert, state)


def require_loadable(state: Any) -> None:
    """Check that `state` would load with weights_only=True, without serializing its tensors."""

    def drop_tensors(leaf: Any) -> Any:
        is_plain_tensor = type(leaf) in (torch.Tensor, torch.nn.Parameter) or is_lazy(leaf)
        return None if is_plain_tensor or isinstance(leaf, np.generic) else leaf

    buffer = io.BytesIO()
    try:
        torch.save(map_leaves(drop_tensors, state), buffer)
        buffer.seek(0)
        unsafe = torch.serialization.get_unsafe_globals_in_checkpoint(buffer)
    except Exception as error:  # An object that cannot be pickled may raise anything.
        unsafe = [f"an object ({error})"]
    if unsafe:
        raise UsageError(
            f"The snapshot would hold {', '.join(unsafe)}, which cannot be loaded safely. "
            "Keep only tensors and built-in types in every state_dict()."
        )


def is_intact(file: IO[bytes]) -> bool:
    """Verify the checksums that torch.save writes, because torch.load does not."""
    with zipfile.ZipFile(file) as archive:
        # No checksum covers this field. If it marks a folder, torch leaves the tensor unfilled.
        if any(entry.external_attr & 0xFFFF for entry in archive.infolist()):
            return False
        return not (torch.serialization.get_crc32_options() and archive.testzip())


def load_verified(file: IO[bytes]) -> Any:
    """Load a file of torch.save's onto the CPU. A damaged one can raise almost any exception."""
    if not is_intact(file):
        raise zipfile.BadZipFile
    file.seek(0)
    return torch.load(file, map_location="cpu", weights_only=True)


def parse_snapshot(file: IO[bytes], path: Path) -> dict[str, Any]:
    try:
        snapshot = load_verified(file)
    except Exception:
        raise UsageError(f"{path} is truncated, damaged or not a snapshot. {START_OVER}") from None
    version = snapshot.get("format") if isinstance(snapshot, dict) else None
    if isinstance(version, int) and version > SNAPSHOT_FORMAT:
        raise UsageError(f"{path} has the newer format {version}. Upgrade ddp-tutorial.")
    if not isinstance(version, int) or not snapshot.keys() >= SNAPSHOT_KEYS:
        raise UsageError(f"{path} was not written by fit. {START_OVER}")
    return snapshot


def newest_snapshot(
    path: Path, require_compatible: Callable[[dict], None]
) -> dict[str, Any] | None:
    """Return the same snapshot, or raise the same error, on every rank.

    After a restart another node may hold rank 0, so one rank on each node checks its own disk.
    """
    rank, _ = rank_and_size()
    file: Any = None
    snapshot = None

    def load_local_snapshot() -> int:
        """Return the step of this node's snapshot, or -1 if this rank has none."""
        nonlocal file, snapshot
        if rank > 0 and env_int("LOCAL_RANK", 0) > 0:
            return -1
        try:
            file = open_files.enter_context(path.open("rb"))
        except (FileNotFoundError, NotADirectoryError):
            return -1
        except OSError as error:
            raise UsageError(f"Cannot read {path}: {error.strerror}. {START_OVER}") from None
        snapshot = parse_snapshot(file, path)
        require_compatible(snapshot)
        return snapshot["step"]

    with ExitStack() as open_files:
        steps = from_every_rank(load_local_snapshot)
        if max(steps) < 0:
            return None
        source_rank = steps.index(max(steps))
        if rank == source_rank:
            send_file(file)
            return snapshot
    snapshot = None  # Free it before the newer one arrives.
    return parse_snapshot(receive_file(source_rank), path)


def send_file(file: IO[bytes]) -> None:
    """Send `file` to all other ranks in chunks, since a broadcast copies its payload repeatedly."""
    rank, world_size = rank_and_size()
    if world_size == 1:
        return
    file.seek(0)
    while chunk := file.read(BROADCAST_CHUNK_BYTES):
        dist.broadcast_object_list([chunk], src=rank)
    dist.broadcast_object_list([b""], src=rank)


def receive_file(source_rank: int) -> IO[bytes]:
    file = io.BytesIO()
    chunk = [b""]
    while True:
        dist.broadcast_object_list(chunk, src=source_rank)
        if not chunk[0]:
            return file
        file.write(chunk[0])
