"""On a GPU, a line makes the host wait for the device in each step."""

from ddp_tutorial.instrumenting.wording import format_location
from ddp_tutorial.profiling.diagnoses.finding import Finding, format_duration
from ddp_tutorial.profiling.measurements import WAITING
from ddp_tutorial.profiling.timings import Timings

MAX_OTHER_LINES = 3


def diagnose(timings: Timings) -> Finding | None:
    rank = int(timings.own_seconds.mean(axis=1).argmax())
    syncs, work = timings.ranks[rank].host_syncs, timings.ranks[rank].gpu_work
    if not syncs or work is None:
        return None
    blocked = sum(line.seconds for line in syncs)
    idle = timings.step_seconds - work.kernel_seconds - timings.seconds(WAITING)[rank].mean()
    evidence = (
        "This line makes the host wait for the GPU in every step. The GPU then has no work queued, "
        f"and is idle for {format_duration(max(0.0, idle))} of the step."
    )
    if others := [format_location(line.location) for line in syncs[1 : 1 + MAX_OTHER_LINES]]:
        evidence += f" The host also waits at {', '.join(others)}."
    fix = (
        "Keep values on the GPU, and call .item(), .cpu() or print only when you log. Copy batches "
        "from pinned memory with non_blocking=True."
    )
    # A host that never waited could queue work only during the time that it now spends blocked.
    return Finding(syncs[0].location, evidence, fix, min(blocked, idle))
