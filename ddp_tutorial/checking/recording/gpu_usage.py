"""Recording which GPUs a rank would have used."""

from collections import Counter
from typing import Any

from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from ddp_tutorial.checking.cuda.gpus import SimulatedGpus
from ddp_tutorial.checking.events import GpuSelected, GpuUsed
from ddp_tutorial.checking.recording.recorder import Recorder
from ddp_tutorial.instrumenting.wording import Location


class GpuUsage:
    """Reports a GPU as used only if training happens on it. A one-off transfer is harmless."""

    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self.gpus = SimulatedGpus(
            recorder.plan.gpus_per_node, self.record_selection, self.record_transfer
        )
        self.weight_gpus = WeakIdKeyDictionary()  # Parameter -> (line that moved it, GPU).
        self.reported: set[object] = set()
        self.steps_seen: Counter[tuple[Location, str]] = Counter()
        self.last_seen: dict[tuple[Location, str], int] = {}

    def record_selection(self, index: int) -> None:
        self.gpus.visible_at_init = self.gpus.visible()  # Using a GPU initializes CUDA.
        if index not in self.reported:
            self.reported.add(index)
            self.recorder.write(
                GpuSelected(self.recorder.current_location(), index, len(self.gpus.visible()))
            )

    def record_transfer(self, value: Any, index: int) -> None:
        self.record_selection(index)
        location, gpu = self.recorder.current_location(), self.gpus.name_of(index)
        if isinstance(value, nn.Parameter):
            self.weight_gpus[value] = location, gpu
        elif isinstance(value, nn.Module):  # DDP's device_ids says that the module is on this GPU.
            for weight in value.parameters():
                self.weight_gpus.setdefault(weight, (location, gpu))
        elif self.last_seen.get((location, gpu), 0) != self.recorder.counts.steps:
            self.last_seen[location, gpu] = self.recorder.counts.steps
            self.steps_seen[location, gpu] += 1
            if self.steps_seen[location, gpu] == 3:
                self.recorder.write(GpuUsed(location, gpu, holds_model=False))

    def record_training(self, weights: list[Any]) -> None:
        placements = {self.weight_gpus.get(weight) for weight in weights} - {None}
        for placement in placements - self.reported:
            self.reported.add(placement)
            location, gpu = placement
            self.recorder.write(GpuUsed(location, gpu, holds_model=True))
