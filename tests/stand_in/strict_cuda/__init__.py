"""A strict version of the checker's CUDA stand-in, which rejects what a real GPU would reject.

Tensors stay on the CPU, and each is tagged with the GPU that it would be on. That is enough to
detect mixed devices, CPU tensors in NCCL collectives, and host-device synchronization. No CUDA or
NCCL code runs, so it shows nothing about speed or rounding. Its memory figures count only tensors.
"""

import os

import torch

# Import torch._dynamo before patching, because it lists torch's functions at import time.
import torch._dynamo
import torch.distributed.nn

from ddp_tutorial.checking.cuda.gpus import SimulatedGpus
from ddp_tutorial.checking.cuda.modules import patch_modules_for_cpu
from ddp_tutorial.checking.cuda.queries import mock_cuda_api, mock_function
from ddp_tutorial.checking.cuda.tensors import keep_tensors_on_cpu
from ddp_tutorial.instrumenting import user_code
from ddp_tutorial.instrumenting.patching import intercept
from strict_cuda.collectives import simulate_nccl
from strict_cuda.devices import USED, keep_devices_in_files
from strict_cuda.operations import enforce_devices
from strict_cuda.pinning import track_pinned_memory
from strict_cuda.sharding import track_sharded_weights
from strict_cuda.timing import simulate_timing


def install(count):
    def require_gpu(index):
        if index >= len(gpus.visible()):
            raise RuntimeError("CUDA error: invalid device ordinal")

    # It stands in for torch's code, so no report should name a line of it.
    user_code.LIBRARIES += (os.path.dirname(__file__) + os.sep,)
    gpus = SimulatedGpus(count, require_gpu, lambda tensor, index: require_gpu(index))
    load = torch.load
    keep_tensors_on_cpu(gpus)
    torch.load = load  # Undo the checker's patch: a saved tensor must remember its GPU.
    keep_devices_in_files(gpus)
    mock_cuda_api(gpus)
    patch_modules_for_cpu(gpus)
    count_memory()
    simulate_timing()
    track_pinned_memory()
    track_sharded_weights(gpus)
    compute_in_low_precision()
    simulate_nccl(gpus, enforce_devices(gpus))


def count_memory():
    for kind in ("allocated", "reserved"):
        mock_function(torch.cuda, f"memory_{kind}", lambda device=None: USED.now)
        mock_function(torch.cuda, f"max_memory_{kind}", lambda device=None: USED.peak)
    mock_function(torch.cuda, "reset_peak_memory_stats", USED.reset_peak)


def compute_in_low_precision():
    """Run autocast and GradScaler in their CPU forms. The checker lets them disable themselves."""

    @intercept(torch.autocast, "__init__")
    def autocast(original, context, device_type, dtype=None, *args, **kwargs):
        if device_type == "cuda":
            device_type, dtype = "cpu", dtype or torch.float16
        original(context, device_type, dtype, *args, **kwargs)

    @intercept(torch.amp.GradScaler, "__init__")
    def scaler(original, scaler, device="cuda", *args, **kwargs):
        original(scaler, "cpu", *args, **kwargs)
