"""Ranks train on the same samples within an epoch."""

from collections import defaultdict
from itertools import combinations

import numpy as np

from ddp_tutorial.checking.events import (
    ForwardPass,
    LoaderPass,
    LoopEnded,
    LoopRun,
    RandomFetch,
    Step,
)
from ddp_tutorial.checking.run import Run, end_of_pass, splits_different_subsets
from ddp_tutorial.checking.verdicts import FAULT, Finding, NotChecked, Passed, Verdict

LESSON = "04"
FIX = (
    "Split the dataset by the global rank, as DistributedSampler does. All ranks must shuffle "
    "with the same seed, or their samples overlap."
)
FIX_WITHOUT_SAMPLER = (
    "Shuffle the samples, or a stream's shards, with the same seed on all ranks, and then split "
    "them by the global rank. If you draw batches at random instead, add the rank to the seed."
)
FIX_SPLIT = (
    "Make the same split on all ranks. For example, give random_split a generator of its own: "
    "generator=torch.Generator().manual_seed(0)."
)
# Ignore a smaller overlap than this fraction of an epoch: random draws collide by chance.
MIN_OVERLAP_FRACTION = 0.05
# This many duplicates across ranks, with none inside a rank, cannot be chance.
MIN_OVERLAP_SAMPLES = 48


def check(run: Run) -> Verdict:
    if not run.steps:
        return NotChecked("no step was taken")
    verdict = check_indices(run) or check_contents(run)
    if isinstance(verdict, Finding) and run.noted("subgroups"):
        return NotChecked(
            "ranks share samples, which may be intended because the script uses subgroups"
        )
    return verdict


def check_indices(run: Run) -> Verdict | None:
    """Compare the samplers' indices. Return None if they do not settle the question."""
    epochs = [epoch for epoch in run.epochs if indices_identify_samples(run, epoch)]
    for epoch in epochs:
        if is_repeated_augmentation(run, epoch):
            return NotChecked("the sampler repeats each sample, as repeated augmentation does")
        if finding := find_overlap(epoch):
            return blame_split(run, epoch, finding) if splits_different_subsets(epoch) else finding
    return Passed() if epochs and len(epochs) == len(run.epochs) else None


def blame_split(run: Run, epoch: tuple[LoaderPass, ...], overlap: Finding) -> Finding:
    evidence = f"The ranks split the dataset differently. {overlap.evidence}"
    for evaluation in run.evaluations[:1]:
        if all(each.fingerprint == epoch[0].fingerprint for each in evaluation):
            evaluated = all_indices(evaluation)
            if leaked := len(np.intersect1d(evaluated, all_indices(epoch))):
                evidence += (
                    f" The ranks also train on {leaked:,} of the {len(evaluated):,} samples that "
                    "they evaluate, which inflates the score."
                )
    return Finding(FAULT, epoch[0].subset_created_at or overlap.location, evidence, FIX_SPLIT)


def all_indices(loader_passes: tuple[LoaderPass, ...]) -> np.ndarray:
    by_rank = [each.indices for each in loader_passes if each.indices is not None]
    indices: np.ndarray = np.unique(np.concatenate(by_rank))
    return indices


def indices_identify_samples(run: Run, epoch: tuple[LoaderPass, ...]) -> bool:
    if len({loader_pass.fingerprint for loader_pass in epoch}) > 1 or epoch[0].fingerprint is None:
        return False
    # A script may load everything on every rank, and then take every nth batch, or a slice of each.
    first = epoch[0]
    ends = [end_of_pass(rank, loader_pass) for rank, loader_pass in zip(run.ranks, epoch)]
    if any(end and end.forwards < end.batches - 2 for end in ends):
        return False
    for step in run.ranks[0].events_of(Step):
        forwards = [forward for forward in step.forwards if forward.loader_pass == first.number]
        if forwards:
            sample_count = sum(len(forward.sample_hashes) for forward in forwards)
            return sample_count == 0 or sample_count * run.world_size != first.batch_size
    return False


def is_repeated_augmentation(run: Run, epoch: tuple[LoaderPass, ...]) -> bool:
    """Detect DeiT's sampler, which gives a sample to adjacent ranks to augment differently."""
    indices_by_rank = [
        loader_pass.indices for loader_pass in epoch if loader_pass.indices is not None
    ]
    if not run.ranks[0].events_of(RandomFetch) or len(set(map(len, indices_by_rank))) > 1:
        return False
    interleaved = np.stack(indices_by_rank, axis=1).reshape(-1)
    are_equal = any(np.array_equal(one, other) for one, other in combinations(indices_by_rank, 2))
    # With as many repeats as ranks, all get the same indices although the sampler uses the rank.
    uses_rank = all(
        each.sampler_holds_rank and (each.reads_part or not each.has_all_indices) for each in epoch
    )
    return bool(np.mean(interleaved[1:] == interleaved[:-1]) > 0.4 and (uses_rank or not are_equal))


