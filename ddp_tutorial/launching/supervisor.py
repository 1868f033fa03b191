"""The one supervisor: it hears what several processes print, sees them exit, and ends them."""

import math
import queue
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import IO, Generic, NamedTuple, Protocol, TypeVar

EXIT_LIMIT = 10  # Seconds for a killed process to go.


class Process(Protocol):
    def wait(self) -> int: ...
    def kill(self) -> None: ...


P = TypeVar("P", bound=Process)


class Exit(NamedTuple):
    code: int
    time: float


class Supervisor(Generic[P]):
    """Processes are known by number, in the order in which they were given to `watch`.

    Threads only queue what happens. `relay` acts on it, so that all printing is done by the cell.
    """

    def __init__(self) -> None:
        self.processes: list[P] = []
        self.open_outputs: set[int] = set()  # Those whose output has not ended.
        self.exits: dict[int, Exit] = {}
        self.waiters: list[threading.Thread] = []
        # Bounded, so a process that floods its output is slowed instead of filling the memory.
        self.events: queue.Queue[Callable[[], object]] = queue.Queue(maxsize=1000)
        self.closed = False

    def on_line(self, number: int, line: str) -> None:
        """What to do with a whole line of output."""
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
                # Of a line that redraws itself, keep the last state.
                text = line.decode(errors="replace").rstrip("\r\n").rpartition("\r")[2]
                self.post(partial(self.on_line, number, text))
        self.post(partial(self.open_outputs.discard, number))

    def post(self, event: Callable[[], object]) -> None:
        while not self.closed:
            with suppress(queue.Full):
                self.events.put(event, timeout=0.2)
                return

    def wait_until(self, until: Callable[[], object], seconds: float | None) -> bool:
        """Act on events until the condition holds. False if the time ran out first."""
        deadline = math.inf if seconds is None else time.monotonic() + seconds
        while not until():
            left = deadline - time.monotonic()
            if left <= 0:
                return False
            self.act_on_events(patience=min(left, 0.05))
        return True

    def act_on_events(self, patience: float) -> None:
        with suppress(queue.Empty):
            event = self.events.get(timeout=patience)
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
        """Stop listening, and leave no process running."""
        self.closed = True
        self.kill_running()
        if wait:
            for waiter in self.waiters:
                waiter.join(EXIT_LIMIT)
