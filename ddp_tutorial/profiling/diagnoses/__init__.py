"""One diagnosis a file. Each has `diagnose(timings)`, which returns a Finding or None."""

from ddp_tutorial.profiling.diagnoses import (
    between_steps,
    communication_bound,
    fp32,
    host_sync,
    input_bound,
    straggler,
)
from ddp_tutorial.profiling.diagnoses.finding import Finding
from ddp_tutorial.profiling.timings import Timings

DIAGNOSES = {
    "input-bound": input_bound.diagnose,
    "straggler": straggler.diagnose,
    "communication-bound": communication_bound.diagnose,
    "between-steps": between_steps.diagnose,
    "host-sync": host_sync.diagnose,
    "fp32": fp32.diagnose,
}


def diagnose_all(timings: Timings) -> list[tuple[str, Finding]]:
    """Return the findings that are worth fixing, with their names, the largest gain first."""
    found = [
        (name, finding)
        for name, diagnose in DIAGNOSES.items()
        if (finding := diagnose(timings)) and finding.seconds >= timings.min_seconds
    ]
    return sorted(found, key=lambda pair: -pair[1].seconds)
