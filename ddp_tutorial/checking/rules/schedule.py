"""The learning-rate schedule ends long before the run does, or is sized for another run."""

import math
from dataclasses import dataclass

from ddp_tutorial.checking.events import LoopEnded, Schedule, ScheduleForecast, ScheduleTick
from ddp_tutorial.checking.lr_curve import Curve, Horizon
from ddp_tutorial.checking.run import Run
from ddp_tutorial.checking.run_length import RunLength, plan_length
from ddp_tutorial.checking.verdicts import WARNING, Finding, NotChecked, Passed, Verdict
from ddp_tutorial.instrumenting.wording import Location, pluralize

LESSON = "12"
NEGLIGIBLE = 5e-5  # A rate below this fraction of its peak trains nothing.
LOW_FLOOR = 0.15
# A schedule fits the run if its decay ends between these fractions of the run.
EARLIEST_END, LATEST_END = 0.75, 1.4

FIX = "Size the schedule by the number of times that the run calls scheduler.step()."
FIX_PER_RANK = (
    "Step the scheduler once per optimizer step. A scheduler that Accelerate has prepared steps "
    "once for each rank, so multiply its warm-up and its length by the number of processes."
)
FIX_PER_UPDATE = "Call scheduler.step() only when you call optimizer.step()."
FIX_PER_EPOCH = "Call scheduler.step() once per epoch, or size the schedule in optimizer steps."
FIX_PER_BATCH = "Call scheduler.step() after every optimizer step, or size the schedule in epochs."
FIX_TOO_LONG = (
    "Size the schedule in optimizer steps: the epochs times the length of one rank's loader, "
    "divided by the number of micro-batches in a step."
)


def check(run: Run) -> Verdict:
    schedules = run.ranks[0].events_of(Schedule)
    if not schedules:
        return NotChecked("no scheduler from torch.optim.lr_scheduler was stepped")
    verdicts = [check_schedule(run, schedule) for schedule in schedules]
    return min(verdicts, key=lambda verdict: (Finding, NotChecked, Passed).index(type(verdict)))


def check_schedule(run: Run, schedule: Schedule) -> Verdict:
    log = run.ranks[0]
    ticks = [tick for tick in log.events_of(ScheduleTick) if tick.optimizer == schedule.optimizer]
    forecasts = {each.scheduler: each.rates for each in log.events_of(ScheduleForecast)}
    if schedule.has_argument:
        return NotChecked("the rate depends on the value that scheduler.step() is given")
    if schedule.is_resumed:
        return NotChecked("the run resumed in the middle of its schedule")
    if {tick.scheduler for tick in ticks} != {None, schedule.number}:
        return NotChecked("an optimizer has several schedulers, or took no step")
    if schedule.number not in forecasts:
        return NotChecked("the scheduler could not be stepped ahead")
    curve = Curve(forecasts[schedule.number])
    if not follows(curve, ticks):
        return NotChecked("the rate does not depend on the scheduler's step count alone")

    is_complete = run.all_ranks_succeeded and not log.note("too many scheduler steps")
    ends = {end.loop_run: end for end in log.events_of(LoopEnded)} if is_complete else None
    length = plan_length(schedule, ticks, ends)
    if length is None:
        return NotChecked("the number of scheduler steps in the full run is not known")
    comparison = Comparison(schedule.location, curve, length, run.world_size)
    return comparison.judge(schedule.is_conditional, has_arguments=bool(run.plan.args))


def follows(curve: Curve, ticks: list[ScheduleTick]) -> bool:
    """Whether each optimizer step used the rate that was forecast."""
    step, tolerance = 0, 1e-9 * curve.rates[0]
    for tick in ticks:
        expected = curve.rates.get(step, tick.rate)
        if tick.scheduler is not None:
            step += 1
        elif not math.isclose(tick.rate, expected, rel_tol=1e-4, abs_tol=tolerance):
            return False
    return True


def looks_typed(step: int) -> bool:
    """A length such as 2,500 was not computed, so it is near a multiple of the run by chance."""
    # OneCycleLR's last step is one less than its length.
    return any(each % 50 == 0 and len(str(each).rstrip("0")) <= 2 for each in (step, step + 1))


