"""Deciding that a loop has shown enough. Ranks that stopped at different turns would hang."""

import hashlib
import os
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import replace

from ddp_tutorial.checking.events import Place
from ddp_tutorial.checking.plan import GENTLE_FACTOR, Cutting
from ddp_tutorial.checking.watching.journal import Counts, Journal

STEPS_IN_A_RUN = 200
STEPS_IN_AN_EPOCH = 40
STEPS_IN_A_LATER_EPOCH = 8  # So that there is time for many: a fault may wait for the sixth.
ENOUGH_BATCHES = 200  # Of an evaluation.
ENOUGH_BACKWARDS = 256  # With no step among them.
SECONDS_IN_A_RUN = 4
SECONDS_IN_AN_EPOCH = 1.5
SECONDS_OF_EVALUATION = 1.5
SECONDS_OF_OTHER_WORK = 10
SECONDS_TO_AWAIT_EPOCHS = 30
SECONDS_TO_COUNT, MOST_TO_COUNT = 2, 100_000


class Cutter:
    def __init__(self, journal: Journal, notice_step_by_hand: Callable[[], None]) -> None:
        self.journal, self.notice_step_by_hand = journal, notice_step_by_hand
        self.visits: Counter[Place] = Counter()
        self.collectives_at_visits = 0
        self.too_long: set[Place] = set()
        self.link, self.read_link = os.symlink, os.readlink

    def name_for(self, place: Place) -> tuple[Place, int, int]:
        """The same on every rank, even if one has been here alone before."""
        if self.collectives_at_visits != self.journal.counts.collectives:
            self.collectives_at_visits = self.journal.counts.collectives
            self.visits.clear()
        self.visits[place] += 1
        return place, self.collectives_at_visits, self.visits[place]

    def count_rest(self, place: Place, next_item: Callable[[], object]) -> int | None:
        """Read a stream to its end without training, to learn its length. None if it is long."""
        if place in self.too_long:
            return None
        deadline, self.journal.in_fetch = time.monotonic() + SECONDS_TO_COUNT, True
        try:
            for count in range(MOST_TO_COUNT):
                try:
                    next_item()
                except StopIteration:
                    return count
                if time.monotonic() > deadline:
                    break
        finally:
            self.journal.in_fetch = False
        self.too_long.add(place)
        return None

    def agree(self, question: object, stop: bool) -> bool:
        """The first rank to ask decides. Making a link is atomic, and fails if there is one."""
        path = self.journal.scratch.decisions / hashlib.sha1(repr(question).encode()).hexdigest()
        try:
            self.link("stop" if stop else "go", path)
        except FileExistsError:
            stop = self.read_link(path) == "stop"
        if stop:
            self.journal.note("cut")
        return stop


class Stretch:
    """One run of a loop, or one pass over a loader."""

    def __init__(self, cutter: Cutter, place: Place, is_loader: bool) -> None:
        self.cutter, self.journal, self.is_loader = cutter, cutter.journal, is_loader
        self.name = cutter.name_for(place), is_loader
        self.start, self.began = replace(self.journal.counts), time.monotonic()

    @property
    def work(self) -> Counts:
        return self.journal.counts.since(self.start)

    def should_stop(self, turns: int) -> bool:
        counts, start = self.journal.counts, self.start
        is_idle = (counts.forwards, counts.backwards, counts.collectives) == (
            start.forwards,
            start.backwards,
            start.collectives,
        )
        if is_idle and not self.is_loader:
            return False
        if turns < 2 or self.journal.plan.cutting is Cutting.NEVER:
            return False
        return self.cutter.agree((self.name, turns), self.has_shown_enough(turns))

    def has_shown_enough(self, turns: int) -> bool:
        if self.work.backwards:
            self.cutter.notice_step_by_hand()
        work, seconds = self.work, time.monotonic() - self.began
        awaits_epochs = work.fetches and work.passes < 2 and not self.is_loader
        most_steps = max(STEPS_IN_A_RUN, self.limits(work)[0]) + 1
        if awaits_epochs and seconds < SECONDS_TO_AWAIT_EPOCHS and work.steps < most_steps:
            return False  # The loader will end its own pass, and whatever wraps it can tidy up.
        if work.backwards and not work.steps:  # It may be accumulating, and sync in its last turn.
            return work.backwards >= ENOUGH_BACKWARDS and self.is_loader
        if work.backwards:
            is_between_steps = not self.journal.gradient_awaits_step or work.steps >= 8
            most_steps, most_seconds = self.limits(work)
            is_enough = seconds > most_seconds or work.steps >= most_steps
            return work.steps >= 2 and is_between_steps and is_enough
        if self.journal.plan.cutting is Cutting.GENTLY:
            return False
        if work.forwards and self.is_loader:
            return seconds > SECONDS_OF_EVALUATION or turns >= ENOUGH_BATCHES
        if work.forwards:  # It may be the inside of a recurrent network, which is quick.
            return seconds > 2 * SECONDS_OF_EVALUATION
        return self.is_loader and seconds > SECONDS_OF_OTHER_WORK

    def limits(self, work: Counts) -> tuple[int, float]:
        """The steps, and the seconds, after which training here has shown enough."""
        is_whole_run = work.training_loops or work.passes or len(self.journal.turns) == 1
        if is_whole_run and not self.is_loader:
            steps, seconds = STEPS_IN_A_RUN, float(SECONDS_IN_A_RUN)
        elif self.start.steps < 2 * STEPS_IN_AN_EPOCH:
            steps, seconds = STEPS_IN_AN_EPOCH, SECONDS_IN_AN_EPOCH
        else:
            steps, seconds = STEPS_IN_A_LATER_EPOCH, SECONDS_IN_AN_EPOCH
        if self.journal.plan.cutting is Cutting.GENTLY:
            return max(steps, STEPS_IN_AN_EPOCH) * GENTLE_FACTOR, seconds * GENTLE_FACTOR
        return steps, seconds
