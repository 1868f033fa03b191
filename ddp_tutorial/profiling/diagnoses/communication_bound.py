"""The all-reduce is not hidden behind the backward pass."""

from ddp_tutorial.profiling.diagnoses.finding import Finding, format_duration
from ddp_tutorial.profiling.measurements import BACKWARD, BETWEEN, FORWARD, WAITING
from ddp_tutorial.profiling.timings import Timings


def diagnose(timings: Timings) -> Finding | None:
    waits = timings.seconds(WAITING)
    # The last rank to arrive waits for no other rank, so its wait is the communication itself.
    seconds = float(waits.min(axis=0).mean())
    rank = int(waits.mean(axis=1).argmin())
    location = timings.location(rank, WAITING)
    evidence = (
        f"Even the last rank to arrive waits {format_duration(seconds)} a step for collectives, "
        "most of it at this line."
    )
    # Under Lightning or the Trainer one line has all the collectives, so it cannot tell them apart.
    in_forward = timings.counts("forward_wait_seconds")
    elsewhere = timings.counts("other_wait_seconds")
    parts = {FORWARD: in_forward, BETWEEN: elsewhere, BACKWARD: waits - in_forward - elsewhere}
    phase = max(parts, key=lambda each: parts[each].min(axis=0).mean())
    seconds -= sum(parts[other].min(axis=0).mean() for other in parts if other != phase)
    all_reduces = round(timings.counts("all_reduces")[rank].mean())
    if phase == BACKWARD and all_reduces > 1:
        evidence += f" DDP all-reduces the gradients {all_reduces} times for each optimizer step."
        fix = "Run all but the last micro-batch under `with model.no_sync():`."
        return Finding(location, evidence, fix, seconds * (all_reduces - 1) / all_reduces)
    if phase == FORWARD:
        fix = (
            "The wait is in the forward pass, where DDP broadcasts buffers, SyncBatchNorm and FSDP "
            "gather, and a metric may sync. Raise the batch size, or drop what you do not need: "
            "if the buffers never change, pass broadcast_buffers=False."
        )
        return Finding(location, evidence, fix, seconds)
    if phase == BETWEEN:
        fix = (
            "Call this collective less often, or on one large tensor instead of many small ones. "
            "If it averages gradients, let DDP overlap it with the backward pass."
        )
        return Finding(location, evidence, fix, seconds)
    evidence += " The backward pass is too short to hide the all-reduce of the gradients."
    fix = (
        "Compute more for each all-reduce: raise the batch size, or accumulate gradients under "
        "no_sync()."
    )
    if timings.ranks[rank].device != "cpu":
        fix += " DDP's bf16_compress_hook halves what is sent."
    if len({each.host for each in timings.ranks}) > 1:
        fix += " Launch `ddp-tutorial doctor` in the same job to see which network is used."
    return Finding(location, evidence, fix, seconds)
