"""Decides when to end a loop early, from counts alone, so that the machine's load has no effect.

All ranks must stop at the same iteration, or they would hang in the next collective.
"""

import hashlib
import os
import threading
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from ddp_tutorial.checking.plan import RELAXED_FACTOR, Truncation
from ddp_tutorial.checking.recording.costs import CostMeter, loading_cost
from ddp_tutorial.checking.recording.periodic import FORCED_COUNT
from ddp_tutorial.checking.recording.recorder import Counts, Recorder
from ddp_tutorial.instrumenting.wording import Location


class Budget(NamedTuple):
    """Between `least` and `most` steps or batches, fewer the more they cost (see costs.py)."""

    least: int
    most: int
    cost: float

    def is_spent(self, count: int, cost: int, factor: int = 1) -> bool:
        is_costly = count >= self.least * factor and cost >= self.cost * factor
        return is_costly or count >= self.most * factor


RUN = Budget(6, 128, 24e9)
EPOCH = Budget(2, 32, 8e9)
LATER_EPOCH = Budget(2, 8, 8e9)  # Short ones leave room for bugs that appear only after a few.
EVALUATION = Budget(2, 200, 12e9)
READING = Budget(2, 5000, 200e9)  # A pass over a loader that runs no model.
COUNTING = Budget(8, 1000, 40e9)  # Reading the rest of a stream, to learn its length.
MAX_BACKWARDS_WITHOUT_STEP = 256
MAX_FORWARDS_WITH_GRADIENTS = 2000
SHORT_LOOP = 8  # A loop this short may be over splits or metrics, and needs all of them.
# The job is stopped after this many times the budget of a run. A script can have several runs.
STEP_LIMIT_FACTOR, STEP_LIMIT_FACTOR_IN_A_LIBRARY = 5, 2


class Truncator:
    def __init__(self, recorder: Recorder, detect_manual_update: Callable[[], None]) -> None:
        self.recorder, self.detect_manual_update = recorder, detect_manual_update
        self.costs = CostMeter(recorder, self.wait_if_past_step_limit)
        self.factor = RELAXED_FACTOR if recorder.plan.truncation is Truncation.RELAXED else 1
        self.loop_runs: Counter[Location] = Counter()
        self.collectives_at_last_loop = 0
        self.too_long: set[Location] = set()
        self.link, self.read_link = os.symlink, os.readlink

    def has_spent(self, budget: Budget, work: Counts, factor: int = 1) -> bool:
        cost = work.backwards * self.costs.forward_cost
        return budget.is_spent(work.steps, cost, factor * self.factor)

    def wait_if_past_step_limit(self) -> None:
        """Wait here to be killed, so that the number of steps does not depend on when that is."""
        if self.is_past_step_limit():
            self.recorder.note("step limit")
            threading.Event().wait()

    def is_past_step_limit(self) -> bool:
        """An experiment sets its own limit. Otherwise, only a loop in a library gets this far."""
        plan, counts = self.recorder.plan, self.recorder.counts
        if plan.stop_after_steps and counts.steps >= plan.stop_after_steps:
            return True
        if plan.truncation is Truncation.NONE or counts.steps < RUN.least:
            return False
        factor = STEP_LIMIT_FACTOR if self.recorder.iterations else STEP_LIMIT_FACTOR_IN_A_LIBRARY
        return self.has_spent(RUN, counts, factor)

    def loop_key(self, location: Location) -> tuple[Location, int, int]:
        """Return a key that all ranks share, even if one has run this loop alone before."""
        if self.collectives_at_last_loop != self.recorder.counts.collectives:
            self.collectives_at_last_loop = self.recorder.counts.collectives
            self.loop_runs.clear()
        self.loop_runs[location] += 1
        return location, self.collectives_at_last_loop, self.loop_runs[location]

    def count_remaining(self, location: Location, next_item: Callable[[], object]) -> int | None:
        """Consume a stream without training to count its remaining items. None if it is long."""
        if location in self.too_long:
            return None
        count = cost = 0
        self.recorder.in_fetch = True
        try:
            while not COUNTING.is_spent(count, cost):
                cost += loading_cost(next_item())
                count += 1
        except StopIteration:
            return count
        finally:
            self.recorder.in_fetch = False
        self.too_long.add(location)
        return None

    def agree(self, key: object, stop: bool) -> bool:
        """Return one decision for all ranks: that of the first rank to ask.

        The decision is stored as a symlink, because creating one is atomic and fails if it exists.
        """
        path = self.recorder.scratch.decisions / hashlib.sha1(repr(key).encode()).hexdigest()
        try:
            self.link("stop" if stop else "go", path)
        except FileExistsError:
            stop = self.read_link(path) == "stop"
        if stop:
            self.recorder.note("truncated")
        return stop


