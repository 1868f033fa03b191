"""Records when the training thread enters and leaves each phase of a step."""

import time
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, NamedTuple

import torch

from ddp_tutorial.profiling.measurements import Loader
from ddp_tutorial.profiling.measuring.stacks import Stack


@dataclass(eq=False)
class Call:
    """One call that a hook saw: a fetch, a forward or backward pass, a collective or an update."""

    phase: str
    stack: Stack
    samples: int = 0
    elements: int = 0
    # For a fetch:
    loader: Loader | None = None
    starts_epoch: bool = False
    epoch: int = 0  # The same for all the calls of one pass over a loader.
    # For a forward pass:
    is_training: bool = False  # Gradients are on, and the model is in training mode.
    is_eval_mode: bool = False
    is_trained_model: bool = False  # As opposed to a frozen one, such as a teacher.
    # For a collective:
    enclosing_phase: str = ""
    # For a backward pass:
    all_reduces: bool = False


class Sample(NamedTuple):
    """Where the training thread was at one moment."""

    time: float
    stack: Stack


@dataclass(eq=False)
class Segment:
    """A stretch of time inside one call, or between calls. It lasts until the next segment."""

    call: Call | None
    step: int
    host_start: float
    event: Any  # On a GPU, a CUDA event that marks the same point in the device's work.
    start: float = 0.0  # When the device got here, by the host's clock.
    seconds: float = 0.0
    samples: list[Sample] = field(default_factory=list)


class Timeline:
    def __init__(self) -> None:
        self.open_calls: list[Call] = []
        self.segments: list[Segment] = []
        self.steps = 0
        self.is_recording = False
        self.gpu: torch.device | None = None

    def enter(self, call: Call) -> None:
        self.open_calls.append(call)
        self.start_segment()

    def leave(self, call: Call) -> None:
        """Also leave any call inside this one, which an exception may have cut short."""
        if call in self.open_calls:
            del self.open_calls[self.open_calls.index(call) :]
            self.start_segment()

    def start_segment(self) -> None:
        if not self.is_recording:
            return
        event = None
        if self.gpu is not None:
            if torch.cuda.is_current_stream_capturing():
                return
            # Recording an event does not wait for the GPU. Its time is read after the last step.
            event = torch.cuda.Event(enable_timing=True)
            event.record(torch.cuda.current_stream(self.gpu))
        call = self.open_calls[-1] if self.open_calls else None
        self.segments.append(Segment(call, self.steps, time.perf_counter(), event))

    def stop(self) -> None:
        """End the recording, and work out when each segment began and how long it took."""
        if self.gpu is not None:
            torch.cuda.synchronize(self.gpu)
        # The GPU is idle now, so this segment starts at the same time on the host and the device.
        self.start_segment()
        self.is_recording = False
        last = self.segments[-1]
        if self.gpu is not None:
            last.event.synchronize()
        for segment in self.segments:
            if self.gpu is None:
                segment.start = segment.host_start
            else:
                segment.start = last.host_start - segment.event.elapsed_time(last.event) / 1000
        for segment, following in pairwise(self.segments):
            # An event on a side stream can be reached before an earlier one on the main stream.
            following.start = max(following.start, segment.start)
            segment.seconds = following.start - segment.start
