"""The loop waits for its data."""

from ddp_tutorial.instrumenting.wording import Location, pluralize
from ddp_tutorial.profiling.diagnoses.finding import Finding, format_duration
from ddp_tutorial.profiling.measurements import DATA, Loader
from ddp_tutorial.profiling.timings import Timings


def diagnose(timings: Timings) -> Finding | None:
    waits = timings.seconds(DATA).mean(axis=1)
    ranks = list(range(len(waits)))
    saving = timings.saving_without(DATA)
    if timings.slow_phase == DATA:  # The straggler's finding covers its excess.
        ranks = timings.typical_ranks
        saving = min(saving, waits[ranks].mean())
    rank = max(ranks, key=lambda each: waits[each])
    wait = format_duration(waits[ranks].mean())
    loader = timings.ranks[rank].loader
    if loader is None or timings.counts("loader_seconds")[rank].mean() < waits[rank] / 2:
        return Finding(
            timings.location(rank, DATA),
            f"The loop spends {wait} of each step preparing its batch, while the model is idle.",
            "Move this work into a Dataset, and load it with a DataLoader that has num_workers "
            "above 0, so that it overlaps with training. On a GPU, pin the batch and copy it with "
            "non_blocking=True. If `fit` runs the loop, only pass it num_workers.",
            saving,
        )
    evidence = (
        f"The loop waits {wait} in each step for this DataLoader, which has "
        f"{pluralize(loader.workers, 'worker')}."
    )
    is_restarting = timings.counts("epoch_start_seconds")[rank].mean() > waits[rank] / 2
    if is_restarting and loader.workers and not loader.is_persistent:
        evidence += " Most of that is at the start of each epoch, when it starts them again."
        fix = "Pass persistent_workers=True."
    else:
        fix = advice_on_workers(loader, timings.cores_per_rank(rank))
    return Finding(Location(loader.file, loader.line), evidence, fix, saving)


def advice_on_workers(loader: Loader, cores: int) -> str:
    if loader.workers == 0:
        return (
            "Pass num_workers above 0 and persistent_workers=True, so that batches are loaded "
            f"while the model trains. Each rank has {pluralize(cores, 'core')} here."
        )
    if loader.workers < cores - 1:
        return f"Raise num_workers. Each rank has {pluralize(cores, 'core')} here."
    return (
        f"Each rank has only {pluralize(cores, 'core')} here, so more workers help only if they "
        "wait for storage. Otherwise ask for more cores, or make a sample cheaper, for example by "
        "resizing or tokenizing it ahead of time."
    )
