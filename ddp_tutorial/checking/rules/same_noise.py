"""Ranks draw the same random numbers for dropout or augmentation."""

from collections import Counter
from collections.abc import Hashable, Sequence

from ddp_tutorial.checking.events import RandomFetch, Step
from ddp_tutorial.checking.rules import same_data
from ddp_tutorial.checking.run import Run
from ddp_tutorial.checking.verdicts import WARNING, Finding, NotChecked, Passed, Verdict
from ddp_tutorial.instrumenting.wording import Location, capitalize_first, format_ranks

LESSON = "04"
SEED_FUNCTIONS = {
    "torch": "torch.manual_seed",
    "numpy": "numpy.random.seed",
    "random": "random.seed",
}


def check(run: Run) -> Verdict:
    if run.noted("subgroups"):
        return NotChecked("the script uses subgroups, whose ranks may need the same random numbers")
    verdicts = [check_model(run), check_dataset(run), check_training_loop(run)]
    for verdict in verdicts:
        if isinstance(verdict, Finding):
            if same_data.check_indices(run) is None and isinstance(same_data.check(run), Finding):
                return NotChecked("fix same-data first")  # One shared seed may cause both.
            return verdict
    return (
        Passed()
        if any(verdicts)
        else NotChecked("no dropout or random augmentation was seen in training")
    )


def ranks_with_same_value(values: Sequence[Hashable]) -> tuple[int, ...]:
    """Return the ranks that share the most common value, if there are at least two."""
    value, count = Counter(values).most_common(1)[0]
    if count == 1:
        return ()
    return tuple(rank for rank, rank_value in enumerate(values) if rank_value == value)


def make_finding(
    run: Run, ranks: tuple[int, ...], location: Location, what: str, library: str
) -> Finding:
    who = "All ranks" if len(ranks) == run.world_size else capitalize_first(format_ranks(ranks))
    fix = (
        f"After building the model and splitting the data, call {SEED_FUNCTIONS[library]}(seed + "
        "rank) with the global rank. Keep the sampler's seed the same on all ranks."
    )
    return Finding(WARNING, location, f"{who} drew the same {what}.", fix)


def check_model(run: Run) -> Verdict | None:
    random_steps = [step for step in run.steps if all(map(rng_hashes_of, step))]
    if not random_steps:
        return None
    # Look only at the first steps. Later, one rank's RNG may differ by luck, because that rank drew
    # numbers for something else.
    groups = [
        ranks_with_same_value([rng_hashes_of(rank_step) for rank_step in step])
        for step in random_steps[:2]
    ]
    if not all(groups):
        return Passed()
    location = next(forward.location for forward in random_steps[0][0].forwards if forward.rng_hash)
    return make_finding(
        run,
        groups[0],
        location,
        "dropout masks or other random numbers in this forward pass",
        "torch",
    )


def rng_hashes_of(step: Step) -> tuple[int, ...]:
    return tuple(forward.rng_hash for forward in step.forwards if forward.rng_hash)


def check_dataset(run: Run) -> Verdict | None:
    # Skip streams, which may need the same shuffle on all ranks in order to split the data.
    if not run.epochs or run.epochs[0][0].indices is None:
        return None
    hashes_by_rank = []
    for rank, loader_pass in zip(run.ranks, run.epochs[0]):
        fetches = [
            fetch for fetch in rank.events_of(RandomFetch) if fetch.dataset == loader_pass.dataset
        ]
        if not fetches:
            return None
        hashes_by_rank.append(fetches[0].rng_hashes)
    for library in hashes_by_rank[0]:
        values = [hashes.get(library, rank) for rank, hashes in enumerate(hashes_by_rank)]
        if ranks := ranks_with_same_value(values):
            what = "random augmentation for this loader's first batch"
            return make_finding(run, ranks, run.epochs[0][0].created_at, what, library)
    return Passed()


def check_training_loop(run: Run) -> Verdict | None:
    """Compare random tensors that have one row per sample of the local batch.

    A tensor of any other size may be drawn identically on purpose, and then sliced by rank.
    """
    steps_with_draws, same = 0, []
    for step in run.steps:
        batch_sizes = {len(forward.sample_hashes) for forward in step[0].forwards}
        draws = [draw for draw in step[0].draws if draw.rows in batch_sizes]
        steps_with_draws += bool(draws)
        for draw in draws:
            ranks = tuple(rank for rank, rank_step in enumerate(step) if draw in rank_step.draws)
            if len(ranks) > 1:
                same.append((ranks, draw.location))
                break
    if steps_with_draws < max(2, len(run.steps) / 4):
        return None
    if len(same) <= steps_with_draws / 2:
        return Passed()
    ranks, location = same[0]
    return make_finding(
        run, ranks, location, f"random numbers at this line in {len(same)} steps", "torch"
    )
