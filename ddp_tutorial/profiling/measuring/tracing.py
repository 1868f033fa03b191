"""Runs torch's profiler on a few extra steps, so that its overhead stays out of the timings."""

import statistics
import sys
import threading
import warnings
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile, record_function

from ddp_tutorial.instrumenting.patching import Function, intercept
from ddp_tutorial.instrumenting.wording import Location
from ddp_tutorial.profiling.measurements import BETWEEN, GpuWork, HotLine
from ddp_tutorial.profiling.measuring.stacks import Stack, capture

TRACED_STEPS = 5
END_OF_STEP = "end of step"
SYNC_WARNING = "called a synchronizing CUDA operation"
# A kernel belongs to the innermost operator, so `linear` and `conv2d` own none. Under autocast,
# that operator's inputs have been cast already.
MATRIX_MULTIPLICATIONS = (
    *("aten::mm", "aten::addmm", "aten::bmm", "aten::baddbmm"),
    *("aten::_efficient_attention_forward", "aten::_efficient_attention_backward"),
)
CONVOLUTIONS = (
    *("aten::cudnn_convolution", "aten::cudnn_convolution_transpose"),
    "aten::convolution_backward",
)
FIRST_CAPABILITY_WITH_TENSOR_CORES = 7
FIRST_CAPABILITY_WITH_TF32 = 8


def busy_seconds(kernels: list[Any]) -> float:
    """Kernels on different streams may overlap."""
    total = covered_until = 0
    for start, end in sorted((kernel.start_ns(), kernel.end_ns()) for kernel in kernels):
        total += max(0, end - max(start, covered_until))
        covered_until = max(covered_until, end)
    return total / 1e9


def float32_precision(operator: Any, capability: int) -> str | None:
    """Return "fp32" or "tf32" for matrix work on float32 tensors that autocast would speed up."""
    if capability < FIRST_CAPABILITY_WITH_TENSOR_CORES:
        return None
    # These getters also reflect the older `allow_tf32` flags, whose own getters can raise.
    if operator.name() in MATRIX_MULTIPLICATIONS:
        setting = torch.backends.cuda.matmul.fp32_precision
    elif operator.name() in CONVOLUTIONS:
        setting = torch.backends.cudnn.conv.fp32_precision  # type: ignore[attr-defined]
    else:
        return None
    if operator.dtypes()[:1] != ["float"]:
        return None
    return "tf32" if setting == "tf32" and capability >= FIRST_CAPABILITY_WITH_TF32 else "fp32"


def is_computing_kernel(event: Any) -> bool:
    """NCCL's kernels also run while they wait for another rank."""
    is_on_gpu = event.device_type() == DeviceType.CUDA and not event.is_user_annotation()
    return is_on_gpu and "nccl" not in event.name().lower()


def summarize_kernels(events: list[Any], capability: int) -> GpuWork | None:
    """Return the median step's work, or None if no kernel was traced, as happens without CUPTI."""
    on_host = [event for event in events if event.device_type() == DeviceType.CPU]
    step_ends = sorted(event.start_ns() for event in on_host if event.name() == END_OF_STEP)
    # Calls of the CUDA runtime are on the host too, but have ids of another series.
    operators = {
        event.correlation_id(): event
        for event in on_host
        if event.correlation_id() and not event.linked_correlation_id()
        if not event.name().startswith(("cuda", "cuLaunch"))
    }
    steps: list[dict[str | None, list[Any]]] = [defaultdict(list) for _ in step_ends]
    for kernel in filter(is_computing_kernel, events):
        operator = operators.get(kernel.linked_correlation_id())
        # The GPU may run behind the host, so a kernel counts in the step that launched it.
        step = bisect_right(step_ends, (operator or kernel).start_ns())
        if step < len(steps):
            steps[step][operator and float32_precision(operator, capability)].append(kernel)
    if not any(steps):
        return None

    def median_seconds(*precisions: str | None) -> float:
        return statistics.median(
            busy_seconds([kernel for precision in precisions for kernel in step[precision]])
            for step in steps
        )

    return GpuWork(
        median_seconds(None, "fp32", "tf32"), median_seconds("fp32"), median_seconds("tf32")
    )


class Tracer:
    def __init__(self, gpu: torch.device | None) -> None:
        self.gpu = gpu
        self.thread = threading.get_ident()
        self.steps = 0
        self.syncs: dict[Stack, set[int]] = defaultdict(set)  # The steps in which each was seen.
        activities = [ProfilerActivity.CPU]
        if self.gpu is not None:
            activities.append(ProfilerActivity.CUDA)
        self.profiler: Any = profile(activities=activities, record_shapes=True)
        with ExitStack() as self.cleanup:  # A start that fails leaves nothing running.
            self.profiler.start()
            self.cleanup.callback(self.stop_profiler)
            if self.gpu is not None:
                self.listen_for_syncs()
            self.cleanup = self.cleanup.pop_all()

    def end_step(self) -> None:
        with record_function(END_OF_STEP):
            self.steps += 1

    def stop(self) -> None:
        self.cleanup.close()

    def stop_profiler(self) -> None:
        if self.gpu is None:
            self.profiler.stop()
            return
        with torch.cuda.device(self.gpu):  # The profiler waits only for the current device.
            self.profiler.stop()

    def listen_for_syncs(self) -> None:
        warnings.filterwarnings("ignore", "Synchronization debug mode is a prototype")
        warnings.filterwarnings("always", SYNC_WARNING)
        self.cleanup.callback(torch.cuda.set_sync_debug_mode, torch.cuda.get_sync_debug_mode())
        torch.cuda.set_sync_debug_mode("warn")

        @intercept(warnings, "showwarning")
        def show(original: Function, message: Any, *args: Any, **kwargs: Any) -> None:
            if SYNC_WARNING not in str(message):
                original(message, *args, **kwargs)
                return
            _, file, *_ = args
            stack = capture(sys._getframe())
            while stack and stack[-1][0].co_filename != file:
                stack = stack[:-1]
            self.note_sync(stack)

        # The debug mode misses torch.cuda.synchronize, which a script may call by an alias.
        @intercept(torch._C, "_cuda_synchronize")
        def synchronize(original: Function) -> None:
            self.note_sync(capture(sys._getframe(2)))
            original()

    def note_sync(self, stack: Stack) -> None:
        if stack and threading.get_ident() == self.thread:  # Other threads do not hold up a step.
            self.syncs[stack].add(self.steps)

    def save(self, path: Path) -> None:
        self.profiler.export_chrome_trace(str(path))

    def gpu_work(self) -> GpuWork | None:
        if self.gpu is None:
            return None
        # The parsed events() take seconds to build, and have no dtypes in torch 2.11.
        events = self.profiler.profiler.kineto_results.events()
        return summarize_kernels(events, torch.cuda.get_device_capability(self.gpu)[0])

    def host_syncs(
        self, host_seconds: Callable[[Stack], float], locate: Callable[[Stack], Location]
    ) -> list[HotLine]:
        """Return the lines that synchronized in every step, the longest wait first."""
        traced = set(range(self.steps))
        stacks = [stack for stack, steps in self.syncs.items() if traced and steps >= traced]
        seconds: dict[Location, float] = defaultdict(float)
        for stack in stacks:
            # The time under a call stack includes the time under those that extend it.
            if not any(other != stack and stack[: len(other)] == other for other in stacks):
                seconds[locate(stack)] += host_seconds(stack)
        lines = [HotLine(BETWEEN, *where, total, self.steps) for where, total in seconds.items()]
        return sorted(lines, key=lambda line: -line.seconds)
