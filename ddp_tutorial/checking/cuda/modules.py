"""Patches the parts of torch that fail without a GPU, or that would be too slow on a CPU."""

import inspect
import os
from types import ModuleType
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from ddp_tutorial.checking.cuda.gpus import SimulatedGpus
from ddp_tutorial.instrumenting.patching import Function, intercept, set_attributes


def patch_modules_for_cpu(gpus: SimulatedGpus) -> None:
    @intercept(DistributedDataParallel, "__init__")
    def ddp_init(original: Function, *args: Any, **kwargs: Any) -> None:
        call = inspect.signature(original).bind(*args, **kwargs)
        call.arguments.pop("output_device", None)
        for device in call.arguments.pop("device_ids", None) or ():
            if (index := gpus.index_of(device)) is not None:
                gpus.transfer(call.arguments["module"], index)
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
        # A mesh selects the rank's GPU, unless the script has already used CUDA.
        if device_type == "cuda" and gpus.latest is None and gpus.visible():
            default = torch.distributed.get_rank() % len(gpus.visible())
            gpus.select(int(os.environ.get("LOCAL_RANK", default)))

    register_optimizer_step_pre_hook(disable_graph_capture)

    # On the CPU, only the math backend of scaled_dot_product_attention accepts every input.
    @intercept(torch._C, "_set_sdp_use_math")
    def keep_math_attention(original: Function, enabled: bool) -> None:
        original(True)

    torch.compiler.set_stance("force_eager")

    @intercept(torch, "compile")
    def compile_eagerly(original: Function, model: Any = None, **kwargs: Any) -> Any:
        return original(model, backend="eager")


def keep_fsdp_on_cpu(fsdp: ModuleType) -> None:
    """FSDP1 needs to be told to use the CPU. FSDP2 follows its device mesh."""

    @intercept(fsdp.FullyShardedDataParallel, "__init__")
    def init(original: Function, *args: Any, **kwargs: Any) -> None:
        call = inspect.signature(original).bind(*args, **kwargs)
        call.arguments["device_id"] = torch.device("cpu")
        if call.arguments.get("sync_module_states"):  # FSDP would insist on a GPU for this.
            set_attributes(
                fsdp._init_utils, _check_module_states_for_sync_module_states=lambda states: None
            )
        original(*call.args, **call.kwargs)


def disable_graph_capture(optimizer: Optimizer, args: object, kwargs: object) -> None:
    for group in optimizer.param_groups:
        if group.get("capturable"):
            group["capturable"] = False
            group["foreach"] = False  # It accepts a tensor as the learning rate only if capturable.
