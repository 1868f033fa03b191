"""Logging, saving, evaluating or other work outside the step dominates."""

from ddp_tutorial.instrumenting.wording import format_location
from ddp_tutorial.profiling.diagnoses.finding import Finding, format_duration
from ddp_tutorial.profiling.measurements import BETWEEN
from ddp_tutorial.profiling.timings import Timings

FIX = (
    "Log, save and evaluate less often, or in a background thread. Keep per-step statistics in "
    "tensors, and read them only when you log."
)


def diagnose(timings: Timings) -> Finding | None:
    means = timings.seconds(BETWEEN).mean(axis=1)
    ranks = list(range(len(means)))
    saving = timings.saving_without(BETWEEN)
    if timings.slow_phase == BETWEEN and not timings.is_rank_0_doing_chores:
        ranks = timings.typical_ranks  # The straggler's finding covers its excess.
        saving = min(saving, means[ranks].mean())
    rank = max(ranks, key=lambda each: means[each])
    who = "Rank 0" if timings.is_rank_0_doing_chores else "The loop"
    evidence = f"{who} spends {format_duration(means[rank])} a step on work outside the step"
    evidence += ", while the others wait." if timings.is_rank_0_doing_chores else "."

    measurement = timings.ranks[rank]
    lines = [line for line in measurement.hot_lines if line.phase == BETWEEN]
    if not lines:
        return Finding(None, evidence, FIX, saving)
    evidence += f" This line takes {format_duration(lines[0].seconds)} of that"
    if lines[0].steps <= len(measurement.steps) / 2:
        evidence += f", and ran in {lines[0].steps} of the {len(measurement.steps)} steps"
    if len(lines) > 1 and lines[1].seconds >= timings.min_seconds:
        second = lines[1]
        evidence += f"; {format_location(second.location)} takes {format_duration(second.seconds)}"
    evidence += "."
    if lines[0].steps == 1:
        evidence += " If it is rarer than that in a full run, it costs less: raise --steps to see."
    return Finding(lines[0].location, evidence, FIX, saving)
