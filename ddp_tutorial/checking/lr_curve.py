"""A schedule's learning rate as a function of the scheduler's steps, and where its decay ends."""

import math
from bisect import bisect_right
from dataclasses import dataclass
from functools import cached_property

# Only an exponential decay gets this close to zero. It has no end, although it underflows.
UNDERFLOW = 1e-60


@dataclass(frozen=True)
class Horizon:
    """The step at which a decay is complete."""

    step: int
    floor: float  # As a fraction of the peak rate.
    is_gradual: bool  # False if the rate falls in a few drops.
    rebounds: bool  # True if it is a cosine that is followed past its minimum, and so rises again.


@dataclass
class Curve:
    """The rate after some numbers of steps: all the small numbers, and a sample of the large."""

    rates: dict[int, float]

    @cached_property
    def steps(self) -> list[int]:
        return sorted(self.rates)

    def at(self, step: float) -> float:
        return self.rates[self.steps[bisect_right(self.steps, step) - 1]]

    def peak(self, end: float) -> float:
        return max(rate for step, rate in self.rates.items() if step < end)

    def stays_below_from(self, fraction: float, end: float) -> int | None:
        """Return the step from which the rate is at most this fraction of its peak, until `end`."""
        steps = [step for step in self.steps if step < end]
        peak = self.peak(end)
        first = None
        for step in reversed(steps):
            if peak <= 0 or self.rates[step] > fraction * peak:
                break
            first = step
        return first

    def horizon(self) -> Horizon | None:
        """Return None if the rate never decays, decays for ever, or restarts."""
        rates = [max(self.rates[step], 0) for step in self.steps]
        falls = [i for i in range(1, len(rates)) if rates[i] < rates[i - 1]]
        if not falls:
            return None
        top = falls[0] - 1
        rise = next((i for i in range(top + 1, len(rates)) if rates[i] > rates[i - 1]), None)
        falls = [i for i in falls if rise is None or i < rise]
        bottom = falls[-1]
        peak, floor = rates[top], rates[bottom]
        end = self.steps[bottom]
        if rise is None:
            is_endless = any(0 < rate < UNDERFLOW for rate in rates) or 2 * end > self.steps[-1]
            if is_endless:
                return None
        elif not self.is_cosine_past(self.steps[top], end):
            return None
        is_gradual = len(falls) >= 4 and len(falls) > (bottom - top) / 2
        return Horizon(end, floor / peak, is_gradual, rebounds=rise is not None)

    def is_cosine_past(self, start: int, end: int) -> bool:
        """Whether the rate climbs back from `end` along the cosine that fell from `start`."""
        length = end - start
        peak, floor = self.rates[start], self.rates[end]
        for distance in (math.ceil(length / 4), math.ceil(length / 2)):
            expected = (1 - math.cos(math.pi * distance / length)) / 2
            if abs((self.at(end + distance) - floor) / (peak - floor) - expected) > 0.04:
                return False
        return length >= 2
