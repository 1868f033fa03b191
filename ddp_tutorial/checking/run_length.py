"""Works out, from a shortened run, how often the real run would step a scheduler."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import mean, median_low

from ddp_tutorial.checking.events import LoopEnded, LoopRun, Schedule, ScheduleTick
from ddp_tutorial.instrumenting.wording import Location

Position = tuple[tuple[LoopRun, int], ...]  # Each enclosing loop's iteration, outermost first.


@dataclass(frozen=True)
class RunLength:
    scheduler_steps: float
    updates: float | None  # The number of optimizer steps.
    epochs: int = 1  # Also 1 if the run's length is set in steps.
    micro_batches: int = 1  # Per optimizer step.
    may_end_early: bool = False  # If so, the counts are upper bounds.


def plan_length(
    schedule: Schedule, ticks: list[ScheduleTick], ends: dict[LoopRun, LoopEnded] | None
) -> RunLength | None:
    """`ticks` are those of one optimizer. `ends` is None if the script did not reach its end."""
    updates = [tick for tick in ticks if tick.scheduler is None]
    steps = [tick for tick in ticks if tick.scheduler is not None]
    backwards = [later.backwards - earlier.backwards for earlier, later in pairwise(updates)]
    micro_batches = median_low(backwards or [1])
    per_update = steps_per_update(ticks)

    if trainer := schedule.trainer:
        count = trainer.epochs if trainer.is_stepped_per_epoch else per_update * trainer.updates
        if not count:
            return None
        return RunLength(
            count, trainer.updates, trainer.epochs, micro_batches, trainer.may_end_early
        )
    if ends is None:
        return None

    step_positions = [position_of(tick, schedule) for tick in steps]
    update_positions = [position_of(tick, schedule) for tick in updates]
    if not all(any(loop in ends for loop, _ in position) for position in update_positions):
        return None  # The training loop is inside a library.
    loops = {loop for position in step_positions + update_positions for loop, _ in position}
    ended = [ends[loop] for loop in loops if loop in ends]
    training_loops = [ends[loop] for loop, _ in update_positions[0] if loop in ends]
    epochs = (training_loops[0].length or 1) if len(training_loops) > 1 else 1
    step_count = extrapolate(step_positions, ends)
    update_count = extrapolate(update_positions, ends)

    # A loop with a `break` or a `while` test has a known end if a counter is heading for a limit.
    leavable = {end.loop_run.location for end in ended if end.may_end_early}
    leavable |= {loop.location for loop in loops if loop.location in updates[0].exits}
    limits = [limit for location in leavable for limit in update_limits(updates, location)]
    known_limits = [limit for limit in limits if limit and per_update]
    may_end_early = len(known_limits) < len(limits)
    if known_limits:
        limit = min(known_limits)
        if update_count is None:
            # A `for` loop of unknown length may run out before the limit is reached.
            may_end_early |= training_loops[0].loop_run.location not in leavable
        if update_count is None or limit < update_count:
            is_set_in_steps = update_count is None or limit < 0.9 * update_count
            epochs = 1 if is_set_in_steps else epochs
            step_count, update_count = limit * per_update, limit
    if not step_count:
        return None
    return RunLength(step_count, update_count, epochs, micro_batches, may_end_early)


def position_of(tick: ScheduleTick, schedule: Schedule) -> Position:
    return tuple(item for item in tick.iterations.items() if item[0] not in schedule.outer_loops)


def steps_per_update(ticks: list[ScheduleTick]) -> int:
    """Return how often the scheduler steps between optimizer steps, or 0 if not between all."""
    updates = [index for index, tick in enumerate(ticks) if tick.scheduler is None]
    counts = [later - earlier - 1 for earlier, later in pairwise(updates)]
    return median_low(counts) if counts and all(counts) else 0


def update_limits(updates: list[ScheduleTick], loop: Location) -> list[float | None]:
    """For each way out of a loop, return the number of optimizer steps after which it is taken."""
    # Leave out the last step, because a shortened loop skips ahead to its last iteration.
    rows = [tick.exits.get(loop, [None]) for tick in updates[:-1]]
    limits: list[float | None] = []
    for column in zip(*rows):
        distances = [distance for distance in column if distance is not None]
        strides = {earlier - later for earlier, later in pairwise(distances)}
        is_steady = len(distances) == len(column) > 2 and len(strides) == 1 and min(strides) > 0
        limits.append(distances[0] / min(strides) if is_steady else None)
    return limits or [None]


def extrapolate(positions: Sequence[Position], ends: dict[LoopRun, LoopEnded]) -> float | None:
    """Return how often an event would happen if no loop were shortened."""
    total = float(sum(not position for position in positions))
    by_loop: dict[LoopRun, dict[int, list[Position]]] = defaultdict(lambda: defaultdict(list))
    for position in filter(None, positions):
        loop, iteration = position[0]
        by_loop[loop][iteration].append(position[1:])
    for loop, by_iteration in by_loop.items():
        counts = {number: extrapolate(inner, ends) for number, inner in by_iteration.items()}
        count = extrapolate_loop(counts, ends.get(loop))
        if count is None:
            return None
        total += count
    return total


def extrapolate_loop(counts: dict[int, float | None], end: LoopEnded | None) -> float | None:
    """`counts` holds the number of events in each iteration that had any."""
    known = [count for count in counts.values() if count is not None]
    if not known:
        return None
    if not (end and end.was_truncated):
        return mean(known) * len(counts)
    iterations = list(counts)
    if len(iterations) > 2:
        iterations.pop()  # The last iteration may end an accumulation early.
    periods = {later - earlier for earlier, later in pairwise(iterations)}
    if end.length is None or len(periods) != 1 or max(known) > 1.25 * min(known):
        return None
    period = periods.pop()
    is_regular = iterations[0] <= period + 1 and max(counts) + period >= end.iterations
    return mean(known) * end.length / period if is_regular else None
