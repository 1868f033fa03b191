"""Running DataLoader workers that survive stop signals and never outlive their rank."""

import multiprocessing
import signal
import sys
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import contextmanager
from multiprocessing import resource_tracker
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from ddp_tutorial.errors import UsageError

STOP_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGUSR1") if hasattr(signal, name)]


def load_in_workers(
    load: Callable[[range], Iterable],
    steps: range,
    num_workers: int,
    seed: int,
    pin_memory: bool = False,
) -> Generator:
    """Yield what `load(steps)` yields, one item per step, with the steps split among workers."""
    if num_workers == 0:
        yield from load(steps)
        return

    start_method = worker_start_method()
    loader = DataLoader(
        WorkerDataset(load, steps),
        batch_size=None,
        collate_fn=identity,
        num_workers=num_workers,
        pin_memory=pin_memory,
        # Without its own generator, the loader would draw the workers' seeds from the model's RNG.
        generator=torch.Generator().manual_seed(seed),
        multiprocessing_context=start_method,
    )
    if start_method == "spawn" and sys.platform != "win32":
        # Starting the resource tracker unblocks SIGTERM, so do it before the first worker would.
        with stop_signals_blocked():
            resource_tracker.ensure_running()
    other_children = set(multiprocessing.active_children())
    with stop_signals_blocked():
        results = iter(loader)
    workers = set(multiprocessing.active_children()) - other_children
    try:
        for result in results:
            if isinstance(result, UsageError):
                raise result
            yield result
    finally:
        results._shutdown_workers()  # type: ignore[attr-defined]
        for worker in workers:
            worker.kill()  # The loader ends a stuck worker with SIGTERM, which ours block.


class WorkerDataset(IterableDataset):
    """Gives each worker every num_workers-th step. The loader's round robin restores the order."""

    def __init__(self, load: Callable[[range], Iterable], steps: range) -> None:
        self.load = load
        self.steps = steps

    def __iter__(self) -> Iterator[Any]:
        worker = get_worker_info()
        assert worker
        try:
            yield from self.load(self.steps[worker.id :: worker.num_workers])
        except UsageError as error:
            yield error  # If we raised it, the loader would bury the message in a traceback.


def identity(item: Any) -> Any:
    return item


def worker_start_method() -> str:
    """Return Python's start method, except forkserver, whose workers outlive a killed rank."""
    method = multiprocessing.get_start_method()
    if method != "forkserver":
        return method
    # From Python 3.14 it is Linux's default. A user who chose it earlier wanted to avoid fork.
    is_default = method == multiprocessing.get_all_start_methods()[0]
    return "fork" if is_default else "spawn"


@contextmanager
def stop_signals_blocked() -> Iterator[None]:
    """Block the stop signals, so that workers started inside the block inherit that mask.

    torchrun and Slurm signal every process, and a worker's death would crash its rank mid-step.
    """
    if not hasattr(signal, "pthread_sigmask"):
        yield
        return
    previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)
