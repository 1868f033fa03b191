"""Streams and events that never wait, because operations on the CPU are synchronous."""

import itertools
import time
from typing import Any, ClassVar

import torch

from ddp_tutorial.checking.cuda.gpus import SimulatedGpus


class Event:
    def __init__(self, *args: object, **kwargs: object) -> None:
        self.timestamp = 0.0

    def record(self, stream: object = None) -> None:
        self.timestamp = time.perf_counter()

    def elapsed_time(self, end_event: "Event") -> float:
        return 1000 * (end_event.timestamp - self.timestamp)

    def query(self) -> bool:
        return True

    def wait(self, stream: object = None) -> None:
        pass

    synchronize = wait


class Stream:
    gpus: ClassVar[SimulatedGpus]
    ids = itertools.count(1)

    def __init__(self, device: object = None, priority: int = 0, **kwargs: object) -> None:
        self.device_index = self.gpus.index_or_current(device)
        self.device = torch.device("cuda", self.device_index)
        self.priority = priority
        self.stream_id = self.cuda_stream = next(self.ids)
        self.previous_devices: list[int] = []

    def __enter__(self) -> "Stream":
        """Entering a stream also makes its GPU the current one."""
        self.previous_devices.append(self.gpus.current)
        self.gpus.current = self.device_index
        return self

    def __exit__(self, *error: object) -> None:
        self.gpus.current = self.previous_devices.pop()

    def record_event(self, event: Any = None) -> Any:
        event = event or Event()
        event.record(self)
        return event

    def query(self) -> bool:
        return True

    def synchronize(self, *args: object, **kwargs: object) -> None:
        pass

    wait_stream = wait_event = synchronize

    @staticmethod
    def priority_range() -> tuple[int, int]:
        return 0, -3
