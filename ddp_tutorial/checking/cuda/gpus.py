"""The state of one process's simulated GPUs."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch


@dataclass
class SimulatedGpus:
    gpus_on_node: int
    on_select: Callable[[int], None]  # Called with the index when the script selects a GPU.
    on_transfer: Callable[[Any, int], None]  # Called with a tensor or module, and its target GPU.
    current: int = 0
    seed: int | None = None

    def visible(self) -> list[str]:
        """Read CUDA_VISIBLE_DEVICES on every call, because the script may set it itself."""
        listed = os.environ.get("CUDA_VISIBLE_DEVICES")
        if listed is None:
            return [str(number) for number in range(self.gpus_on_node)]
        names = [name.strip() for name in listed.split(",")]
        return [name for name in names if name not in ("", "-1")][: self.gpus_on_node]

    def name_of(self, index: int) -> str:
        """The physical GPU behind `cuda:index`, as CUDA_VISIBLE_DEVICES names it."""
        visible = self.visible()
        return visible[index] if index < len(visible) else str(index)

    def index_of(self, device: object) -> int | None:
        """Return the GPU index that a device argument refers to, or None if it is not a GPU."""
        if isinstance(device, str) and device.partition(":")[0] == "cuda":
            device = torch.device(device)
        if isinstance(device, torch.device) and device.type == "cuda":
            return self.current if device.index is None else device.index
        if type(device) is int:
            return self.current if device < 0 else device  # get_device() is -1 on the CPU.
        return None

    def select(self, device: object) -> None:
        index = self.index_of(device)
        if index is not None:
            self.current = index
            self.on_select(index)
