"""Simulates a GPU that runs behind the host, and the kernels that torch's profiler would see.

Operators run at once, on the CPU. Only `torch.cuda._sleep` queues work that the host can overtake.
"""

import time
from collections import defaultdict
from contextlib import nullcontext
from types import SimpleNamespace

import torch
from torch.autograd import DeviceType, profiler

from ddp_tutorial.checking.cuda.streams import Event
from ddp_tutorial.instrumenting.patching import intercept

CYCLES_PER_SECOND = 1.5e9
GPU_WORK = "stand-in GPU work"
SLEEP = "stand-in GPU sleep "


class Queue:
    busy_until = 0.0

    def end(self):
        return max(time.perf_counter(), self.busy_until)

    def sleep(self, cycles):
        seconds = cycles / CYCLES_PER_SECOND
        delay = max(0.0, self.busy_until - time.perf_counter())
        with profiler.record_function(f"{SLEEP}{delay} {seconds}"):
            self.busy_until = self.end() + seconds

    def wait(self):
        wait_until(self.busy_until)


QUEUE = Queue()


def wait_until(moment):
    if (seconds := moment - time.perf_counter()) > 0:
        time.sleep(seconds)


def marked_as_gpu_work():
    return profiler.record_function(GPU_WORK) if profiler._is_profiler_enabled else nullcontext()


def kernel_of(operator, start, end):
    return SimpleNamespace(
        name=lambda: "stand-in kernel",
        device_type=lambda: DeviceType.CUDA,
        is_user_annotation=lambda: False,
        linked_correlation_id=operator.correlation_id,
        start_ns=lambda: start,
        end_ns=lambda: end,
    )


def kernels_of_thread(events):
    """An operator on GPU tensors gets a kernel, from the end of its last child to its own end."""
    events = sorted(events, key=lambda event: (event.start_ns(), -event.end_ns()))
    kernel_starts = {}
    parents = []
    for event in events:
        while parents and parents[-1].end_ns() < event.end_ns():
            parents.pop()
        if parents and parents[-1] in kernel_starts:
            kernel_starts[parents[-1]] = event.end_ns()
        if event.name().startswith("aten::") and any(each.name() == GPU_WORK for each in parents):
            kernel_starts[event] = event.start_ns()
        if event.name().startswith(SLEEP):
            delay, duration = (int(float(word) * 1e9) for word in event.name().split()[-2:])
            yield kernel_of(event, event.start_ns() + delay, event.start_ns() + delay + duration)
        parents.append(event)
    for operator, start in kernel_starts.items():
        yield kernel_of(operator, start, operator.end_ns())


class ResultsWithKernels:
    def __init__(self, results):
        self.results = results

    def __getattr__(self, name):
        return getattr(self.results, name)

    def events(self):
        events = self.results.events()
        threads = defaultdict(list)
        for event in events:
            threads[event.start_thread_id()].append(event)
        return events + [kernel for own in threads.values() for kernel in kernels_of_thread(own)]


def simulate_timing():
    torch.cuda._sleep = QUEUE.sleep
    Event.record = lambda event, stream=None: setattr(event, "timestamp", QUEUE.end())
    Event.query = lambda event: event.timestamp <= time.perf_counter()
    Event.synchronize = lambda event: wait_until(event.timestamp)

    @intercept(Event, "elapsed_time")
    def elapsed_time(original, start, end):
        if not (start.query() and end.query()):
            raise RuntimeError("Both events must be completed before calculating elapsed time.")
        return original(start, end)

    @intercept(torch.profiler.profile, "__init__")
    def create_profiler(original, profile, **kwargs):
        original(profile, **kwargs)
        profile.traces_gpu = torch.profiler.ProfilerActivity.CUDA in kwargs.get("activities", ())

    @intercept(torch.profiler.profile, "stop")
    def stop_profiler(original, profile):
        original(profile)
        if profile.traces_gpu and profile.profiler and profile.profiler.kineto_results:
            QUEUE.wait()
            profile.profiler.kineto_results = ResultsWithKernels(profile.profiler.kineto_results)

    @intercept(profiler.profile, "_parse_kineto_results")
    def parse(original, profile, results, *args, **kwargs):
        """Only the raw results have kernels. The parser needs more fields than they have."""
        return original(profile, getattr(results, "results", results), *args, **kwargs)
