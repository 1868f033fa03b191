"""The checker's stand-in for CUDA, made strict: it refuses what a real GPU would refuse.

Tensors are on the CPU, and each carries the number of the GPU that it would be on. So it finds
mixed devices, CPU tensors given to NCCL, and waits for the GPU. It runs no kernel of CUDA's and
no line of NCCL's, and says nothing about speed or rounding. Its memory figures count tensors alone.
"""

import torch
import torch._dynamo  # It lists torch's functions as it loads, so it must see the real ones.
import torch.distributed.nn

from ddp_tutorial.checking.cuda.gpus import Gpus
from ddp_tutorial.checking.cuda.modules import let_modules_run_on_cpu
from ddp_tutorial.checking.cuda.queries import answer, answer_queries
from ddp_tutorial.checking.cuda.tensors import keep_tensors_on_cpu
from ddp_tutorial.checking.patching import around
from strict_cuda.collectives import pretend_nccl
from strict_cuda.operations import watch_operations
from strict_cuda.places import USED, keep_places_in_files
from strict_cuda.sharding import follow_sharded_weights


def install(count):
    def require_gpu(index):
        if index >= len(gpus.visible()):
            raise RuntimeError("CUDA error: invalid device ordinal")

    gpus = Gpus(count, require_gpu, lambda tensor, index: require_gpu(index))
    load = torch.load
    keep_tensors_on_cpu(gpus)
    torch.load = load  # Here a file remembers its GPU, as a real one does.
    keep_places_in_files(gpus)
    answer_queries(gpus)
    let_modules_run_on_cpu(gpus)
    count_memory()
    follow_sharded_weights(gpus)
    compute_in_low_precision()
    pretend_nccl(gpus, watch_operations(gpus))


def count_memory():
    for kind in ("allocated", "reserved"):
        answer(torch.cuda, f"memory_{kind}", lambda device=None: USED.now)
        answer(torch.cuda, f"max_memory_{kind}", lambda device=None: USED.peak)
    answer(torch.cuda, "reset_peak_memory_stats", USED.forget_peak)


def compute_in_low_precision():
    """The checker lets these switch themselves off. Here their CPU forms do the work."""

    @around(torch.autocast, "__init__")
    def autocast(start, context, device_type, dtype=None, *args, **options):
        if device_type == "cuda":
            device_type, dtype = "cpu", dtype or torch.float16
        start(context, device_type, dtype, *args, **options)

    @around(torch.amp.GradScaler, "__init__")
    def scaler(start, scaler, device="cuda", *args, **options):
        start(scaler, "cpu", *args, **options)
