"""A run's output folder: locking it, resuming from it and saving to it. All ranks call these."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from ddp_tutorial.errors import UsageError
from ddp_tutorial.files import writable_folder
from ddp_tutorial.training.lock import lock_folder
from ddp_tutorial.training.snapshot import newest_snapshot, require_loadable, write_snapshot
from ddp_tutorial.training.state import RunState
from ddp_tutorial.world import from_every_rank, on_rank_0, rank_and_size


@contextmanager
def open_run_folder(state: RunState, epochs: int) -> Iterator[None]:
    """Lock the folder, and resume from the newest snapshot on any node if there is one."""
    path = state.path
    if path is None:
        state.start_new_run()
        yield
        return
    if hasattr(state.optimizer, "consolidate_state_dict"):
        raise UsageError(
            "fit cannot save a sharded optimizer. Use a plain one, or leave out unset."
        )
    with ExitStack() as locks:
        on_rank_0(lambda: locks.enter_context(lock_folder(writable_folder(path.parent))))
        state.update_data_fingerprint()
        resume_or_start(path, state, epochs)
        require_loadable(state.state_dict())  # Find out now, and not after an epoch of training.
        on_rank_0(lambda: prepare_folder(path, state))
        yield


def resume_or_start(path: Path, state: RunState, epochs: int) -> None:
    snapshot = newest_snapshot(path, state.require_compatible)
    if snapshot is None:
        state.start_new_run()
        return
    warnings = state.load(snapshot)
    step = snapshot["step"]
    epoch, batch = divmod(step, len(state.batches))
    if epoch >= epochs:
        print_on_rank_0(f"Resuming from {path}, which has done {epoch} epochs already")
    else:
        print_on_rank_0(f"Resuming from {path} after step {step} (epoch {epoch}, batch {batch})")
    for warning in warnings:
        print_on_rank_0(warning)


def prepare_folder(path: Path, state: RunState) -> None:
    for interrupted_save in path.parent.glob(".snapshot.pt.*.partial"):
        interrupted_save.unlink()
    state.log.start_file(path.with_name("log.jsonl"))


def save_snapshot(path: Path, state: RunState) -> None:
    rank_states = from_every_rank(state.rank_state_dict)
    per_rank = {key: [rank_state[key] for rank_state in rank_states] for key in rank_states[0]}

    def write() -> None:
        write_snapshot(state.state_dict() | per_rank | {"log": state.log.text()}, path)

    on_rank_0(write)


def print_on_rank_0(text: str) -> None:
    rank, _ = rank_and_size()
    if rank == 0:
        print(f"[rank 0] {text}\n", end="", flush=True)  # One write keeps the line in one piece.
