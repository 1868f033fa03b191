"""The state of one process's simulated GPUs."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from ddp_tutorial.checking.cuda import SAME_ON_A_GPU

# Every `torch.device("cpu")` returns this object. That tells it from `tensor.device`, which is also
# the CPU here, but may be a GPU in a real run.
NAMED_CPU = torch.device("cpu")


@dataclass
class SimulatedGpus:
    gpus_on_node: int
    on_select: Callable[[int], None]  # Called with the index when the script selects a GPU.
    on_transfer: Callable[[Any, int], None]  # Called with a tensor or module, and its target GPU.
    current: int = 0
    latest: int | None = None  # The GPU that was last selected, or was last sent a tensor.
    seed: int | None = None
    visible_at_init: list[str] | None = None

    def visible(self) -> list[str]:
        """Read CUDA_VISIBLE_DEVICES until CUDA is initialized, because the script may set it."""
        if self.visible_at_init is not None:
            return self.visible_at_init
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
            return self.tensors_gpu if device < 0 else device  # get_device() is -1 on the CPU.
        return None

    @property
    def tensors_gpu(self) -> int:
        """The best guess at the GPU that `tensor.device` would name in a real run."""
        return self.current if self.latest is None else self.latest

    def index_or_current(self, device: object) -> int:
        """The GPU index for a function of torch.cuda, whose device argument is optional."""
        index = self.current if device is None else self.index_of(device)
        return self.tensors_gpu if index is None else index

    def select(self, device: object) -> None:
        self.current = self.latest = self.index_or_current(device)
        self.on_select(self.current)

    def set_device(self, device: object) -> None:
        """Select a GPU, and reject the arguments that torch.cuda.set_device rejects."""
        if isinstance(device, str):
            try:
                device = NAMED_CPU if device == "cpu" else torch.device(device)
            except RuntimeError as error:
                raise RuntimeError(f"{error}. {SAME_ON_A_GPU}") from None
        if device is NAMED_CPU:
            raise ValueError(f"Expected a cuda device, but got: cpu. {SAME_ON_A_GPU}")
        if device is None or device == torch.device("cuda"):
            raise ValueError(f"Expected a device with an index, but got: {device}. {SAME_ON_A_GPU}")
        self.select(device)

    def transfer(self, value: Any, index: int) -> None:
        self.latest = index
        self.on_transfer(value, index)
