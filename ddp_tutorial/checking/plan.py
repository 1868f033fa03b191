"""The settings of one run. The checker saves them, and the script's processes load them."""

import pickle
import shutil
from dataclasses import dataclass, field
from enum import Enum
from pathlib import Path

from ddp_tutorial.checking.events import StoredBatch
from ddp_tutorial.instrumenting.invocation import Invocation
from ddp_tutorial.instrumenting.scratch import Scratch

LAUNCHERS = ("torchrun", "python", "slurm")
NODE_RANK = "${node_rank}"  # In an argument, this stands for the number of the node.
DEFAULT_TIMEOUT = 300  # Seconds.
RELAXED_FACTOR = 6  # How many times longer loops may run under Truncation.RELAXED.


class Truncation(Enum):
    """How early the script's loops are ended."""

    NORMAL = "normal"
    RELAXED = "relaxed"  # Epochs are longer, evaluations run in full, and no loop skips ahead.
    NONE = "none"


@dataclass
class History:
    """What the runs of one check share. A plan made with `replace` has the same object."""

    deadline: float | None = None  # The first run sets it, so one --timeout covers all runs.
    timed_out: bool = False
    purposes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Replay:
    """The weights and batches that a single process is given in place of its own."""

    weights: dict[int, Path]
    batches: dict[tuple[int, int], list[StoredBatch]]  # The parts to join, by pass and position.


@dataclass(frozen=True)
class Plan(Invocation):
    nodes: int
    nproc_per_node: int
    launcher: str
    timeout: float
    truncation: Truncation = Truncation.NORMAL
    purpose: str = ""  # Completes the report's sentence "The script was run again ...".
    history: History = field(default_factory=History, compare=False)
    stop_after_steps: int | None = None  # An experiment ends as soon as it has its evidence.
    resume_args: tuple[str, ...] | None = None  # Added to `args` to make the script resume.
    files_from: Path | None = None  # A resumed run starts with this ScratchDir's files.
    first_step_only: bool = False  # One step, without random numbers or batch statistics.
    replay: Replay | None = None

    @property
    def world_size(self) -> int:
        return self.nodes * self.nproc_per_node

    @property
    def simulated_nodes(self) -> int:
        """A script that spawns its own ranks gets one node, unless it is told its node's number."""
        if self.launcher == "python" and not any(NODE_RANK in arg for arg in self.args):
            return 1
        return self.nodes

    @property
    def process_count(self) -> int:
        """The number of processes that the checker itself starts."""
        return self.simulated_nodes if self.launcher == "python" else self.world_size

    def node_of(self, process_index: int) -> int:
        return process_index if self.launcher == "python" else process_index // self.nproc_per_node

    @property
    def gpus_per_node(self) -> int:
        return self.world_size // self.simulated_nodes


@dataclass(frozen=True)
class ScratchDir(Scratch):
    """The temporary folder of one run, with the checker's own files."""

    @property
    def event_logs(self) -> Path:
        return self.root / "event_logs"

    @property
    def decisions(self) -> Path:
        """The ranks' shared decisions on when to end each loop."""
        return self.root / "decisions"

    @property
    def first_step(self) -> Path:
        """The weights and batches of the first step."""
        return self.root / "first_step"

    @property
    def bin(self) -> Path:
        return self.root / "bin"

    @property
    def saves(self) -> Path:
        """A marker file for each step count at which some rank saved a checkpoint."""
        return self.root / "saves"

    @property
    def interrupted(self) -> "ScratchDir":
        """The files that the script would have left if it had been killed just after a save."""
        return ScratchDir(self.root / "interrupted")

    @property
    def training_began(self) -> Path:
        """A marker file from the first step. Anything older is not a checkpoint."""
        return self.saves / "training-began"

    @property
    def summary(self) -> Path:
        """In `interrupted`, this says when the files were copied. It is written last."""
        return self.root / "summary.json"

    def copy_files_from(self, other: "ScratchDir") -> None:
        shutil.copytree(other.overlay, self.overlay, symlinks=True, dirs_exist_ok=True)
        shutil.copytree(other.deleted, self.deleted, dirs_exist_ok=True)

    def prepare(self, plan: Plan) -> None:
        self.make_folders()
        for folder in self.event_logs, self.decisions, self.bin, self.saves, self.first_step:
            folder.mkdir()
        if plan.files_from:
            self.copy_files_from(ScratchDir(plan.files_from))
        (self.root / "plan").write_bytes(pickle.dumps(plan))

    def plan(self) -> Plan:
        plan: Plan = pickle.loads((self.root / "plan").read_bytes())
        return plan
