"""Reads the event logs of the script's processes while they are still being written."""

import pickle
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from ddp_tutorial.checking.events import Note, ProcessGroupInit, ScriptEnded, Stalled

E = TypeVar("E")


class EventLog:
    """The events that one process has written."""

    def __init__(self, path: Path) -> None:
        self.path, self.pid = path, int(path.name)
        self.events: list[Any] = []
        self.by_type: dict[type, list[Any]] = defaultdict(list)
        self.position = 0

    def read_new_events(self) -> None:
        with self.path.open("rb") as file, suppress(EOFError, pickle.UnpicklingError):
            file.seek(self.position)
            while True:  # Stop at the end of the file, or at a partly written event.
                event = pickle.load(file)
                self.position = file.tell()
                self.events.append(event)
                self.by_type[type(event)].append(event)

    def events_of(self, event_type: type[E]) -> list[E]:
        return self.by_type[event_type]

    def last_event(self, event_type: type[E]) -> E | None:
        return self.by_type[event_type][-1] if self.by_type[event_type] else None

    def note(self, subject: str) -> Note | None:
        return next((note for note in self.events_of(Note) if note.subject == subject), None)

    @property
    def group_init(self) -> ProcessGroupInit:
        return self.events_of(ProcessGroupInit)[-1]

    @property
    def rank(self) -> int:
        return self.group_init.rank

    @property
    def succeeded(self) -> bool:
        end = self.last_event(ScriptEnded)
        return end is not None and not end.error

    @property
    def is_waiting(self) -> bool:
        latest = self.events[-1]
        return isinstance(latest, Stalled) and latest.waits_for_peers


class EventLogs:
    """The event logs of all processes in a run."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.by_pid: dict[int, EventLog] = {}

    def read_new_events(self) -> None:
        for path in self.folder.iterdir():
            log = self.by_pid.setdefault(int(path.name), EventLog(path))
            log.read_new_events()

    def initialized(self) -> list[EventLog]:
        """The logs of the processes that called `init_process_group`."""
        return [log for log in self.by_pid.values() if log.events_of(ProcessGroupInit)]

    def ranks(self) -> list[EventLog]:
        """One log per rank. If the script started its ranks more than once, use the latest."""
        latest = {log.rank: log for log in sorted(self.initialized(), key=lambda log: log.pid)}
        return [latest[rank] for rank in sorted(latest)]
