"""Takes one process through the warm-up, the measured steps and the traced steps."""

import json
import math
import os
import resource
import socket
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import pairwise
from typing import Any

import torch
import torch.distributed as dist
from torch._dynamo.callback import callback_handler
from torch.optim import Optimizer

from ddp_tutorial.instrumenting.patching import Function, intercept
from ddp_tutorial.instrumenting.protection import protect_files
from ddp_tutorial.instrumenting.user_code import user_file_filter
from ddp_tutorial.instrumenting.wording import Location, format_location
from ddp_tutorial.machine import usable_cores
from ddp_tutorial.profiling.measurements import Measurement
from ddp_tutorial.profiling.measuring.attribution import Attribution
from ddp_tutorial.profiling.measuring.hooks import PhaseHooks
from ddp_tutorial.profiling.measuring.missing_steps import MissingSteps
from ddp_tutorial.profiling.measuring.stacks import Stack, capture, user_line
from ddp_tutorial.profiling.measuring.timeline import Sample, Timeline
from ddp_tutorial.profiling.measuring.tracing import TRACED_STEPS, Tracer
from ddp_tutorial.profiling.plan import ProfileScratch

WARM_UP_STEPS = 5
SAMPLE_SECONDS = 0.003
STATUS_SECONDS = 0.5


@contextmanager
def surviving_errors() -> Iterator[None]:
    """A trace is an extra. If it fails, the script goes on and its timings are reported."""
    try:
        yield
    except Exception:
        traceback.print_exc()


