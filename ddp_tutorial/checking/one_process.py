"""The experiment that runs a script in one process, on the weights and batches of several ranks."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from ddp_tutorial.checking.events import FirstStep, StoredBatch
from ddp_tutorial.checking.experiments import record_run
from ddp_tutorial.checking.plan import Plan, Replay
from ddp_tutorial.checking.run import Run
from ddp_tutorial.instrumenting.wording import Location


@contextmanager
def record_one_process(plan: Plan, replay: Replay) -> Iterator[Run]:
    with record_run(replace(plan, nodes=1, nproc_per_node=1, replay=replay)) as run:
        yield run


def replay_of(ranks: Sequence[FirstStep]) -> Replay:
    """Join each batch that all ranks loaded. One process does what rank 0 did, in its order."""
    by_rank = [batches_by_position(rank) for rank in ranks]
    numbers = {key: number for number, key in enumerate(pass_keys(ranks[0]))}
    batches = {}
    for key, index in by_rank[0]:
        parts = [stored[key, index] for stored in by_rank if (key, index) in stored]
        if len(parts) == len(ranks) and len({part.is_collated for part in parts}) == 1:
            batches[numbers[key], index] = parts
    return Replay(ranks[0].weights, batches)


def pass_keys(rank: FirstStep) -> Iterator[tuple[Location, int]]:
    """Keys that the ranks share, even if only some of them have read another loader."""
    counts: Counter[Location] = Counter()
    for stored_pass in rank.passes:
        counts[stored_pass.location] += 1
        yield stored_pass.location, counts[stored_pass.location]


def batches_by_position(rank: FirstStep) -> dict[tuple[tuple[Location, int], int], StoredBatch]:
    return {
        (key, index): batch
        for key, stored_pass in zip(pass_keys(rank), rank.passes)
        for index, batch in enumerate(stored_pass.batches)
        if batch
    }
