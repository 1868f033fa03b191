"""Every epoch has the same batches in the same order."""

import linecache
import math
import re
from collections import defaultdict
from itertools import pairwise

import numpy as np

from ddp_tutorial.checking.event_logs import EventLog
from ddp_tutorial.checking.events import LoaderPass, LoopEnded, LoopRun, RandomFetch, Step
from ddp_tutorial.checking.rules.same_data import indices_identify_samples, sample_hashes_of
from ddp_tutorial.checking.run import Run, end_of_pass, training_passes
from ddp_tutorial.checking.verdicts import FAULT, WARNING, Finding, NotChecked, Passed, Verdict
from ddp_tutorial.instrumenting.wording import Location, pluralize

LESSON = "04"
SHUFFLING = re.compile(r"randperm\(|permutation\(|shuffle\(")
FIX_SHUFFLE = "Shuffle the training set, with a different order in each epoch."
FIX_SEED = "Make the shuffle seed depend on the epoch, and keep it the same on all ranks."
MIN_STEPS_PER_EPOCH = 4  # In a shorter epoch, every shuffle returns to a sample about as soon.
MAX_CHANCE = 1e-3  # A correct shuffle can repeat a few batches by chance.


def check(run: Run) -> Verdict:
    if not run.steps:
        return NotChecked("no step was taken")
    return check_indices(run) or check_single_pass(run) or check_contents(run.ranks[0])


def check_indices(run: Run) -> Verdict | None:
    """Compare the sampler's indices between epochs. Return None if that is not possible."""
    rank = run.ranks[0]
    passes_by_loader: dict[tuple[Location, int | None], list[LoaderPass]] = defaultdict(list)
    for first, *_ in run.epochs:
        end = end_of_pass(rank, first)
        is_peek = end is not None and end.batches < 2 and first.length != 1
        if first.indices is not None and first.fingerprint is not None and not is_peek:
            passes_by_loader[first.created_at, first.fingerprint].append(first)
    repeated = [
        loader_passes for loader_passes in passes_by_loader.values() if len(loader_passes) > 1
    ]
    for first, *later in repeated:
        if not all(np.array_equal(first.indices, each.indices) for each in later):  # type: ignore[arg-type]
            continue
        if first.length == 1 and not first.dropped:
            return NotChecked("an epoch is a single batch")
        is_known_sampler = first.sampler in ("DistributedSampler", "SequentialSampler")
        if not first.has_all_indices and not is_known_sampler:
            return NotChecked(
                "the sampler may reshuffle at the end of an epoch, and no epoch ran that far"
            )
        evidence = "Rank 0 got the same batches in every epoch"
        if first.length == 1:
            evidence += f", and drop_last left out the same {pluralize(first.dropped, 'sample')}"
        if first.in_order:
            return Finding(
                WARNING, first.location, f"{evidence}: the data is never shuffled.", FIX_SHUFFLE
            )
        has_set_epoch = "Distributed" in first.sampler
        fix = "Call sampler.set_epoch(epoch) before each epoch." if has_set_epoch else FIX_SEED
        return Finding(FAULT, first.location, f"{evidence}: the shuffle order never changes.", fix)
    return Passed() if repeated else None


