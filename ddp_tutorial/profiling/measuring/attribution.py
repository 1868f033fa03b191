"""Turns a timeline into the time that each step spent in each phase, and at which lines.

The hooks give the time inside calls. The time between calls is divided by the samples of the call
stack: a line that computes the model's input is data loading, one that computes the loss belongs
to the forward pass, and any other is work between steps.
"""

from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from ddp_tutorial.instrumenting.wording import Location
from ddp_tutorial.profiling.measurements import (
    BACKWARD,
    BETWEEN,
    DATA,
    FORWARD,
    WAITING,
    HotLine,
    Loader,
    StepTimes,
)
from ddp_tutorial.profiling.measuring.stacks import Stack, feeds, fork_depth, is_side_effect
from ddp_tutorial.profiling.measuring.timeline import Call, Sample, Segment

SHORT_SECONDS = 0.02  # A shorter segment may well fall between two samples.


@dataclass
class MicroStep:
    """The fetches and forward passes that led to one backward pass."""

    fetches: list[Call]
    forwards: list[Call]
    backward: Call

    @property
    def model_call(self) -> Call | None:
        training = (call for call in self.forwards if call.is_training)
        return next(training, self.forwards[-1] if self.forwards else None)


def without_evaluation(calls: list[Call], backward: Call) -> list[Call]:
    """Of the fetches and forward passes before a backward pass, return those that led to it."""
    forwards = [index for index, call in enumerate(calls) if call.phase == FORWARD]
    training = (index for index in forwards if calls[index].is_training)
    start = next(training, forwards[-1] if forwards else len(calls))
    has_loader = any(call.phase == DATA for call in calls)
    while start > 0:
        previous = calls[start - 1]
        if previous.phase == FORWARD and not feeds(
            previous.stack, backward.stack, arguments_only=False
        ):
            is_evaluation = previous.is_trained_model and (previous.is_eval_mode or not has_loader)
            if is_evaluation or calls[start].phase == DATA:
                break
        start -= 1
    return calls[start:]


def find_micro_steps(segments: list[Segment]) -> Iterator[MicroStep]:
    groups: list[tuple[list[Call], list[Call], Call]] = []
    pending: list[Call] = []
    for call in dict.fromkeys(segment.call for segment in segments if segment.call):
        if call.phase in (DATA, FORWARD):
            pending.append(call)
        elif call.phase == BACKWARD:
            groups.append((pending, without_evaluation(pending, call), call))
            pending = []

    # An evaluation may come between a batch and its step, so judge each epoch as a whole.
    seen = Counter(call.epoch for calls, _, _ in groups for call in calls if call.phase == DATA)
    trained = Counter(call.epoch for _, used, _ in groups for call in used if call.phase == DATA)
    training_epochs = {epoch for epoch in seen if trained[epoch] > seen[epoch] / 2}
    for calls, used, backward in groups:
        fetches = [call for call in calls if call.phase == DATA and call.epoch in training_epochs]
        yield MicroStep(fetches, [call for call in used if call.phase == FORWARD], backward)


def distribute_samples(segments: list[Segment], samples: Iterable[Sample]) -> None:
    starts = [segment.host_start for segment in segments]
    for sample in samples:
        segment = segments[max(0, bisect_right(starts, sample.time) - 1)]
        # While the GPU still has earlier work to do, the host's line is not what holds it up.
        if sample.time >= segment.start:
            segment.samples.append(sample)


def pool_samples(segments: list[Segment]) -> dict[Segment, Counter[Stack]]:
    """Return, for each short gap between two calls, the samples of that same gap in all steps."""
    pools: dict[tuple[Stack, ...], Counter[Stack]] = defaultdict(Counter)
    pool_of = {}
    for before, segment, after in zip(segments, segments[1:], segments[2:]):
        if segment.call is None and segment.seconds < SHORT_SECONDS:
            gap = tuple(each.call.stack if each.call else () for each in (before, after))
            pool_of[segment] = pools[gap]
            pools[gap].update(sample.stack for sample in segment.samples)
    return pool_of


def weighted_stacks(segment: Segment, pool: Counter[Stack] | None) -> list[tuple[Stack, float]]:
    """Divide a segment's time among its samples. Each stands for the time since the one before.

    A sample comes late if the script holds the GIL, so they are not evenly spaced.
    """
    times = [segment.start, *(sample.time for sample in segment.samples)]
    total = times[-1] - times[0]
    if total <= 0 and pool:
        seconds_per_sample = segment.seconds / pool.total()
        return [(stack, count * seconds_per_sample) for stack, count in pool.items()]
    if total <= 0:
        return [((), segment.seconds)]
    return [
        (sample.stack, segment.seconds * (sample.time - previous) / total)
        for previous, sample in zip(times, segment.samples)
    ]