@dataclass
class Comparison:
    """A schedule, and the run that it is used for."""

    location: Location
    curve: Curve
    length: RunLength
    world_size: int

    def judge(self, is_conditional: bool = False, has_arguments: bool = False) -> Verdict:
        steps, horizon = self.length.scheduler_steps, self.curve.horizon()
        if finding := self.ends_too_soon(horizon):
            if self.length.may_end_early:
                return NotChecked("the schedule is shorter than the loop, which may end early")
            if is_conditional:
                return NotChecked("the scheduler is stepped under a condition that may change")
            return finding
        if self.curve.steps[-1] < steps - 1:
            return NotChecked("the scheduler could not be stepped ahead to the end of the run")
        if horizon is None:
            if self.curve.peak(steps) < self.curve.peak(math.inf) / 2:
                return NotChecked("the run ends during the warm-up, as a short trial may")
            return Passed()
        if horizon.step > LATEST_END * steps + 1:
            may_be_trial = has_arguments and self.length.epochs == 1
            if not may_be_trial and (finding := self.ends_too_late(horizon)):
                return finding
            return NotChecked(f"{self.sizes(horizon)}, which may be a short trial")
        if horizon.step < EARLIEST_END * steps - 1 and (horizon.is_gradual or horizon.rebounds):
            return NotChecked(f"{self.sizes(horizon)}, which may be intended")
        return Passed()

    def sizes(self, horizon: Horizon) -> str:
        steps = round(self.length.scheduler_steps)
        return f"the schedule lasts {pluralize(horizon.step, 'step')} and the run {steps:,}"

    def is_about(self, horizon: Horizon, count: float, factor: int = 1) -> bool:
        """Whether the horizon is `factor * count`, if each epoch's steps may be rounded."""
        rounding = min(self.length.epochs, 0.15 * count)
        return abs(horizon.step - factor * count) <= factor * rounding + 1

    def ends_too_soon(self, horizon: Horizon | None) -> Finding | None:
        steps = self.length.scheduler_steps
        if horizon and horizon.step <= 0.6 * steps:
            cause = self.explain_extra_steps(horizon)
            holds_low_floor = not horizon.rebounds and horizon.floor <= LOW_FLOOR
            # A few early drops are a common design, unless they are over almost at once.
            is_early = horizon.step <= steps / (3 if horizon.is_gradual else 50)
            # A cosine may be meant as a cycle, if the run has many or ends at a turning point.
            half_cycles = steps / horizon.step
            may_be_cycle = half_cycles > 8 or abs(half_cycles - round(half_cycles)) < 0.1
            overruns = horizon.rebounds and not may_be_cycle
            if cause or overruns or (holds_low_floor and is_early):
                what = f"is at its floor, {horizon.floor:.2g} times its peak,"
                if horizon.floor < NEGLIGIBLE:
                    what = "is practically zero" if horizon.floor else "is zero"
                if horizon.rebounds:
                    what = "reaches its minimum and starts to rise again"
                return self.early_end(what, horizon.step, cause)
        if self.curve.steps[-1] < steps - 1:
            return None
        for what, fraction, latest in (
            ("is practically zero", NEGLIGIBLE, 0.55),
            ("is zero or less", 0, EARLIEST_END),
        ):
            step = self.curve.stays_below_from(fraction, steps)
            if step is not None and step <= min(latest * steps, steps - 2):
                return self.early_end(what, step, None)
        return None

    def explain_extra_steps(self, horizon: Horizon) -> tuple[str, str] | None:
        """Return the cause and its fix, if the schedule would fit were it stepped less often."""
        length = self.length
        steps, updates, epochs = length.scheduler_steps, length.updates, length.epochs
        if updates and steps > 1.5 * updates and self.is_about(horizon, updates):
            count = round(steps / updates)
            cause = f"The scheduler is stepped {count} times per optimizer step."
            is_per_rank = count == self.world_size != length.micro_batches
            return cause, FIX_PER_RANK if is_per_rank else FIX_PER_UPDATE
        is_in_epochs = abs(horizon.step - epochs) <= 1
        if not (horizon.is_gradual or horizon.rebounds):
            is_in_epochs = epochs / 2 <= horizon.step <= epochs
        is_one_epoch = abs(horizon.step - steps / epochs) <= 1  # A cycle per epoch is a design.
        if is_in_epochs and epochs > 1 and steps >= 4 * epochs and not is_one_epoch:
            cause = f"The schedule fits the {epochs:,} epochs, but it is stepped for every batch."
            return cause, FIX_PER_EPOCH
        return None

    def early_end(self, what: str, step: int, cause: tuple[str, str] | None) -> Finding:
        steps = self.length.scheduler_steps
        share = "less than 1%" if step < 0.01 * steps else f"{step / steps:.0%}"
        explanation, fix = cause or ("", FIX)
        evidence = (
            f"The learning rate {what} after {share} of the run: at scheduler step {step:,} of "
            f"about {round(steps):,}, on {self.world_size} ranks. {explanation}"
        )
        return Finding(WARNING, self.location, evidence.rstrip(), fix)

    def ends_too_late(self, horizon: Horizon) -> Finding | None:
        """Any short trial stops before its schedule does, so report only a telling ratio."""
        length = self.length
        steps, updates = length.scheduler_steps, length.updates
        if not (updates and horizon.is_gradual):  # A sudden drop may be the end of a fixed warm-up.
            return None
        evidence = (
            f"The schedule lasts {horizon.step:,} steps, but the run steps it only about "
            f"{pluralize(round(steps), 'time')}, so the learning rate never finishes its decay."
        )
        if steps < updates / 2:
            if not self.is_about(horizon, updates):
                return None
            cause = "It is sized in optimizer steps, but it is not stepped with the optimizer."
            return Finding(WARNING, self.location, f"{evidence} {cause}", FIX_PER_BATCH)
        ranks, micro_batches = self.world_size, length.micro_batches
        for factor, meaning in (
            (ranks, "the number of ranks"),
            (micro_batches, "the number of micro-batches in a step"),
            (ranks * micro_batches, "the ranks times the micro-batches in a step"),
        ):
            is_exact = abs(horizon.step - factor * steps) <= 1
            is_close = self.is_about(horizon, steps, factor) and not looks_typed(horizon.step)
            if factor > 1 and (is_exact or is_close):
                cause = f"It is {factor} times too long, and {factor} is {meaning}."
                return Finding(WARNING, self.location, f"{evidence} {cause}", FIX_TOO_LONG)
        return None