def check_single_pass(run: Run) -> Verdict | None:
    """One pass of a sampler may hold all epochs. In a fixed order, all samples return equally soon.

    Return None if the pass does not hold at least two epochs.
    """
    if len(run.epochs) != 1 or not indices_identify_samples(run, run.epochs[0]):
        return None
    first = run.epochs[0][0]
    if first.indices is None or len(np.unique(first.indices)) == len(first.indices):
        return None
    steps_by_sample = defaultdict(set)
    for loader_pass in run.epochs[0]:
        if loader_pass.indices is None or not loader_pass.batch_size:
            return None
        for position, index in enumerate(loader_pass.indices.tolist()):
            steps_by_sample[index].add(position // loader_pass.batch_size)
    gaps = [
        later - earlier
        for steps in steps_by_sample.values()
        for earlier, later in pairwise(sorted(steps))
    ]
    if len(gaps) < len(steps_by_sample) or max(gaps) < MIN_STEPS_PER_EPOCH:
        return None
    if max(gaps) - min(gaps) > 1:  # An epoch may end in the middle of a batch.
        return Passed()
    evidence = f"Every sample returns after about {max(gaps):,} steps"
    if np.mean(np.diff(first.indices) > 0) > 0.7:  # After a shuffle, half of the indices rise.
        return Finding(
            WARNING, first.created_at, f"{evidence}: the data is never shuffled.", FIX_SHUFFLE
        )
    return Finding(
        FAULT, first.created_at, f"{evidence}: the shuffle order never changes.", FIX_SEED
    )


def check_contents(rank: EventLog) -> Verdict:
    """Compare hashes of the samples that went into the model."""
    batches: dict[LoopRun, list[list[int]]] = defaultdict(list)
    for step in rank.events_of(Step):
        if step.loop_run and sample_hashes_of(step):
            batches[step.loop_run].append(sample_hashes_of(step))
    loop_runs = [loop_run for loop_run in batches if len(batches[loop_run]) > 1]
    loop_runs = [loop_run for loop_run in loop_runs if loop_run.location == loop_runs[-1].location]
    if not loop_runs:
        return NotChecked("no second epoch was seen")
    if len(loop_runs) == 1:
        return check_single_loop(rank, batches[loop_runs[0]], loop_runs[0].location)
    first, *later = (batches[loop_run][:2] for loop_run in loop_runs)
    if first[0] == first[1]:
        return NotChecked("every step has the same batch")
    if any(each != first for each in later):
        return verdict_for_different_epochs(rank)

    loop = next((loop for loop in rank.events_of(LoopEnded) if loop.loop_run == loop_runs[0]), None)
    if loop is None or (loop.was_truncated and loop.length is None):
        return NotChecked(
            "the data may be reshuffled at the end of an epoch, and no epoch ran that far"
        )
    evidence = "Rank 0 began every epoch with the same batches"
    return finding_at(rank, loop_runs[0].location, evidence)


def check_single_loop(rank: EventLog, batches: list[list[int]], location: Location) -> Verdict:
    """With one loop over steps and no epoch loop, look for batches that repeat periodically."""
    for period in range(2, len(batches) - 1):
        if batches[0] != batches[1] and batches[period:] == batches[:-period]:
            repeated_steps = range(len(batches) - period)
            chance = math.prod(1 / (period - step % period) for step in repeated_steps)
            if chance > MAX_CHANCE:
                return NotChecked("a few batches came in the same order again, perhaps by chance")
            return finding_at(rank, location, "Rank 0's batches repeat in the same order")
    return NotChecked("no second epoch was recognized")


def finding_at(rank: EventLog, location: Location, evidence: str) -> Finding:
    loader_passes = [each for each in training_passes(rank) if each.indices is not None]
    if loader_passes and not loader_passes[0].in_order:
        fix = (
            "Iterate over the loader again in each epoch, after calling set_epoch. "
            "itertools.cycle replays the batches that it saved from the first epoch."
        )
        return Finding(FAULT, location, f"{evidence}.", fix)
    if not loader_passes and SHUFFLING.search("".join(linecache.getlines(location.file))):
        in_workers = (
            " Persistent workers keep their own copy of the dataset, so they do not see a new "
            "epoch number."
        )
        return Finding(
            FAULT,
            location,
            f"{evidence}.",
            FIX_SEED + (in_workers if rank.events_of(LoaderPass) else ""),
        )
    return Finding(WARNING, location, f"{evidence}: the data is never shuffled.", FIX_SHUFFLE)


def verdict_for_different_epochs(rank: EventLog) -> Verdict:
    if rank.events_of(RandomFetch) or any(step.draws for step in rank.events_of(Step)):
        return NotChecked(
            "the epochs differ, but random augmentation could be hiding a repeated order"
        )
    return Passed()
