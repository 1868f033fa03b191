"""The ranks' measurements side by side, for the steps that all of them measured."""

from functools import cached_property

import numpy as np

from ddp_tutorial.errors import UsageError
from ddp_tutorial.instrumenting.wording import Location
from ddp_tutorial.profiling.measurements import (
    BETWEEN,
    DATA,
    PHASES,
    WAITING,
    Measurement,
    StepTimes,
)

MIN_GAIN = 0.1  # A cause that costs a smaller fraction of the step is no finding.
MIN_STANDARD_ERRORS = 2.5  # How far a straggler's lead must stand out from the noise.


class Timings:
    def __init__(self, ranks: list[Measurement]) -> None:
        self.ranks = ranks
        shared = set.intersection(*({step.number for step in rank.steps} for rank in ranks))
        if not shared:
            raise UsageError("The ranks ended their warm-up at different steps. Raise --steps.")
        self.step_numbers = sorted(shared)
        self.steps: list[list[StepTimes]] = [
            [step for step in rank.steps if step.number in shared] for rank in ranks
        ]

    def seconds(self, *phases: str) -> np.ndarray:
        """The time in these phases, with a row for each rank and a column for each step."""
        return np.array(
            [[sum(step.seconds[phase] for phase in phases) for step in rank] for rank in self.steps]
        )

    def counts(self, name: str) -> np.ndarray:
        return np.array([[getattr(step, name) for step in rank] for rank in self.steps])

    @cached_property
    def step_seconds(self) -> float:
        return float(self.seconds(*PHASES).mean(axis=1).max())

    @cached_property
    def own_seconds(self) -> np.ndarray:
        """The time that a rank did not spend waiting for the others."""
        return self.seconds(*(phase for phase in PHASES if phase != WAITING))

    @cached_property
    def samples_per_step(self) -> np.ndarray:
        loaded = self.counts("loaded_samples")
        return (loaded if loaded.any() else self.counts("input_samples")).mean(axis=1)

    @cached_property
    def stragglers(self) -> list[int]:
        """The ranks whose own work takes clearly longer than a typical rank's, slowest first."""
        if self.ranks[0].world_size is None:  # Nobody waits for them.
            return []
        means = self.own_seconds.mean(axis=1)
        order = [int(rank) for rank in np.argsort(-means)]
        # The slow ranks are those before the widest gap, so they can be half of the job.
        gaps = -np.diff(means[order])[: max(1, len(order) * 3 // 4)]
        if not len(gaps) or means[order[0]] - means[order[gaps.argmax() + 1]] < self.min_seconds:
            return []
        slow, others = order[: gaps.argmax() + 1], order[gaps.argmax() + 1 :]
        # On a busy machine some rank is always the slowest by chance.
        lead = self.own_seconds[slow[0]] - self.own_seconds[others[0]]
        if lead.mean() < MIN_STANDARD_ERRORS * lead.std() / np.sqrt(len(lead)):
            return []
        # Workers keep loading while their rank waits for another. If it must still wait for them,
        # they are as slow as the other rank's.
        loader = self.ranks[others[0]].loader
        is_starved = self.counts("loader_seconds")[others[0]].mean() >= self.min_seconds
        data = self.seconds(DATA).mean(axis=1)
        is_late_for_data = data[slow[0]] - data[others[0]] > lead.mean() / 2
        return [] if loader and loader.workers and is_starved and is_late_for_data else slow

    @property
    def typical_ranks(self) -> list[int]:
        return [rank for rank in range(len(self.ranks)) if rank not in self.stragglers]

    @property
    def min_seconds(self) -> float:
        return MIN_GAIN * self.step_seconds

    def excess_seconds(self, phase: str) -> float:
        """How much longer the slowest straggler spends in a phase than the typical ranks do."""
        means = self.seconds(phase).mean(axis=1)
        return float(means[self.stragglers[0]] - means[self.typical_ranks].mean())

    @cached_property
    def slow_phase(self) -> str | None:
        own_phases = [phase for phase in PHASES if phase != WAITING]
        return max(own_phases, key=self.excess_seconds) if self.stragglers else None

    def saving_without(self, phase: str) -> float:
        """The seconds that a step would save without this phase. It ends with its slowest rank."""
        without = self.own_seconds - self.seconds(phase)
        return float((self.own_seconds.max(axis=0) - without.max(axis=0)).mean())

    @property
    def is_rank_0_doing_chores(self) -> bool:
        """Scripts log and save on rank 0. That is work between steps, rather than a slow rank."""
        if self.stragglers:
            return self.stragglers == [0] and self.slow_phase == BETWEEN
        first, *others = self.seconds(BETWEEN).mean(axis=1)  # A rare chore makes no straggler.
        has_peers = bool(others) and self.ranks[0].world_size is not None
        return has_peers and bool(first - max(others) >= self.min_seconds)

    def ranks_on_node(self, rank: int) -> int:
        return sum(other.host == self.ranks[rank].host for other in self.ranks)

    def cores_per_rank(self, rank: int) -> int:
        return max(1, self.ranks[rank].cores // self.ranks_on_node(rank))

    @property
    def is_oversubscribed(self) -> bool:
        return any(self.ranks_on_node(index) > rank.cores for index, rank in enumerate(self.ranks))

    def location(self, rank: int, phase: str) -> Location | None:
        line = self.ranks[rank].hottest(phase)
        return line.location if line else None
