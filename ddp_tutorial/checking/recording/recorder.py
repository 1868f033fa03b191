"""Writes this process's events to its event log, and finds the user's line behind each event."""

import os
import pickle
import sys
from dataclasses import dataclass, field
from pathlib import Path
from types import FrameType

from ddp_tutorial.checking.events import LoopRun, Note
from ddp_tutorial.checking.plan import Plan, ScratchDir
from ddp_tutorial.instrumenting.user_code import user_file_filter
from ddp_tutorial.instrumenting.wording import Location

CHECKER = tuple(str(Path(__file__).parents[2] / name) for name in ("checking", "instrumenting"))
STACK_DEPTH = 3


@dataclass
class Counts:
    forwards: int = 0
    inferences: int = 0  # Forward passes without gradients.
    backwards: int = 0
    steps: int = 0
    collectives: int = 0
    fetches: int = 0  # Batches fetched from loaders that may be truncated.
    loader_passes: int = 0  # Completed passes over loaders.
    training_loops: int = 0  # Completed loops that contained a training step.

    def since(self, start: "Counts") -> "Counts":
        return Counts(*(now - then for now, then in zip(vars(self).values(), vars(start).values())))


@dataclass(eq=False)
class Recorder:
    """One per process. It also holds the state that the hooks share."""

    plan: Plan
    scratch: ScratchDir
    counts: Counts = field(default_factory=Counts)
    # The current iteration of each running loop.
    iterations: dict[LoopRun, int] = field(default_factory=dict)
    loader_pass: int | None = None  # The loader pass that supplied the latest batch.
    jumps: int = 0  # How often a loop has skipped ahead.
    in_forward: bool = False
    in_backward: bool = False
    in_fetch: bool = False
    has_pending_gradients: bool = False
    noted: set[str] = field(default_factory=set)

    def __post_init__(self) -> None:
        self.is_user_file = user_file_filter(self.plan)
        # Keep the unpatched function, from before the overlay is installed.
        self.open_file = os.open

    @property
    def in_top_level_code(self) -> bool:
        """True outside forward passes, backward passes and data loading."""
        return not (self.in_forward or self.in_backward or self.in_fetch)

    def write(self, event: object, pid: int | None = None) -> None:
        """Append an event to the log.

        The write is unbuffered because the process may be killed, and the file is reopened each
        time because the process may have forked.
        """
        path = f"{self.scratch.event_logs}/{pid or os.getpid()}"
        file = self.open_file(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
        try:
            os.write(file, pickle.dumps(event))
        finally:
            os.close(file)

    def note(self, subject: str) -> None:
        if subject not in self.noted:
            self.noted.add(subject)
            self.write(Note(subject, self.current_location(), self.counts.steps))

    def stack(
        self, frame: FrameType | None = None, length: int = STACK_DEPTH
    ) -> tuple[Location, ...]:
        """Return the user's frames on the call stack, innermost first."""
        locations: list[Location] = []
        frame = frame or sys._getframe(1)
        while frame and len(locations) < length:
            if self.is_user_file(frame.f_code.co_filename):
                locations.append(Location(frame.f_code.co_filename, frame.f_lineno or 1))
            frame = frame.f_back
        return tuple(locations) or (Location(str(self.plan.script), 1),)

    def current_location(self) -> Location:
        return self.stack(length=1)[0]
