"""The other ranks wait for one."""

from ddp_tutorial.instrumenting.wording import capitalize_first, format_ranks
from ddp_tutorial.profiling.diagnoses.finding import Finding, format_duration
from ddp_tutorial.profiling.measurements import BACKWARD, BETWEEN, DATA, FORWARD, OPTIMIZER
from ddp_tutorial.profiling.timings import Timings

MAX_NAMED_RANKS = 8
ACTIVITIES = {
    DATA: "waiting for data",
    FORWARD: "in the forward pass",
    BACKWARD: "in the backward pass",
    OPTIMIZER: "in the optimizer",
    BETWEEN: "between steps",
}
SAME_WORK = (
    "Give every rank the same amount of work. If it has that, see whether other programs share "
    "its cores or its GPU, and try another node."
)
FIXES = {
    DATA: (
        "Raise num_workers, so that loading keeps up on every rank. See whether this rank's "
        "samples are costlier, or its node's storage or cores slower."
    ),
    BETWEEN: "Remove the work that only this rank does, or share it among all the ranks.",
}


def diagnose(timings: Timings) -> Finding | None:
    phase, slow = timings.slow_phase, timings.stragglers
    if phase is None:
        return diagnose_uneven_batches(timings)
    if timings.is_rank_0_doing_chores:
        return None
    own = timings.own_seconds.mean(axis=1)
    saving = own[slow[0]] - own[timings.typical_ranks].max()
    hosts = ", ".join(dict.fromkeys(timings.ranks[rank].host for rank in slow))
    has_many_hosts = len({rank.host for rank in timings.ranks}) > 1
    who = format_ranks(slow) if len(slow) <= MAX_NAMED_RANKS else f"{len(slow)} ranks"
    evidence = (
        f"The others wait for {who}{f' on {hosts}' if has_many_hosts else ''}. "
        f"{capitalize_first(format_ranks(slow[:1]))} spends "
        f"{format_duration(timings.excess_seconds(phase))} more than they do {ACTIVITIES[phase]}, "
        "in each step."
    )
    return Finding(timings.location(slow[0], phase), evidence, FIXES.get(phase, SAME_WORK), saving)


def diagnose_uneven_batches(timings: Timings) -> Finding | None:
    """No rank is slow on average, but in each step the one with the largest batch is."""
    sizes = timings.counts("input_elements")
    if not (sizes.max(axis=0) > 1.2 * sizes.min(axis=0)).mean() > 0.5:
        return None
    compute = timings.seconds(FORWARD, BACKWARD)
    saving = compute.max(axis=0).mean() - compute.mean()
    evidence = (
        "The ranks' batches differ in size, so a different rank is the slowest in each step. Its "
        f"forward and backward passes take {format_duration(saving)} longer than the average."
    )
    fix = "Batch samples of similar length in the same step, or pack them to a fixed length."
    return Finding(timings.location(0, FORWARD), evidence, fix, saving)
