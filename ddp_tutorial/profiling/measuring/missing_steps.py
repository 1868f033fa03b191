"""Recognizes early that a script will never take an optimizer step."""

import time
from collections.abc import Callable
from typing import Any

from torch.optim import Optimizer

from ddp_tutorial.instrumenting.patching import Function, intercept

MAX_BACKWARD_PASSES = 2000  # More than anybody accumulates.
MAX_BACKWARD_PASSES_WITHOUT_OPTIMIZER = 20  # A search for the largest batch size makes a few.
MAX_DISCARDED_GRADIENTS = 50  # GradScaler skips up to 16 steps while it finds its scale.
MAX_FORWARD_PASSES_WITHOUT_OPTIMIZER = 100
TIMEOUT_FRACTION_WITHOUT_OPTIMIZER = 1 / 15  # That is 20 s by default.
NO_STEP = (
    "The script took no optimizer step. A profile measures from one call of a torch.optim "
    "optimizer's step() to the next"
)


class MissingSteps:
    """Counts what has happened before the first step."""

    def __init__(
        self, has_stepped: Callable[[], bool], fail: Callable[[str], None], timeout: float
    ) -> None:
        self.has_stepped, self.fail = has_stepped, fail
        self.max_seconds_without_optimizer = timeout * TIMEOUT_FRACTION_WITHOUT_OPTIMIZER
        self.has_optimizer = False
        self.forward_passes = 0
        self.first_forward_time = 0.0
        self.backward_passes = 0
        self.has_gradients = False
        self.discarded_gradients = 0

        @intercept(Optimizer, "__init__")
        def create_optimizer(original: Function, *args: Any, **kwargs: Any) -> None:
            self.has_optimizer = True
            original(*args, **kwargs)

    def give_up(self, observation: str) -> None:
        if not self.has_stepped():
            self.fail(f"{NO_STEP}, and this script {observation}.")

    def count_forward(self) -> None:
        self.forward_passes += 1
        self.first_forward_time = self.first_forward_time or time.monotonic()
        if (
            not self.has_optimizer
            and self.forward_passes >= MAX_FORWARD_PASSES_WITHOUT_OPTIMIZER
            and time.monotonic() - self.first_forward_time > self.max_seconds_without_optimizer
        ):
            self.give_up(
                f"ran {self.forward_passes:,} forward passes without creating one. If it trains "
                "later, raise --timeout"
            )

    def count_backward(self) -> None:
        self.backward_passes += 1
        self.has_gradients = True
        if self.backward_passes == MAX_BACKWARD_PASSES:
            self.give_up(f"ran {self.backward_passes:,} backward passes without one")
        if self.backward_passes == MAX_BACKWARD_PASSES_WITHOUT_OPTIMIZER and not self.has_optimizer:
            self.give_up(f"ran {self.backward_passes} backward passes without creating one")

    def count_zero_grad(self) -> None:
        self.discarded_gradients += self.has_gradients
        self.has_gradients = False
        if self.discarded_gradients == MAX_DISCARDED_GRADIENTS:
            self.give_up(f"called zero_grad() on {self.discarded_gradients} unused gradients")
