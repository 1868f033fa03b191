"""Tags each storage with a GPU index, or None for the CPU. Views share their storage's tag."""

import os
import sys
import weakref

import torch

from ddp_tutorial.checking import cuda
from ddp_tutorial.instrumenting import patching

TORCH = os.path.dirname(torch.__file__) + os.sep
PASS_THROUGH_FILES = (
    *(TORCH + name for name in ("overrides", "_tensor.py", "functional", "nn/functional", "_jit")),
    os.path.dirname(__file__),
    os.path.dirname(cuda.__file__),
    patching.__file__,
)
LAYERS = TORCH + "nn/modules/"


class MemoryUsed:
    """The bytes in tensors that would be on GPUs, without CUDA's own overhead."""

    now = peak = 0

    def allocate(self, storage):
        self.now += storage.nbytes()
        self.peak = max(self.peak, self.now)
        weakref.finalize(storage, self.free, storage.nbytes())

    def free(self, size):
        self.now -= size

    def reset_peak(self, device=None):
        self.peak = self.now


USED = MemoryUsed()


def storage_of(tensor):
    with torch._C.DisableTorchFunction():
        tensor = getattr(tensor, "_local_tensor", tensor)  # A DTensor's local shard.
        return (tensor._values() if tensor.is_sparse else tensor).untyped_storage()


def gpu_of(tensor):
    return getattr(storage_of(tensor), "gpu", None)


def set_gpu(tensor, gpu_index):
    storage = storage_of(tensor)
    if gpu_index is not None and getattr(storage, "gpu", None) is None:
        USED.allocate(storage)
    storage.gpu = gpu_index


def device_name(gpu_index):
    return "cpu" if gpu_index is None else f"cuda:{gpu_index}"


def tensors_in(value):
    if isinstance(value, torch.Tensor):
        return [value]
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in tensors_in(item)]
    return []


def is_user_call():
    """Whether the caller should see the simulated GPUs.

    User code and torch's layers should. Optimizers, DDP and the rest of torch must see CPU tensors,
    or they would call real CUDA functions.
    """
    frame = sys._getframe(1)
    while frame.f_back and frame.f_code.co_filename.startswith(PASS_THROUGH_FILES):
        frame = frame.f_back
    file = frame.f_code.co_filename
    return not file.startswith(TORCH) or file.startswith(LAYERS)


def keep_devices_in_files(gpus):
    def label(storage):
        gpu_index = getattr(storage, "gpu", None)
        return None if gpu_index is None else device_name(gpu_index)

    def restore(storage, location):
        gpu_index = gpus.index_of(location)
        if gpu_index is None:
            return None
        if gpu_index >= len(gpus.visible()):
            raise RuntimeError("Attempting to deserialize object on a CUDA device that is missing")
        storage.gpu = gpu_index
        return storage

    torch.serialization.register_package(1, label, restore)
