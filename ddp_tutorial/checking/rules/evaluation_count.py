"""A distributed evaluation counts some samples twice."""

from itertools import dropwhile, takewhile

import numpy as np

from ddp_tutorial.checking.events import Collective, LoaderPass, RandomFetch, ReducedValues, Step
from ddp_tutorial.checking.run import Run, end_of_pass, splits_different_subsets
from ddp_tutorial.checking.verdicts import WARNING, Finding, NotChecked, Passed, Verdict

LESSON = "04"
FIX = (
    "Give the evaluation loader sampler=range(rank, len(dataset), world_size), which adds no "
    "padding. Evaluate with the unwrapped model, then all-reduce the sums and the sample count."
)


def check(run: Run) -> Verdict:
    verdict: Verdict = NotChecked("no evaluation was split across the ranks by a DataLoader")
    unchecked_stream = None
    for loader_passes in run.evaluations:
        if loader_passes[0].length is None and loader_passes[0].indices is None:
            verdict = check_stream(run, loader_passes)
            if isinstance(verdict, NotChecked):
                unchecked_stream = verdict
            continue
        indices_by_rank = [
            loader_pass.indices for loader_pass in loader_passes if loader_pass.indices is not None
        ]
        fingerprints = {loader_pass.fingerprint for loader_pass in loader_passes} - {None}
        is_same_dataset = len(fingerprints) == 1
        has_all_indices = all(loader_pass.has_all_indices for loader_pass in loader_passes)
        if len(indices_by_rank) < run.world_size or not is_same_dataset or not has_all_indices:
            continue
        evaluated = sum(map(len, indices_by_rank))
        dataset_size = len(np.unique(np.concatenate(indices_by_rank)))
        if any(len(np.unique(indices)) == dataset_size for indices in indices_by_rank):
            continue  # The evaluation is not split: one rank evaluates the whole dataset.
        if evaluated == dataset_size:
            verdict = Passed()
            continue
        if splits_different_subsets(loader_passes):
            return NotChecked("the ranks evaluate different splits of the dataset")
        padded = f"{evaluated:,} samples in total, but the dataset has {dataset_size:,}"
        if not may_drop_duplicates(run, loader_passes[0], dataset_size):
            evidence = f"The ranks evaluate {padded}: the sampler pads it with duplicates."
            return Finding(WARNING, loader_passes[0].created_at, evidence, FIX)
        return NotChecked(f"the ranks evaluate {padded}; the script may drop the duplicates later")
    return unchecked_stream or verdict


def check_stream(run: Run, loader_passes: tuple[LoaderPass, ...]) -> Verdict:
    """Compare the samples' contents. Equal ones prove nothing, as the data may hold duplicates."""
    hashes = []
    for rank, loader_pass in zip(run.ranks, loader_passes):
        end = end_of_pass(rank, loader_pass)
        if end is None or end.sample_hashes is None:
            return NotChecked("the evaluation reads a stream, and not all of it was seen")
        if any(fetch.dataset == loader_pass.dataset for fetch in rank.events_of(RandomFetch)):
            return NotChecked("random numbers in the evaluation's stream could hide duplicates")
        hashes += end.sample_hashes
    if len(set(hashes)) < len(hashes):
        return NotChecked("the evaluation reads a stream, in which some samples are equal")
    return Passed()


def may_drop_duplicates(run: Run, loader_pass: LoaderPass, dataset_size: int) -> bool:
    """Whether the script gathers its results, or all-reduces to the true sample count."""
    later_events = dropwhile(lambda event: event is not loader_pass, run.ranks[0].events)
    for event in takewhile(
        lambda event: event is loader_pass or not isinstance(event, LoaderPass | Step), later_events
    ):
        if isinstance(event, Collective) and "gather" in event.name:
            return True
        if isinstance(event, ReducedValues) and dataset_size in event.values:
            return not any(value > dataset_size and value % 1 == 0 for value in event.values)
    return False
