"""What a diagnosis returns."""

from dataclasses import dataclass

from ddp_tutorial.instrumenting.wording import Location


@dataclass
class Finding:
    location: Location | None
    evidence: str
    fix: str
    seconds: float  # The most that the fix could take off a step.


def format_duration(seconds: float) -> str:
    if seconds >= 1:
        return f"{seconds:.2f} s"
    return f"{seconds * 1000:.0f} ms" if seconds >= 0.01 else f"{seconds * 1000:.1f} ms"