class LoopMonitor:
    """Tracks the work done in one execution of a loop, or in one pass over a loader."""

    def __init__(
        self, truncator: Truncator, location: Location, is_loader: bool, length: int | None = None
    ) -> None:
        self.truncator, self.recorder, self.is_loader = truncator, truncator.recorder, is_loader
        self.key = truncator.loop_key(location), is_loader
        self.counts_at_start, self.length = replace(self.recorder.counts), length
        self.batch_cost = 0  # Of loading the first batch.

    @property
    def work(self) -> Counts:
        return self.recorder.counts.since(self.counts_at_start)

    def should_stop(self, iterations: int) -> bool:
        # This runs in every iteration of every user loop, so avoid building `self.work` here.
        counts, start = self.recorder.counts, self.counts_at_start
        is_idle = (
            counts.forwards == start.forwards
            and counts.backwards == start.backwards
            and counts.collectives == start.collectives
        )
        if is_idle and not self.is_loader:
            return False
        if iterations < 2 or iterations == self.length:
            return False
        if self.recorder.plan.truncation is Truncation.NONE:
            return False
        return self.truncator.agree((self.key, iterations), self.has_run_long_enough(iterations))

    def has_run_long_enough(self, iterations: int) -> bool:
        if self.work.backwards:
            self.truncator.detect_manual_update()
        work = self.work
        # Let a loader end its own pass, so that code which wraps it can clean up.
        awaits_loader = bool(work.fetches) and work.loader_passes < 2 and not self.is_loader
        if work.backwards:
            # Some steps must follow a save that was forced after an epoch, to test resuming.
            if 0 < work.training_loops <= iterations <= FORCED_COUNT:
                return False
            return self.has_trained_enough(work, awaits_loader)
        if self.recorder.plan.truncation is Truncation.RELAXED:
            return False
        if not work.forwards:
            return self.is_loader and READING.is_spent(iterations, iterations * self.batch_cost)
        cost = work.forwards * self.truncator.costs.forward_cost
        if self.is_loader:
            return EVALUATION.is_spent(iterations, cost)
        if awaits_loader and iterations <= 2 * EVALUATION.most:
            return False
        if self.length is not None and self.length <= SHORT_LOOP:
            return False
        if not work.inferences and not work.loader_passes:
            # This may be the inner loop of a recurrent network, which should run in full.
            return iterations >= MAX_FORWARDS_WITH_GRADIENTS
        return cost >= EVALUATION.cost

    def has_trained_enough(self, work: Counts, awaits_loader: bool) -> bool:
        # The loop may be accumulating gradients, and synchronize only in its last iteration.
        if not work.steps:
            return work.backwards >= MAX_BACKWARDS_WITHOUT_STEP and self.is_loader
        if self.recorder.has_pending_gradients and work.steps < 8:
            return False
        is_whole_run = (
            work.training_loops or work.loader_passes or len(self.recorder.iterations) <= 1
        )
        if awaits_loader or (is_whole_run and not self.is_loader):
            return self.truncator.has_spent(RUN, work)
        is_early = self.counts_at_start.steps < 2 * EPOCH.most or self.truncator.factor > 1
        return self.truncator.has_spent(EPOCH if is_early else LATER_EPOCH, work)
