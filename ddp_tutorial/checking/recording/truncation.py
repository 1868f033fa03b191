"""Decides when to end a loop early.

All ranks must stop at the same iteration, or they would hang in the next collective.
"""

import hashlib
import os
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import replace

from ddp_tutorial.checking.events import Location
from ddp_tutorial.checking.plan import RELAXED_FACTOR, Truncation
from ddp_tutorial.checking.recording.recorder import Counts, Recorder

STEPS_PER_RUN = 200
STEPS_PER_EPOCH = 40
STEPS_PER_LATER_EPOCH = 8  # Short later epochs leave time for bugs that appear only after a few.
MAX_EVALUATION_BATCHES = 200
MAX_BACKWARDS_WITHOUT_STEP = 256
SECONDS_PER_RUN = 4
SECONDS_PER_EPOCH = 1.5
SECONDS_OF_EVALUATION = 1.5
SECONDS_OF_OTHER_WORK = 10
SECONDS_TO_AWAIT_EPOCHS = 30
SECONDS_TO_COUNT, MAX_ITEMS_TO_COUNT = 2, 100_000


class Truncator:
    def __init__(self, recorder: Recorder, detect_manual_update: Callable[[], None]) -> None:
        self.recorder, self.detect_manual_update = recorder, detect_manual_update
        self.loop_runs: Counter[Location] = Counter()
        self.collectives_at_last_loop = 0
        self.too_long: set[Location] = set()
        self.link, self.read_link = os.symlink, os.readlink

    def loop_key(self, location: Location) -> tuple[Location, int, int]:
        """Return a key that all ranks share, even if one has run this loop alone before."""
        if self.collectives_at_last_loop != self.recorder.counts.collectives:
            self.collectives_at_last_loop = self.recorder.counts.collectives
            self.loop_runs.clear()
        self.loop_runs[location] += 1
        return location, self.collectives_at_last_loop, self.loop_runs[location]

    def count_remaining(self, location: Location, next_item: Callable[[], object]) -> int | None:
        """Consume a stream without training to count its remaining items. None if that is slow."""
        if location in self.too_long:
            return None
        deadline, self.recorder.in_fetch = time.monotonic() + SECONDS_TO_COUNT, True
        try:
            for count in range(MAX_ITEMS_TO_COUNT):
                try:
                    next_item()
                except StopIteration:
                    return count
                if time.monotonic() > deadline:
                    break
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

    def __init__(self, truncator: Truncator, location: Location, is_loader: bool) -> None:
        self.truncator, self.recorder, self.is_loader = truncator, truncator.recorder, is_loader
        self.key = truncator.loop_key(location), is_loader
        self.counts_at_start, self.start_time = replace(self.recorder.counts), time.monotonic()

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
        if iterations < 2 or self.recorder.plan.truncation is Truncation.NONE:
            return False
        return self.truncator.agree((self.key, iterations), self.has_run_long_enough(iterations))

    def has_run_long_enough(self, iterations: int) -> bool:
        if self.work.backwards:
            self.truncator.detect_manual_update()
        work, seconds = self.work, time.monotonic() - self.start_time
        awaits_epochs = work.fetches and work.loader_passes < 2 and not self.is_loader
        max_steps = max(STEPS_PER_RUN, self.limits(work)[0]) + 1
        if awaits_epochs and seconds < SECONDS_TO_AWAIT_EPOCHS and work.steps < max_steps:
            # Let the loader end its own pass, so that code which wraps it can clean up.
            return False
        # The loop may be accumulating gradients, and synchronize only in its last iteration.
        if work.backwards and not work.steps:
            return work.backwards >= MAX_BACKWARDS_WITHOUT_STEP and self.is_loader
        if work.backwards:
            is_between_steps = not self.recorder.has_pending_gradients or work.steps >= 8
            max_steps, max_seconds = self.limits(work)
            is_enough = seconds > max_seconds or work.steps >= max_steps
            return work.steps >= 2 and is_between_steps and is_enough
        if self.recorder.plan.truncation is Truncation.RELAXED:
            return False
        if work.forwards and self.is_loader:
            return seconds > SECONDS_OF_EVALUATION or iterations >= MAX_EVALUATION_BATCHES
        # This may be the inner loop of a recurrent network, which should run in full.
        if work.forwards:
            return seconds > 2 * SECONDS_OF_EVALUATION
        return self.is_loader and seconds > SECONDS_OF_OTHER_WORK

    def limits(self, work: Counts) -> tuple[int, float]:
        """Return the number of steps, and of seconds, after which this training loop is ended."""
        is_whole_run = (
            work.training_loops or work.loader_passes or len(self.recorder.iterations) == 1
        )
        if is_whole_run and not self.is_loader:
            steps, seconds = STEPS_PER_RUN, float(SECONDS_PER_RUN)
        elif self.counts_at_start.steps < 2 * STEPS_PER_EPOCH:
            steps, seconds = STEPS_PER_EPOCH, SECONDS_PER_EPOCH
        else:
            steps, seconds = STEPS_PER_LATER_EPOCH, SECONDS_PER_EPOCH
        if self.recorder.plan.truncation is Truncation.RELAXED:
            return max(steps, STEPS_PER_EPOCH) * RELAXED_FACTOR, seconds * RELAXED_FACTOR
        return steps, seconds
