"""The runtime side of ast_rewrite.py: counts a loop's iterations, and ends the loop early."""

import itertools
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from ddp_tutorial.checking.events import LoopEnded, LoopRun
from ddp_tutorial.checking.plan import Truncation
from ddp_tutorial.checking.recording.truncation import LoopMonitor, Truncator
from ddp_tutorial.instrumenting.wording import Location

MAX_RECORDED_LOOPS = 1000
LIMITING_ITERATORS = (zip, itertools.islice, itertools.takewhile)


class LoopHooks:
    def __init__(self, truncator: Truncator) -> None:
        self.truncator, self.recorder = truncator, truncator.recorder
        self.loop_runs: Counter[Location] = Counter()
        self.last_loader_length: int | None = None
        self.last_loader_batches = 0
        self.last_loader_was_truncated = False
        # Ends the loader pass that is being trained on, and records it as truncated.
        self.cut_training_pass: Callable[[], None] = lambda: None

    def wrap_iterable(
        self, items: Any, file: str, line: int, may_end_early: bool, exits_are_recorded: bool
    ) -> Iterable:
        if items is ...:
            items = itertools.repeat(None)  # A while loop.
        in_main_thread = threading.current_thread() is threading.main_thread()
        if not (self.recorder.in_top_level_code and in_main_thread):
            return items  # type: ignore[no-any-return]
        return self.iterate(items, Location(file, line), may_end_early, exits_are_recorded)

    def iterate(
        self, items: Any, location: Location, may_end_early: bool, exits_are_recorded: bool
    ) -> Iterator:
        recorder, counts = self.recorder, self.recorder.counts
        self.loop_runs[location] += 1
        loop_run = LoopRun(location, self.loop_runs[location])
        sequence = getattr(items, "iterable", items)  # Unwrap a tqdm progress bar.
        length = len(sequence) if isinstance(sequence, range | list | tuple) else None
        monitor = LoopMonitor(self.truncator, location, is_loader=False, length=length)
        iterations, was_truncated, skipped_to_last = 0, False, False
        iterator_uses_collectives, collectives = False, counts.collectives
        try:
            iterator = iter(items)
            for item in iterator:
                iterator_uses_collectives |= counts.collectives > collectives
                iterations += 1
                recorder.iterations[loop_run] = iterations
                yield item
                collectives = counts.collectives
                if monitor.should_stop(iterations):
                    was_truncated = True
                    break
            work = monitor.work
            is_over_batches = work.steps and not (work.training_loops or work.fetches)
            # Counting the remaining items consumes them, which is unsafe if the script needs them
            # later.
            may_consume_rest = not (iterator_uses_collectives or may_end_early)
            if (
                not was_truncated
                and length is None
                and work.loader_passes
                and not work.training_loops
            ):
                # The loop ended because a loader's pass ended.
                was_truncated = self.last_loader_was_truncated
                if abs(self.last_loader_batches - iterations) <= 1:  # It may prefetch a batch.
                    length = self.last_loader_length
            elif (
                was_truncated
                and isinstance(sequence, range)
                and recorder.plan.truncation is Truncation.NORMAL
            ):
                recorder.iterations[loop_run] = iterations + 1
                recorder.jumps += 1
                skipped_to_last = True
                yield sequence[-1]  # Many scripts save or evaluate only in their last epoch.
            elif was_truncated and length is None and is_over_batches and may_consume_rest:
                rest = self.truncator.count_remaining(location, iterator.__next__)
                length = None if rest is None else iterations + rest
        finally:
            recorder.iterations.pop(loop_run, None)
            if monitor.work.backwards:
                self.truncator.detect_manual_update()
                is_limited = has_own_limit(items)
                ended = LoopEnded(
                    loop_run,
                    iterations,
                    length,
                    was_truncated,
                    may_end_early or is_limited,
                    is_innermost=not monitor.work.training_loops,
                    skipped_to_last=skipped_to_last,
                    exits_are_recorded=exits_are_recorded and not is_limited,
                )
                self.record(monitor, ended)

    def record(self, monitor: LoopMonitor, ended: LoopEnded) -> None:
        if monitor.work.steps and self.recorder.counts.training_loops < MAX_RECORDED_LOOPS:
            self.recorder.counts.training_loops += 1
            self.recorder.write(ended)


def has_own_limit(items: Any) -> bool:
    """Whether something other than the end of the data, such as islice, may end the loop."""
    source = items.__reduce__()[1][0] if type(items) is enumerate else items
    return isinstance(source, LIMITING_ITERATORS)
