"""Records when each learning-rate scheduler is stepped, and forecasts its rates."""

import os
import signal
import warnings
from bisect import bisect_right
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch.distributed as dist
from torch.optim import lr_scheduler
from torch.optim.lr_scheduler import LambdaLR, LRScheduler, OneCycleLR, SequentialLR
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.weak import WeakIdKeyDictionary

from ddp_tutorial.checking.events import LoopRun, Schedule, ScheduleForecast, ScheduleTick
from ddp_tutorial.checking.lr_curve import Curve
from ddp_tutorial.checking.recording.recorder import Recorder
from ddp_tutorial.checking.recording.run_limits import is_under_comparison, read_exits, trainer_plan
from ddp_tutorial.instrumenting.patching import Function, intercept, set_attributes

MAX_SCHEDULERS, MAX_TICKS = 4, 10_000
# How far ahead to look, if the rate at any step can be computed, and if it takes stepping.
MAX_COMPUTED_STEP, MAX_STEPPED_STEP = 10**8, 50_000
SAMPLE_SPACING = 400  # Sampled steps are 1/400 apart, so all of the first 800 are sampled.
FORECAST_TIMEOUT = 60


class SchedulerHooks:
    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self.depth = 0  # A scheduler steps itself when it is built, and may step other schedulers.
        self.loops_at_creation = WeakIdKeyDictionary()
        self.numbers = WeakIdKeyDictionary()
        self.scheduler_count = self.tick_count = 0
        # For each optimizer that has a scheduler, the count of backward passes at its last step.
        self.backwards: dict[int, int] = {}
        self.patch(LRScheduler)
        register_optimizer_step_post_hook(self.after_optimizer_step)

        def patch_subclass(cls: Any, /, **kwargs: Any) -> None:
            super(LRScheduler, cls).__init_subclass__(**kwargs)  # type: ignore[misc]
            self.patch(cls)

        set_attributes(LRScheduler, __init_subclass__=classmethod(patch_subclass))

    def patch(self, cls: type) -> None:
        for name, wrapper in (("__init__", self.build), ("step", self.step)):
            if name in vars(cls):
                intercept(cls, name)(wrapper)
        subclasses: list[type] = cls.__subclasses__()
        for subclass in subclasses:
            self.patch(subclass)

    @property
    def is_recording(self) -> bool:
        return not self.depth and dist.is_initialized() and dist.get_rank() == 0

    def call_nested(self, original: Function, /, *args: Any, **kwargs: Any) -> Any:
        self.depth += 1
        try:
            return original(*args, **kwargs)
        finally:
            self.depth -= 1

    def build(self, original: Function, scheduler: Any, /, *args: Any, **kwargs: Any) -> None:
        self.call_nested(original, scheduler, *args, **kwargs)
        if key := optimizer_key(getattr(scheduler, "optimizer", None)):
            self.loops_at_creation[scheduler] = set(self.recorder.iterations)
            self.backwards.setdefault(key, self.recorder.counts.backwards)

    def step(self, original: Function, scheduler: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self.is_recording and scheduler in self.loops_at_creation:
            if scheduler not in self.numbers and self.scheduler_count < MAX_SCHEDULERS:
                has_argument = any(value is not None for value in (*args, *kwargs.values()))
                self.describe(scheduler, self.loops_at_creation[scheduler], has_argument)
            if scheduler in self.numbers:
                self.tick(scheduler.optimizer, self.numbers[scheduler])
        return self.call_nested(original, scheduler, *args, **kwargs)

    def after_optimizer_step(self, optimizer: Any, *call: object) -> None:
        key, backwards = optimizer_key(optimizer), self.recorder.counts.backwards
        # Without a new backward pass, this is a wrapper around the optimizer that has just stepped.
        if self.backwards.get(key, backwards) < backwards and self.is_recording:
            self.backwards[key] = backwards
            self.tick(optimizer, None)

    def tick(self, optimizer: Any, scheduler: int | None) -> None:
        recorder = self.recorder
        self.tick_count += 1
        if self.tick_count > MAX_TICKS:
            recorder.note("too many scheduler steps")
            return
        tick = ScheduleTick(
            optimizer=optimizer_key(optimizer),
            scheduler=scheduler,
            rate=highest_rate(optimizer),
            backwards=recorder.counts.backwards,
            iterations=dict(recorder.iterations),
            exits=read_exits(recorder.iterations),
        )
        recorder.write(tick)

    def describe(self, scheduler: Any, outer_loops: set[LoopRun], has_argument: bool) -> None:
        number = self.numbers[scheduler] = self.scheduler_count
        self.scheduler_count += 1
        location = self.recorder.current_location()
        schedule = Schedule(
            number=number,
            location=location,
            optimizer=optimizer_key(scheduler.optimizer),
            outer_loops=outer_loops,
            has_argument=has_argument,
            is_resumed=getattr(scheduler, "last_epoch", 0) > 0,
            is_conditional=is_under_comparison(location),
            trainer=trainer_plan(scheduler),
        )
        self.recorder.write(schedule)
        if not (schedule.has_argument or schedule.is_resumed):
            self.write_forecast(scheduler, number)

    def write_forecast(self, scheduler: Any, number: int) -> None:
        """Look ahead in a forked process, because a schedule's function may have side effects."""
        parent = os.getpid()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            if child := os.fork():
                with suppress(ChildProcessError):  # The script may reap its children itself.
                    os.waitpid(child, 0)
                return
            try:
                signal.signal(signal.SIGALRM, signal.SIG_DFL)
                signal.alarm(FORECAST_TIMEOUT)
                os.dup2(self.recorder.open_file(os.devnull, os.O_WRONLY), 1)
                self.depth += 1
                self.recorder.write(ScheduleForecast(number, forecast(scheduler).rates), parent)
            finally:
                os._exit(0)


def optimizer_key(optimizer: Any) -> int:
    """Identify an optimizer by its first parameter, which its wrappers share. 0 if it has none."""
    groups = getattr(optimizer, "param_groups", ())
    return next((id(weight) for group in groups for weight in group["params"]), 0)


def highest_rate(optimizer: Any) -> float:
    return max(float(group.get("lr") or 0) for group in optimizer.param_groups)


def forecast(scheduler: Any) -> Curve:
    """Return the rates that a scheduler will set. The scheduler is of no use afterwards."""
    rates = {0: highest_rate(scheduler.optimizer)}
    formula = find_formula(scheduler)
    # A schedule may raise an error past its end, as one that indexes a list does.
    with suppress(Exception):
        if formula is None:
            for step in range(1, MAX_STEPPED_STEP + 1):
                scheduler.step()
                rates[step] = highest_rate(scheduler.optimizer)
        else:
            step = 1
            while step < MAX_COMPUTED_STEP:
                rates[step] = formula(step)
                step += max(1, step // SAMPLE_SPACING)
    # Find the exact step at which the decay ends, by sampling ever more closely around it.
    for spacing in (SAMPLE_SPACING, SAMPLE_SPACING * 100):
        if formula and (horizon := Curve(rates).horizon()):
            radius = horizon.step // spacing + 1
            nearby = range(horizon.step - radius, horizon.step + radius, max(1, radius // 100))
            rates |= {step: formula(step) for step in nearby if step > 0}
    return Curve(rates)


def find_formula(scheduler: Any) -> Callable[[int], float] | None:
    """Return a function from the step to the rate, for the schedulers of torch that have one."""
    cls = type(scheduler)
    if any(getattr(cls, name).__module__ != lr_scheduler.__name__ for name in ("get_lr", "step")):
        return None
    if isinstance(scheduler, SequentialLR):
        starts = [0, *scheduler._milestones]
        parts = [formula for formula in map(find_formula, scheduler._schedulers) if formula]

        def in_sequence(step: int) -> float:
            index = bisect_right(starts, step) - 1
            return parts[index](step - starts[index])

        return in_sequence if len(parts) == len(starts) else None
    get_rates = getattr(scheduler, "_get_closed_form_lr", None)
    if isinstance(scheduler, LambdaLR | OneCycleLR):
        get_rates = scheduler.get_lr
    if get_rates is None:
        return None
    last_step = scheduler.total_steps - 1 if isinstance(scheduler, OneCycleLR) else None

    def rate_at(step: int) -> float:
        scheduler.last_epoch = step if last_step is None else min(step, last_step)
        scheduler._get_lr_called_within_step = True
        return max(map(float, get_rates()))

    return rate_at
