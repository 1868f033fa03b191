"""The numbers that `fit` logs: the loss over all ranks, the throughput and the data wait."""

import time
from collections.abc import Iterable, Iterator
from typing import NamedTuple, TypeVar

import torch
import torch.distributed as dist

from ddp_tutorial.training.losses import LossSum
from ddp_tutorial.world import rank_and_size

SECONDS_BETWEEN_SYNCS = 0.25
MAX_STEPS_BETWEEN_SYNCS = 100

T = TypeVar("T")


class ReducedLosses(NamedTuple):
    """The result of a sync, which is the same on every rank."""

    totals: list[float]  # The global loss sum of each step since the last sync.
    counts: list[float]
    should_stop: bool


class LossBuffer:
    """Keeps the steps' losses on the device, and all-reduces several steps' worth at a time.

    Doing so in every step would cost a second all-reduce and a host-device synchronization.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.losses: list[LossSum] = []
        self.steps_between_syncs = 1
        self.last_sync_time = time.monotonic()

    @property
    def is_full(self) -> bool:
        return len(self.losses) >= self.steps_between_syncs

    def sync(self, wants_to_stop: bool) -> ReducedLosses:
        """All-reduce the buffered losses, together with each rank's request to stop."""
        _, world_size = rank_and_size()
        steps = len(self.losses)
        # The ranks' mean time decides the next interval, so that all of them choose the same one.
        elapsed = time.monotonic() - self.last_sync_time
        header = [wants_to_stop, elapsed / world_size]
        # float32 sums add up exactly in float64, so the log does not depend on the interval.
        parts = [torch.tensor(header, dtype=torch.float64, device=self.device)]
        if steps:
            parts.append(torch.stack([loss.total for loss in self.losses]).double())
            parts.append(torch.stack([loss.num_terms for loss in self.losses]).double())
        payload = torch.cat(parts)
        if world_size > 1:
            dist.all_reduce(payload)
        stop_requests, mean_elapsed, *sums = payload.tolist()

        if steps:
            steps_in_target_time = int(SECONDS_BETWEEN_SYNCS * steps / max(mean_elapsed, 1e-9))
            limit = min(2 * self.steps_between_syncs, MAX_STEPS_BETWEEN_SYNCS)
            self.steps_between_syncs = max(1, min(steps_in_target_time, limit))
        self.losses = []
        self.last_sync_time = time.monotonic()
        return ReducedLosses(sums[:steps], sums[steps:], should_stop=stop_requests > 0)


class ThroughputTimer:
    """Measures this rank's wall time, and how much of it was spent waiting for the next batch."""

    def __init__(self) -> None:
        self.restart()

    def restart(self) -> None:
        self.start_time = time.perf_counter()
        self.data_wait_seconds = 0.0

    def timed(self, batches: Iterable[T]) -> Iterator[T]:
        self.restart()
        wait_start = time.perf_counter()
        for batch in batches:
            self.data_wait_seconds += time.perf_counter() - wait_start
            yield batch
            wait_start = time.perf_counter()

    def lap(self, samples: int) -> dict[str, float]:
        """Return the timings since the last lap. Call it after a sync, when the GPU is idle."""
        elapsed = time.perf_counter() - self.start_time
        timings = {
            "samples_per_second": float(f"{samples / elapsed:.4g}"),
            "data_wait_fraction": round(self.data_wait_seconds / elapsed, 3),
        }
        self.restart()
        return timings