def find_overlap(epoch: tuple[LoaderPass, ...]) -> Finding | None:
    indices_by_rank = [
        loader_pass.indices for loader_pass in epoch if loader_pass.indices is not None
    ]
    location, batch_size = epoch[0].created_at, epoch[0].batch_size or 1
    pairs = list(combinations(range(len(indices_by_rank)), 2))
    for one, other in pairs:
        are_equal = np.array_equal(indices_by_rank[one], indices_by_rank[other])
        if are_equal and len(indices_by_rank[one]) > 1:
            evidence = f"Ranks {one} and {other} got the same {batch_size:,} samples in step 1"
            return Finding(
                FAULT, location, f"{evidence}, and the same batches for the whole epoch.", FIX
            )

    if any(len(np.unique(indices)) < len(indices) for indices in indices_by_rank):
        return None  # The sampler draws with replacement.
    total = sum(map(len, indices_by_rank))
    repeats = total - len(np.unique(np.concatenate(indices_by_rank)))
    padding = len(indices_by_rank) * batch_size
    if repeats <= padding or repeats < MIN_OVERLAP_FRACTION * total:
        return None
    overlaps = {
        (one, other): len(np.intersect1d(indices_by_rank[one], indices_by_rank[other]))
        for one, other in pairs
    }
    (one, other), shared = max(overlaps.items(), key=lambda item: item[1])
    part = "" if epoch[0].has_all_indices else "the first "
    evidence = (
        f"In one epoch, {shared:,} of {part}{len(indices_by_rank[one]):,} samples given to rank "
        f"{one} were also given to rank {other}."
    )
    return Finding(FAULT, location, evidence, FIX)


def check_contents(run: Run) -> Verdict:
    """Compare hashes of the samples that went into the model."""
    steps = [step for step in run.steps if all(sample_hashes_of(rank_step) for rank_step in step)]
    if not steps:
        return NotChecked("no input tensor of a trained model was seen")
    if len({sample for step in steps for sample in sample_hashes_of(step[0])}) == 1:
        return NotChecked("all samples are identical")
    if verdict := find_same_batches(run, steps) or find_overlap_in_loop(run, steps):
        if isinstance(verdict, Finding) and run.epochs:
            verdict.location = run.epochs[0][0].created_at
        return verdict
    dataset_is_random = any(rank.events_of(RandomFetch) for rank in run.ranks)
    loop_is_random = any(step[0].draws for step in steps)
    if dataset_is_random or loop_is_random:
        return NotChecked(
            "the batches differ, but random augmentation could be hiding duplicate samples"
        )
    return Passed()


def sample_hashes_of(step: Step) -> list[int]:
    return [sample for forward in step.forwards for sample in forward.sample_hashes]


def find_same_batches(run: Run, steps: list[tuple[Step, ...]]) -> Finding | None:
    for one, other in combinations(range(run.world_size), 2):
        same = [step for step in steps if is_same_batch(step[one], step[other])]
        if len(same) > len(steps) / 2:
            first: ForwardPass = same[0][one].forwards[0]
            evidence = (
                f"Ranks {one} and {other} got the same {len(first.sample_hashes):,} samples in "
                f"step {run.steps.index(same[0]) + 1}, and the same batch in {len(same)} of "
                f"{len(steps)} steps."
            )
            return Finding(FAULT, first.location, evidence, FIX_WITHOUT_SAMPLER)
    return None


def is_same_batch(one: Step, other: Step) -> bool:
    if sample_hashes_of(one) != sample_hashes_of(other):
        return False
    # Equal inputs can be correct: in a graph network, every rank may run the whole graph and
    # compute the loss on its own nodes. The local gradients then differ.
    uses_rng = any(forward.rng_hash for forward in one.forwards)
    if uses_rng or one.local_grads is None or other.local_grads is None or one.names != other.names:
        return True
    has_same_weights = np.array_equal(one.weights, other.weights)
    return not has_same_weights or bool(
        np.allclose(one.local_grads, other.local_grads, rtol=1e-3, equal_nan=True)
    )


def find_overlap_in_loop(run: Run, steps: list[tuple[Step, ...]]) -> Verdict | None:
    """Detect ranks that each shuffle the whole dataset with a different seed."""
    loops: dict[LoopRun | None, list[tuple[Step, ...]]] = defaultdict(list)
    for step in steps:
        loops[step[0].loop_run].append(step)
    for loop in loops.values():
        seen = [
            [sample for rank_step in rank_steps for sample in sample_hashes_of(rank_step)]
            for rank_steps in zip(*loop)
        ]
        if any(len(set(samples)) < len(samples) for samples in seen):
            continue  # The dataset contains duplicates, or is sampled with replacement.
        total = sum(map(len, seen))
        repeats = total - len(set().union(*seen))
        padding = len(seen) * len(sample_hashes_of(loop[0][0]))
        if repeats >= max(MIN_OVERLAP_SAMPLES, MIN_OVERLAP_FRACTION * total, padding + 1):
            if not is_epoch(run, loop[0][0]):
                return NotChecked(
                    "each rank draws from all the data in its own order, which may be intended "
                    "because no end of an epoch was seen"
                )
            evidence = (
                f"In one epoch, {repeats:,} of {total:,} samples were also given to another rank."
            )
            return Finding(FAULT, loop[0][0].forwards[0].location, evidence, FIX_WITHOUT_SAMPLER)
    return None


def is_epoch(run: Run, step: Step) -> bool:
    """Whether rank 0 took this step in a pass over the data, and not in an endless stream."""
    rank = run.ranks[0]
    loops = [
        loop
        for loop in rank.events_of(LoopEnded)
        if step.loop_run and loop.loop_run.location == step.loop_run.location
    ]
    for loader_pass in rank.events_of(LoaderPass):
        if loader_pass.number == step.forwards[0].loader_pass:
            end = end_of_pass(rank, loader_pass)
            was_counted = any(
                loop.length and loop.loop_run.location == loader_pass.location for loop in loops
            )
            return bool(loader_pass.length or was_counted or (end and end.reached_end))
    # Without a loader, a loop that runs only once may just count steps.
    return len(loops) > 1 and loops[0].length is not None
