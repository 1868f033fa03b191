"""Finds where in the data a resumed run goes on, compared with the run that it resumes."""

from collections import defaultdict
from dataclasses import dataclass
from enum import Enum, auto

import numpy as np

from ddp_tutorial.checking.event_logs import EventLog
from ddp_tutorial.checking.events import LoaderPass, LoopRun, RandomFetch, StateSaved, Step
from ddp_tutorial.checking.rules.same_data import sample_hashes_of
from ddp_tutorial.checking.run import Run

BATCHES_TO_COMPARE = 3  # One small batch may come again by chance.
MIN_INDICES = 12
Epoch = int | LoopRun | None  # A loader pass or, without a DataLoader, an execution of a loop.


class Position(Enum):
    NEXT_BATCH = auto()
    INTERRUPTED_EPOCH = auto()  # It repeats a part of the epoch that the save was in.
    FINISHED_EPOCH = auto()
    ELSEWHERE = auto()
    UNKNOWN = auto()


@dataclass
class ResumedData:
    position: Position
    epoch: int | None = None  # The epoch whose batches it gets, counted from 0.
    starts_over: bool = False  # It gets the first run's first batches, which were not due.
    skips_batches: bool = False  # In that epoch, it skips all the batches that were trained on.


def locate_in_data(first: Run, resumed: Run, save: StateSaved) -> ResumedData:
    rank = first.ranks[0]
    steps, new_steps = rank.events_of(Step), resumed.ranks[0].events_of(Step)
    epochs: dict[Epoch, list[int]] = defaultdict(list)
    for number, step in enumerate(steps):
        epochs[epoch_of(step)].append(number)
    batches = [sample_hashes_of(step) for step in steps]
    new_batches = [sample_hashes_of(step) for step in new_steps[:BATCHES_TO_COMPARE]]
    new_indices = indices_of(resumed.ranks[0], epoch_of(new_steps[0]))

    def has_same_indices(epoch: Epoch) -> bool:
        indices = indices_of(rank, epoch)
        if indices is None or new_indices is None or len(new_indices) < MIN_INDICES:
            return False
        # A resumed sampler may leave out the batches that are done.
        return np.array_equal(indices[-len(new_indices) :], new_indices)

    def has_same_batches(start: int) -> bool:
        return all(new_batches) and batches[start : start + len(new_batches)] == new_batches

    def is_repeated(epoch: Epoch) -> bool:
        return has_same_indices(epoch) or any(map(has_same_batches, epochs[epoch]))

    last_step, next_epoch = steps[save.steps - 1], epoch_of(steps[save.steps])
    last_epoch = epoch_of(last_step)
    begins_epoch = epochs[next_epoch][0] == save.steps
    is_next = bool(new_batches[0]) and new_batches[0] == batches[save.steps]
    if is_next or (begins_epoch and has_same_indices(next_epoch)):
        # Without shuffling, every epoch begins as the next one does.
        is_telling = not has_same_batches(0) and not (
            begins_epoch and has_same_indices(epoch_of(steps[0]))
        )
        return ResumedData(Position.NEXT_BATCH if is_telling else Position.ELSEWHERE)

    interrupted = [next_epoch]
    if last_step.loop_run in save.loop_runs or last_epoch == save.loader_pass:
        interrupted.append(last_epoch)
    order = list(epochs)
    starts_over = has_same_batches(0) or has_same_indices(order[0])
    for epoch in filter(is_repeated, interrupted):
        return ResumedData(Position.INTERRUPTED_EPOCH, order.index(epoch), starts_over)

    finished = [epoch for epoch in order[: order.index(next_epoch)] if epoch not in interrupted]
    is_random = bool(rank.events_of(RandomFetch)) or any(step.draws for step in steps)
    for epoch in filter(is_repeated, finished):
        if has_same_indices(epoch):
            is_certain = has_several_orders(rank, order)
        else:
            is_reshuffled = batches[epochs[epoch][0]] != batches[epochs[next_epoch][0]]
            is_epoch = isinstance(epoch, int) or covers_the_data(first, epoch, next_epoch)
            is_certain = is_reshuffled and is_epoch and not is_random
        position = Position.FINISHED_EPOCH if is_certain else Position.UNKNOWN
        trained_on = [batches[number] for number in epochs[epoch]]
        skips_batches = not is_random and bool(new_batches[0]) and new_batches[0] not in trained_on
        return ResumedData(position, order.index(epoch), starts_over, skips_batches)
    is_hidden = finished and new_indices is None and (is_random or not all(new_batches))
    return ResumedData(Position.UNKNOWN if is_hidden else Position.ELSEWHERE)


def epoch_of(step: Step) -> Epoch:
    loader_pass = step.forwards[0].loader_pass if step.forwards else None
    return step.loop_run if loader_pass is None else loader_pass


def indices_of(rank: EventLog, epoch: Epoch) -> np.ndarray | None:
    return next((each.indices for each in rank.events_of(LoaderPass) if each.number == epoch), None)


def has_several_orders(rank: EventLog, epochs: list[Epoch]) -> bool:
    orders = [indices_of(rank, epoch) for epoch in epochs]
    return len({order.tobytes() for order in orders if order is not None}) > 1


def covers_the_data(run: Run, epoch: Epoch, later_epoch: Epoch) -> bool:
    """Tell an epoch from a loop over random samples: it has each sample, and has it once."""
    samples: dict[Epoch, list[int]] = defaultdict(list)
    for step in run.steps:
        for rank_step in step:
            samples[epoch_of(step[0])] += sample_hashes_of(rank_step)
    seen, later = set(samples[epoch]), set(samples[later_epoch])
    return len(seen) > 0.9 * len(samples[epoch]) and len(seen & later) > 0.9 * len(later)
