"""Simulates broken GPUs with the checker's CUDA stand-in. Call it inside a rank."""

from types import SimpleNamespace

import torch
import torch.distributed as dist

from ddp_tutorial.checking.cuda.gpus import SimulatedGpus
from ddp_tutorial.checking.cuda.queries import mock_cuda_api
from ddp_tutorial.checking.cuda.tensors import keep_tensors_on_cpu

# These messages are copied from torch's libc10_cuda and from the CUDA runtime.
OLD_DRIVER = "The NVIDIA driver on your system is too old (found version 12020). Please update"
NO_KERNEL = "CUDA error: no kernel image is available for execution on the device\nSearch for"
BUSY = "CUDA error: CUDA-capable device(s) is/are busy or unavailable\nSearch for"
CARDS = {  # Each GPU's compute capability, and the error that an operation on it raises.
    "A100": ((8, 0), None),
    "V100": ((7, 0), NO_KERNEL),
    "RTX 5090": ((12, 0), NO_KERNEL),
    "busy H100": ((9, 0), BUSY),
}


def pretend_gpus(*cards, driver_error=None):
    """Return a set that collects the GPUs used. The GPUs have no UUID, like some AMD cards."""
    touched = set()

    def on_transfer(tensor, index):
        touched.add(index)
        if error := CARDS[cards[index]][1]:
            raise RuntimeError(error)

    def start_cuda():
        if driver_error:
            raise RuntimeError(driver_error)

    def properties(index=None):
        index = gpus.current if index is None else index
        major, minor = CARDS[cards[index]][0]
        slot = {"uuid": "", "pci_domain_id": 0, "pci_bus_id": index, "pci_device_id": 0}
        return SimpleNamespace(name=cards[index], major=major, minor=minor, **slot)

    gpus = SimulatedGpus(len(cards), touched.add, on_transfer)
    mock_cuda_api(gpus)
    keep_tensors_on_cpu(gpus)
    torch.version.cuda = "13.0"
    torch.cuda.init, torch.cuda.get_device_properties = start_cuda, properties
    torch.cuda.get_device_name = lambda index: cards[index]
    join = dist.init_process_group
    dist.init_process_group = lambda backend, device_id, **options: join("gloo", **options)
    return touched
