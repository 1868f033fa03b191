"""Monitor several child processes: read their output, record their exits, and kill them."""

import math
import queue
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import IO, Generic, NamedTuple, Protocol, TypeVar

EXIT_TIMEOUT = 10  # Seconds to wait for a killed process to exit.


class Process(Protocol):
    def wait(self) -> int: ...
    def kill(self) -> None: ...


P = TypeVar("P", bound=Process)


class Exit(NamedTuple):
    code: int
    time: float


class Supervisor(Generic[P]):
    """Processes are numbered in the order in which they are passed to `watch`.

    Background threads only put events on a queue. `wait_until` handles the events on the calling
    thread, so that all output is printed by the cell that started the processes.
    """

    def __init__(self) -> None:
        self.processes: list[P] = []
        self.open_outputs: set[int] = set()  # The processes whose output is not yet at EOF.
        self.exits: dict[int, Exit] = {}
        self.waiters: list[threading.Thread] = []
        # Bounded, so a process that floods its output is slowed instead of filling the memory.
        self.events: queue.Queue[Callable[[], object]] = queue.Queue(maxsize=1000)
        self.closed = False

    def on_line(self, number: int, line: str) -> None:
        """Handle one complete line of output from process `number`."""
        raise NotImplementedError

    def watch(self, process: P, output: IO[bytes]) -> None:
        number = len(self.processes)
        self.processes.append(process)
        self.open_outputs.add(number)
        waiter = threading.Thread(target=self.await_exit, args=[number], daemon=True)
        waiter.start()
        self.waiters.append(waiter)
        threading.Thread(target=self.read_lines, args=[number, output], daemon=True).start()

    def await_exit(self, number: int) -> None:
        code = self.processes[number].wait()
        self.post(partial(self.exits.setdefault, number, Exit(code, time.time())))

    def read_lines(self, number: int, output: IO[bytes]) -> None:
        with output:
            for line in output:
                # If a line redraws itself with carriage returns, keep only its final state.
                text = line.decode(errors="replace").rstrip("\r\n").rpartition("\r")[2]
                self.post(partial(self.on_line, number, text))
        self.post(partial(self.open_outputs.discard, number))

    def post(self, event: Callable[[], object]) -> None:
        while not self.closed:
            with suppress(queue.Full):
                self.events.put(event, timeout=0.2)
                return

    def wait_until(self, condition: Callable[[], object], seconds: float | None) -> bool:
        """Handle events until `condition()` is true. Return False on a timeout."""
        deadline = math.inf if seconds is None else time.monotonic() + seconds
        while not condition():
            remaining = deadline - time.monotonic()
            if remaining <= 0:
                return False
            self.process_events(timeout=min(remaining, 0.05))
        return True

    def process_events(self, timeout: float) -> None:
        with suppress(queue.Empty):
            event = self.events.get(timeout=timeout)
            event()
            for _ in range(self.events.qsize()):
                event = self.events.get_nowait()
                event()

    def running(self) -> list[int]:
        return [number for number in range(len(self.processes)) if number not in self.exits]

    def kill_running(self) -> None:
        for number in self.running():
            self.processes[number].kill()

    def close(self, *, wait: bool = True) -> None:
        """Stop handling events, and kill the processes that are still running."""
        self.closed = True
        self.kill_running()
        if wait:
            for waiter in self.waiters:
                waiter.join(EXIT_TIMEOUT)
