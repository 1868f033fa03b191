"""The settings of a profile, and the files through which its ranks report to the supervisor."""

import pickle
import uuid
from dataclasses import dataclass
from pathlib import Path

from ddp_tutorial.instrumenting.invocation import Invocation
from ddp_tutorial.instrumenting.scratch import Scratch

DEFAULT_STEPS = 30
DEFAULT_TIMEOUT = 300  # Seconds without an optimizer step.


@dataclass(frozen=True)
class Plan(Invocation):
    world_size: int
    steps: int
    timeout: float
    wants_trace: bool


@dataclass(frozen=True)
class ProfileScratch(Scratch):
    """All the ranks of a node share it, so each sees the files that the others write."""

    def measurement(self, rank: int | str) -> Path:
        return self.root / f"{rank}.measurement"

    def trace(self, rank: int | str) -> Path:
        return self.root / f"{rank}.trace"

    def status(self, process: int | str) -> Path:
        """How many steps a process has taken, and which line it is at."""
        return self.root / f"{process}.status"

    def failure(self, process: int | str) -> Path:
        return self.root / f"{process}.failure"

    def matching(self, pattern: Path) -> list[Path]:
        """Return the files that match a path such as `failure("*")`, oldest first."""
        return sorted(self.root.glob(pattern.name), key=lambda path: path.stat().st_mtime_ns)

    def prepare(self, plan: Plan) -> None:
        self.make_folders()
        self.publish(self.root / "plan", pickle.dumps(plan))

    def plan(self) -> Plan:
        plan: Plan = pickle.loads((self.root / "plan").read_bytes())
        return plan

    def publish(self, path: Path, data: bytes) -> None:
        """No reader sees half a file. Unlike `atomic_write`, this never waits for the disk."""
        partial_path = self.root / uuid.uuid4().hex
        partial_path.write_bytes(data)
        partial_path.replace(path)