class Attribution:
    def __init__(
        self,
        segments: list[Segment],
        samples: list[Sample],
        step_numbers: list[int],
        locate: Callable[[Stack], Location],
    ) -> None:
        self.locate = locate
        self.steps = {number: StepTimes(number) for number in step_numbers}
        self.line_seconds: dict[tuple[str, Location], dict[int, float]] = defaultdict(dict)
        self.loader_seconds: dict[Loader, float] = defaultdict(float)
        micro_steps = list(find_micro_steps(segments))
        self.micro_step_of = {
            call: micro_step
            for micro_step in micro_steps
            for call in (*micro_step.fetches, *micro_step.forwards, micro_step.backward)
        }
        model_calls = filter(None, (micro_step.model_call for micro_step in micro_steps))
        self.model_stacks = {call.stack for call in model_calls}

        distribute_samples(segments, samples)
        self.pools = pool_samples(segments)
        counted: set[Call] = set()
        for segment, upcoming in zip(segments, upcoming_calls(segments)):
            if segment.step not in self.steps:
                continue
            self.add_segment(segment, upcoming)
            if segment.call in self.micro_step_of and segment.call not in counted:
                counted.add(segment.call)
                self.count(segment.call, self.steps[segment.step])

    def add_segment(self, segment: Segment, upcoming: Call | None) -> None:
        call = segment.call
        if call is None:
            for stack, seconds in weighted_stacks(segment, self.pools.get(segment)):
                self.add(segment, self.phase_between_calls(stack, upcoming), stack, seconds)
        elif call.phase == BETWEEN:  # A compiled function that is not the model.
            phase = self.phase_between_calls(call.stack, upcoming)
            self.add(segment, phase, call.stack, segment.seconds)
        elif call.phase in (DATA, FORWARD) and call not in self.micro_step_of:  # An evaluation.
            self.add(segment, BETWEEN, call.stack, segment.seconds)
        else:
            self.add(segment, call.phase, call.stack, segment.seconds)
            if call.phase == WAITING and call.enclosing_phase == FORWARD:
                self.steps[segment.step].forward_wait_seconds += segment.seconds
            elif call.phase == WAITING and call.enclosing_phase != BACKWARD:
                self.steps[segment.step].other_wait_seconds += segment.seconds
            if call.loader:
                self.loader_seconds[call.loader] += segment.seconds
                self.steps[segment.step].loader_seconds += segment.seconds
            if call.starts_epoch:
                self.steps[segment.step].epoch_start_seconds += segment.seconds

    def phase_between_calls(self, stack: Stack, upcoming: Call | None) -> str:
        """`upcoming` is the next fetch, forward pass or backward pass."""
        micro_step = self.micro_step_of.get(upcoming) if upcoming else None
        if upcoming and not micro_step:  # An evaluation is under way, or about to start.
            return BETWEEN
        if any(feeds(stack, model, arguments_only=True) for model in self.model_stacks):
            return DATA
        if not (upcoming and micro_step) or upcoming.phase == DATA:
            return BETWEEN
        is_same_statement = fork_depth(stack, upcoming.stack) is None
        if upcoming is micro_step.model_call:
            return DATA if stack and is_same_statement else BETWEEN
        backward = micro_step.backward.stack
        if not (is_same_statement or feeds(stack, backward, arguments_only=False)):
            return BETWEEN
        # A function that calls the model and returns the loss may also log.
        model = micro_step.model_call.stack if micro_step.model_call else ()
        depth, backward_depth = fork_depth(stack, model), fork_depth(stack, backward)
        if depth is None or backward_depth is None or depth <= backward_depth:
            return FORWARD
        return BETWEEN if is_side_effect(stack, depth) else FORWARD

    def add(self, segment: Segment, phase: str, stack: Stack, seconds: float) -> None:
        self.steps[segment.step].seconds[phase] += seconds
        if stack:
            location = self.line_in_loop(stack) if phase in (DATA, BETWEEN) else self.locate(stack)
            by_step = self.line_seconds[phase, location]
            by_step[segment.step] = by_step.get(segment.step, 0.0) + seconds

    def line_in_loop(self, stack: Stack) -> Location:
        """Return the training loop's line, rather than one inside a helper that it calls."""
        depths = (fork_depth(stack, model) for model in self.model_stacks)
        depth = max((depth for depth in depths if depth is not None), default=len(stack))
        in_loop = self.locate(stack[: depth + 1])
        # If the loop is a library's, the user's line is in a callback.
        is_users_loop = depth < len(stack) and in_loop.file == stack[depth][0].co_filename
        return in_loop if is_users_loop else self.locate(stack)

    def count(self, call: Call, step: StepTimes) -> None:
        step.all_reduces += call.all_reduces
        if call.phase == DATA:
            step.loaded_samples += call.samples
        elif call is self.micro_step_of[call].model_call:
            step.input_samples += call.samples
            step.input_elements += call.elements

    def slowest_loader(self) -> Loader | None:
        return max(self.loader_seconds, key=self.loader_seconds.__getitem__, default=None)

    def hot_lines(self) -> list[HotLine]:
        lines = [
            HotLine(phase, *location, sum(by_step.values()) / len(self.steps), len(by_step))
            for (phase, location), by_step in self.line_seconds.items()
        ]
        return sorted(lines, key=lambda line: -line.seconds)


def upcoming_calls(segments: list[Segment]) -> list[Call | None]:
    upcoming: list[Call | None] = []
    call = None
    for segment in reversed(segments):
        upcoming.append(call)
        if segment.call and segment.call.phase in (DATA, FORWARD, BACKWARD):
            call = segment.call
    return upcoming[::-1]
