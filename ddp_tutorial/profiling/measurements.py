"""What one rank measured. It travels between nodes as JSON."""

import json
from dataclasses import asdict, dataclass, field
from typing import Any

from ddp_tutorial.instrumenting.wording import Location

DATA = "data"
FORWARD = "forward"
BACKWARD = "backward"
WAITING = "waiting"
OPTIMIZER = "optimizer"
BETWEEN = "between"
PHASES = (DATA, FORWARD, BACKWARD, WAITING, OPTIMIZER, BETWEEN)


@dataclass
class StepTimes:
    number: int  # Counted from the script's first optimizer step, so it is the same on all ranks.
    seconds: dict[str, float] = field(default_factory=lambda: dict.fromkeys(PHASES, 0.0))
    loaded_samples: int = 0  # According to the batches that a DataLoader returned.
    input_samples: int = 0  # According to the model's inputs.
    input_elements: int = 0
    all_reduces: int = 0  # The backward passes in which DDP all-reduced the gradients.
    forward_wait_seconds: float = 0.0  # The part of WAITING that was inside a forward pass.
    other_wait_seconds: float = 0.0  # The part that was in neither a forward nor a backward pass.
    loader_seconds: float = 0.0  # The part of DATA that was spent in a DataLoader.
    epoch_start_seconds: float = 0.0  # The part of that which was for an epoch's first batch.


@dataclass
class HotLine:
    """A line of the user's code, and the time of one phase that it accounts for."""

    phase: str
    file: str
    line: int
    seconds: float  # In an average step.
    steps: int  # How many of the steps it was seen in.

    @property
    def location(self) -> Location:
        return Location(self.file, self.line)


@dataclass(frozen=True)
class Loader:
    file: str
    line: int
    workers: int
    prefetch_depth: int  # How many batches its workers may have ready.
    is_persistent: bool


@dataclass
class GpuWork:
    """What torch's profiler saw on the GPU, in seconds of an average step."""

    kernel_seconds: float  # Without NCCL's kernels, which also run while they wait.
    fp32_seconds: float  # Matrix multiplications and convolutions without tensor cores.
    tf32_seconds: float  # Those that used them, but in TF32.


@dataclass
class Measurement:
    rank: int
    world_size: int | None  # None if the script has no process group.
    host: str
    device: str
    cores: int
    peak_memory: int
    steps: list[StepTimes]
    hot_lines: list[HotLine]  # The costliest first.
    host_syncs: list[HotLine]  # `seconds` is the time for which the host was blocked there.
    loader: Loader | None
    gpu_work: GpuWork | None
    skipped_command: str | None  # The line of the first shell command that was skipped.

    def hottest(self, phase: str) -> HotLine | None:
        return next((line for line in self.hot_lines if line.phase == phase), None)

    def to_json(self) -> bytes:
        return json.dumps(asdict(self)).encode()

    @classmethod
    def from_json(cls, data: bytes) -> "Measurement":
        fields: dict[str, Any] = json.loads(data)
        fields["steps"] = [StepTimes(**step) for step in fields["steps"]]
        for name in ("hot_lines", "host_syncs"):
            fields[name] = [HotLine(**line) for line in fields[name]]
        fields["loader"] = fields["loader"] and Loader(**fields["loader"])
        fields["gpu_work"] = fields["gpu_work"] and GpuWork(**fields["gpu_work"])
        return cls(**fields)
