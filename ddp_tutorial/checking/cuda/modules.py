"""Patches the parts of torch that fail without a GPU, or that would be too slow on a CPU."""

import inspect
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.nn.parallel import DistributedDataParallel

from ddp_tutorial.checking.cuda.gpus import SimulatedGpus
from ddp_tutorial.checking.patching import Function, intercept, set_attributes


def patch_modules_for_cpu(gpus: SimulatedGpus) -> None:
    @intercept(DistributedDataParallel, "__init__")
    def ddp_init(original: Function, *args: Any, **kwargs: Any) -> None:
        call = inspect.signature(original).bind(*args, **kwargs)
        call.arguments.pop("output_device", None)
        for device in call.arguments.pop("device_ids", None) or ():
            if (index := gpus.index_of(device)) is not None:
                gpus.on_transfer(call.arguments["module"], index)
        original(*call.args, **call.kwargs)

    # SyncBatchNorm needs CUDA, so use plain BatchNorm. No rule depends on its output values.
    set_attributes(nn.SyncBatchNorm, forward=nn.modules.batchnorm._BatchNorm.forward)
    set_attributes(
        DistributedDataParallel, _passing_sync_batchnorm_handle=lambda ddp_model, module: None
    )

    @intercept(DeviceMesh, "__init__")
    def mesh(
        original: Function, mesh: DeviceMesh, device_type: str, *args: Any, **kwargs: Any
    ) -> None:
        original(mesh, "cpu", *args, **kwargs)

    torch.compiler.set_stance("force_eager")

    @intercept(torch, "compile")
    def compile_eagerly(original: Function, model: Any = None, **kwargs: Any) -> Any:
        return original(model, backend="eager")
