"""Runs torch's profiler on a few extra steps, so that its overhead stays out of the timings."""

import sys
import warnings
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

from ddp_tutorial.instrumenting.patching import Function, intercept
from ddp_tutorial.instrumenting.wording import Location
from ddp_tutorial.profiling.measurements import BETWEEN, GpuWork, HotLine
from ddp_tutorial.profiling.measuring.stacks import Stack, capture

TRACED_STEPS = 5
SYNC_WARNING = "called a synchronizing CUDA operation"
MATRIX_MULTIPLICATIONS = ("aten::mm", "aten::addmm", "aten::bmm", "aten::baddbmm")
CONVOLUTIONS = ("aten::cudnn_convolution", "aten::convolution_backward")
FIRST_CAPABILITY_WITH_TENSOR_CORES = 7
FIRST_CAPABILITY_WITH_TF32 = 8


def union_length(intervals: list[tuple[float, float]]) -> float:
    """Kernels on different streams may overlap."""
    total, covered_until = 0.0, float("-inf")
    for start, end in sorted(intervals):
        total += max(0.0, end - max(start, covered_until))
        covered_until = max(covered_until, end)
    return total


def summarize_kernels(events: list[Any], steps: int, capability: int) -> GpuWork | None:
    """Return None if no kernel was traced, as happens where CUPTI is not permitted."""
    kernels = [
        (event.time_range.start, event.time_range.end)
        for event in events
        if event.device_type == DeviceType.CUDA
        and not event.is_user_annotation
        and "nccl" not in event.name.lower()
    ]
    if not kernels or not steps:
        return None
    fp32 = tf32 = 0.0
    for event in events if capability >= FIRST_CAPABILITY_WITH_TENSOR_CORES else ():
        if event.name in MATRIX_MULTIPLICATIONS:
            precision = torch.backends.cuda.matmul.fp32_precision
        elif event.name in CONVOLUTIONS:
            precision = torch.backends.cudnn.conv.fp32_precision  # type: ignore[attr-defined]
        else:
            continue
        # Under autocast the float32 call launches no kernel itself, but calls a bfloat16 one.
        if event.input_dtypes[:1] == ["float"]:
            microseconds = sum(kernel.duration for kernel in event.kernels)
            if precision == "tf32" and capability >= FIRST_CAPABILITY_WITH_TF32:
                tf32 += microseconds
            else:
                fp32 += microseconds
    return GpuWork(*(total / 1e6 / steps for total in (union_length(kernels), fp32, tf32)))


class Tracer:
    def __init__(self, gpu: torch.device | None) -> None:
        self.gpu = gpu
        self.steps = 0
        self.syncs: dict[Stack, set[int]] = defaultdict(set)  # The steps in which each was seen.
        activities = [ProfilerActivity.CPU]
        if gpu is not None:
            activities.append(ProfilerActivity.CUDA)
        self.profiler = profile(activities=activities, record_shapes=True)
        self.profiler.start()
        if gpu is not None:
            self.listen_for_syncs()

    def listen_for_syncs(self) -> None:
        torch.cuda.set_sync_debug_mode("warn")
        warnings.filterwarnings("always", f".*{SYNC_WARNING}")

        @intercept(warnings, "showwarning")
        def show(original: Function, message: Any, category: Any, file: str, *more: Any) -> None:
            if SYNC_WARNING not in str(message):
                original(message, category, file, *more)
                return
            stack = capture(sys._getframe())
            while stack and stack[-1][0].co_filename != file:
                stack = stack[:-1]
            self.syncs[stack].add(self.steps)

        # The debug mode does not report an explicit synchronization.
        @intercept(torch.cuda, "synchronize")
        def synchronize(original: Function, *args: Any, **kwargs: Any) -> None:
            self.syncs[capture(sys._getframe(2))].add(self.steps)
            original(*args, **kwargs)

    def stop(self) -> None:
        if self.gpu is not None:
            torch.cuda.set_sync_debug_mode("default")
        self.profiler.stop()

    def save(self, path: Path) -> None:
        self.profiler.export_chrome_trace(str(path))

    def gpu_work(self) -> GpuWork | None:
        if self.gpu is None:
            return None
        capability = torch.cuda.get_device_capability(self.gpu)[0]
        return summarize_kernels(self.profiler.events() or [], self.steps, capability)

    def host_syncs(
        self, host_seconds: Callable[[Stack], float], locate: Callable[[Stack], Location]
    ) -> list[HotLine]:
        """Return the lines that synchronized in every step, the longest wait first."""
        seconds: dict[Location, float] = defaultdict(float)
        for stack, steps in self.syncs.items():
            if stack and self.steps and steps >= set(range(self.steps)):
                seconds[locate(stack)] += host_seconds(stack)
        lines = [HotLine(BETWEEN, *where, total, self.steps) for where, total in seconds.items()]
        return sorted(lines, key=lambda line: -line.seconds)