class Session:
    def __init__(self, scratch: ProfileScratch, is_launched_rank: bool) -> None:
        self.scratch, self.plan = scratch, scratch.plan()
        self.is_user_file = user_file_filter(self.plan)
        self.launched_pid = os.getpid() if is_launched_rank else None
        self.monitored_pid: int | None = None
        self.rank = int(os.environ.get("RANK", 0))
        self.world_size: int | None = None
        self.device = torch.device("cpu")
        self.timeline = Timeline()
        self.samples: list[Sample] = []
        self.compiling_steps: set[int] = set()
        self.measured_steps: list[int] = []
        self.backward_passes_before_step = 0
        self.measurement: Measurement | None = None
        self.has_own_profiler = False
        self.tracer: Tracer | None = None
        self.skipped_command: str | None = None
        self.is_finished = False

        protect_files(scratch, self.note_skipped_command)
        self.missing_steps = MissingSteps(
            lambda: self.timeline.steps > 0, self.fail, self.plan.timeout
        )
        self.hooks = PhaseHooks(self.timeline, self.missing_steps, self.locate, self.after_step)
        self.hooks.install()
        intercept(callback_handler, "run_start_callbacks")(self.start_compiling)
        intercept(dist, "init_process_group", dist.distributed_c10d)(self.init_process_group)
        intercept(torch.autograd.profiler.profile, "_prepare_trace")(self.prepare_profiler)
        if is_launched_rank:
            self.start_monitor()

    def locate(self, stack: Stack) -> Location:
        return user_line(stack, self.is_user_file) or Location(str(self.plan.script), 1)

    def note_skipped_command(self) -> None:
        location = self.locate(capture(sys._getframe()))
        self.skipped_command = self.skipped_command or format_location(location)

    def fail(self, message: str) -> None:
        """The supervisor ends the job when it finds this file."""
        self.finish()  # An error after the measured steps does not lose their timings.
        path = self.scratch.failure(f"{self.rank}-{os.getpid()}")
        if not path.exists():
            self.scratch.publish(path, message.replace(str(self.scratch.overlay), "").encode())

    def start_compiling(self, original: Function, *args: Any) -> None:
        self.compiling_steps.add(self.timeline.steps)
        original(*args)

    def init_process_group(self, original: Function, *args: Any, **kwargs: Any) -> None:
        if os.getpid() != self.launched_pid and self.plan.world_size > 1:
            self.fail("The script starts its own ranks. Profile it with --nproc-per-node 1.")
        self.start_monitor()
        original(*args, **kwargs)
        self.rank, self.world_size = dist.get_rank(), dist.get_world_size()

    def start_monitor(self) -> None:
        """Start the thread once in each process, because it does not survive a fork."""
        if self.monitored_pid != os.getpid():
            self.monitored_pid = os.getpid()
            threading.Thread(target=self.monitor, daemon=True).start()

    def monitor(self) -> None:
        """Sample the training thread's stack, and tell the supervisor how far it has got."""
        next_status = 0.0
        while not self.is_finished:
            time.sleep(SAMPLE_SECONDS if self.timeline.steps else 0.05)
            now = time.perf_counter()
            # Inside a call the hooks know the line. Only a wait for the GPU needs samples there.
            is_needed = self.timeline.gpu is not None or not self.timeline.open_calls
            if not is_needed and now < next_status:
                continue
            stack = capture(sys._current_frames().get(self.hooks.thread))
            if self.timeline.is_recording:
                self.samples.append(Sample(now, stack))
            if now > next_status:
                next_status = now + STATUS_SECONDS
                status = [self.rank, self.timeline.steps, format_location(self.locate(stack))]
                path = self.scratch.status(f"{self.rank}-{os.getpid()}")
                with suppress(OSError):  # The supervisor has removed the folder.
                    self.scratch.publish(path, json.dumps(status).encode())

    def after_step(self, optimizer: Optimizer) -> None:
        timeline = self.timeline
        step = timeline.steps
        timeline.steps += 1
        if self.is_finished:  # Keep training, because other ranks may need a few more steps.
            return
        if step == 0:
            self.start_recording(optimizer)
        elif self.tracer:
            self.tracer.end_step()
            if self.tracer.steps == TRACED_STEPS:
                self.finish()
        else:
            timeline.start_segment()
            if self.is_steady(step):
                self.measured_steps.append(step)
            if len(self.measured_steps) == self.plan.steps:
                timeline.stop()
                self.measurement = self.measure()
                self.start_tracing()
        self.backward_passes_before_step = self.missing_steps.backward_passes

    def start_recording(self, optimizer: Optimizer) -> None:
        parameters = [each for group in optimizer.param_groups for each in group["params"]]
        devices = [parameter.device for parameter in parameters]
        self.device = next((each for each in devices if each.type != "cpu"), self.device)
        self.timeline.gpu = self.device if self.device.type == "cuda" else None
        self.timeline.is_recording = True
        self.timeline.start_segment()
        self.start_monitor()

    def is_steady(self, step: int) -> bool:
        if self.compiling_steps & {step, step - 1}:
            return False
        if self.measured_steps:
            return True
        # The workers load ahead during a slow start. That would hide a slow loader for a while.
        depth = self.hooks.last_loader.prefetch_depth if self.hooks.last_loader else 0
        batches = max(1, self.missing_steps.backward_passes - self.backward_passes_before_step)
        warm_up = max(WARM_UP_STEPS, math.ceil(2 * depth / batches))
        return step >= max(self.compiling_steps, default=0) + warm_up

    def measure(self) -> Measurement:
        if self.timeline.gpu is not None:
            peak_memory = torch.cuda.max_memory_allocated(self.timeline.gpu)
        else:
            unit = 1 if sys.platform == "darwin" else 1024
            peak_memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
        attribution = Attribution(
            self.timeline.segments, self.samples, self.measured_steps, self.locate
        )
        return Measurement(
            rank=self.rank,
            world_size=self.world_size,
            host=socket.gethostname(),
            device=str(self.device),
            cores=usable_cores(),
            peak_memory=peak_memory,
            steps=list(attribution.steps.values()),
            hot_lines=attribution.hot_lines(),
            host_syncs=[],
            loader=attribution.slowest_loader(),
            gpu_work=None,
            skipped_command=self.skipped_command,
        )

    def start_tracing(self) -> None:
        is_wanted = self.plan.wants_trace or self.timeline.gpu is not None
        if is_wanted and not (self.has_own_profiler or torch.autograd._profiler_enabled()):
            with surviving_errors():
                self.tracer = Tracer(self.timeline.gpu)
        if not self.tracer:
            self.finish()

    def prepare_profiler(self, original: Function, *args: Any, **kwargs: Any) -> None:
        """A process can run only one profiler, so ours gives way to the script's."""
        self.has_own_profiler = True
        if self.tracer:
            self.finish()
        original(*args, **kwargs)

    def finish_early(self) -> None:
        """The script has ended. Report on the steps that it took, with a shorter warm-up."""
        if self.timeline.is_recording:
            self.timeline.stop()
            steps = self.timeline.steps
            second_half = range(max(2, steps // 2), steps)
            usable = [step for step in second_half if not self.compiling_steps & {step, step - 1}]
            self.measured_steps = max(self.measured_steps, usable[-self.plan.steps :], key=len)
            if not self.measured_steps:
                self.fail(
                    f"The script ended after {steps} optimizer steps, which are all "
                    "warm-up. Give it more data or more epochs."
                )
                return
            self.measurement = self.measure()
        self.finish()

    def host_seconds_in(self, prefix: Stack) -> float:
        """The time that the host spent under this call stack, in an average measured step."""
        steps, segments = set(self.measured_steps), self.timeline.segments
        start = next(each.host_start for each in segments if each.step in steps)
        end = next(each.host_start for each in segments if each.step > max(steps))
        # A sample stands for the time since the one before, because it is late if the GIL is held.
        seconds = sum(
            sample.time - max(previous.time, start)
            for previous, sample in pairwise(self.samples)
            if start <= sample.time <= end and sample.stack[: len(prefix)] == prefix
        )
        return seconds / (max(steps) - min(steps) + 1)

    def finish(self) -> None:
        """Publish the measurement, if there is one, with whatever the traced steps have added."""
        measurement, tracer = self.measurement, self.tracer
        if self.is_finished or not measurement:
            return
        self.is_finished, self.tracer = True, None
        if tracer:
            with surviving_errors():
                tracer.stop()
                measurement.gpu_work = tracer.gpu_work()
                measurement.host_syncs = tracer.host_syncs(self.host_seconds_in, self.locate)
            if self.plan.wants_trace:
                with surviving_errors():
                    tracer.save(self.scratch.trace(self.rank))
        self.scratch.publish(self.scratch.measurement(self.rank), measurement.to_json())
