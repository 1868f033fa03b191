"""What is to be run, and how. The checker writes it down, and each process reads it."""

import pickle
from dataclasses import dataclass
from enum import Enum
from pathlib import Path

LAUNCHERS = ("torchrun", "python", "slurm")
DEFAULT_TIMEOUT = 300  # Seconds.
SCRATCH_VARIABLE = "DDP_TUTORIAL_CHECK"  # Tells a process that the script starts where the plan is.
GENTLE_FACTOR = 6  # How many times longer a run may take when it is cut gently.


class Cutting(Enum):
    FREELY = "freely"
    GENTLY = "gently"  # Epochs are longer, evaluations run whole, and no loop skips ahead.
    NEVER = "never"


@dataclass(frozen=True)
class Plan:
    script: Path  # For a module, its file.
    args: tuple[str, ...]
    nodes: int
    nproc_per_node: int
    launcher: str
    timeout: float
    module: str | None = None
    own_package: Path | None = None  # A module's package is the user's, even if it is installed.
    cutting: Cutting = Cutting.FREELY

    @property
    def size(self) -> int:
        return self.nodes * self.nproc_per_node

    @property
    def processes(self) -> int:
        """How many the checker starts."""
        return 1 if self.launcher == "python" else self.size

    @property
    def gpus(self) -> int:
        """On a node. A script that starts its own processes has them all on one."""
        return self.size if self.launcher == "python" else self.nproc_per_node


@dataclass(frozen=True)
class Scratch:
    """The temporary folder of one run."""

    root: Path

    @property
    def journals(self) -> Path:
        return self.root / "journals"

    @property
    def shadow(self) -> Path:
        """What the script writes to /a/b goes to shadow/a/b."""
        return self.root / "shadow"

    @property
    def deleted(self) -> Path:
        return self.root / "deleted"

    @property
    def decisions(self) -> Path:
        return self.root / "decisions"

    @property
    def temp(self) -> Path:
        return self.root / "tmp"

    @property
    def programs(self) -> Path:
        return self.root / "bin"

    def prepare(self, plan: Plan) -> None:
        folders = self.journals, self.shadow, self.deleted, self.decisions, self.temp, self.programs
        for folder in folders:
            folder.mkdir()
        (self.root / "plan").write_bytes(pickle.dumps(plan))

    def plan(self) -> Plan:
        plan: Plan = pickle.loads((self.root / "plan").read_bytes())
        return plan
