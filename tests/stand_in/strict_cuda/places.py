"""Where a tensor would be: a GPU's number, or None for the CPU. Views share it, with the memory."""

import os
import sys
import weakref

import torch

from ddp_tutorial.checking import patching

TORCH = os.path.dirname(torch.__file__) + os.sep
PASSING_ON = (
    *(TORCH + name for name in ("overrides", "_tensor.py", "functional", "nn/functional", "_jit")),
    os.path.dirname(__file__),
    os.path.dirname(patching.__file__),
)
LAYERS = TORCH + "nn/modules/"


class MemoryUsed:
    """The bytes of the tensors that would be on GPUs. It knows nothing of CUDA's own needs."""

    now = peak = 0

    def take(self, memory):
        self.now += memory.nbytes()
        self.peak = max(self.peak, self.now)
        weakref.finalize(memory, self.give_back, memory.nbytes())

    def give_back(self, size):
        self.now -= size

    def forget_peak(self, device=None):
        self.peak = self.now


USED = MemoryUsed()


def memory_of(tensor):
    with torch._C.DisableTorchFunction():
        tensor = getattr(tensor, "_local_tensor", tensor)  # A DTensor's own share.
        return (tensor._values() if tensor.is_sparse else tensor).untyped_storage()


def place_of(tensor):
    return getattr(memory_of(tensor), "gpu", None)


def set_place(tensor, place):
    memory = memory_of(tensor)
    if place is not None and getattr(memory, "gpu", None) is None:
        USED.take(memory)
    memory.gpu = place


def name_of(place):
    return "cpu" if place is None else f"cuda:{place}"


def tensors_in(value):
    if isinstance(value, torch.Tensor):
        return [value]
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in tensors_in(item)]
    return []


def is_users_call():
    """Whether the code that made the present call believes in the GPUs.

    torch's layers do. Its optimizers, DDP and the rest are told the truth, or they would call CUDA.
    """
    frame = sys._getframe(1)
    while frame.f_back and frame.f_code.co_filename.startswith(PASSING_ON):
        frame = frame.f_back
    file = frame.f_code.co_filename
    return not file.startswith(TORCH) or file.startswith(LAYERS)


def keep_places_in_files(gpus):
    def label(memory):
        place = getattr(memory, "gpu", None)
        return None if place is None else name_of(place)

    def restore(memory, location):
        place = gpus.index_of(location)
        if place is None:
            return None
        if place >= len(gpus.visible()):
            raise RuntimeError("Attempting to deserialize object on a CUDA device that is missing")
        memory.gpu = place
        return memory

    torch.serialization.register_package(1, label, restore)
