"""Simulates NCCL with gloo, and enforces NCCL's requirements on devices."""

import inspect
import os
import socket

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d
from torch.nn.parallel import DistributedDataParallel

from ddp_tutorial.checking.patching import intercept
from ddp_tutorial.world import hold_group_until_exit
from strict_cuda.devices import device_name, gpu_of, is_user_call, tensors_in

TENSOR_COLLECTIVES = (
    *("all_reduce", "reduce", "broadcast", "all_gather", "all_gather_into_tensor", "gather"),
    *("scatter", "reduce_scatter", "reduce_scatter_tensor", "all_to_all", "all_to_all_single"),
    *("send", "recv", "isend", "irecv"),
)
OBJECT_COLLECTIVES = ("barrier", "all_gather_object", "broadcast_object_list", "gather_object")


def simulate_nccl(gpus, mode):
    nccl_groups = set()  # Store names, because references to groups would keep their threads alive.

    def is_nccl(group=None):
        return dist.is_initialized() and (group or dist.group.WORLD).group_name in nccl_groups

    def require_own_gpu(tensors, group=None):
        # Skip autograd hooks: their tensors come from C++ and carry no device tag.
        if is_nccl(group) and torch._C._current_graph_task_id() == -1:
            for gpu_index in map(gpu_of, tensors):
                if gpu_index is None:
                    raise RuntimeError("No backend type associated with device type cpu")
                if gpu_index != gpus.current:
                    raise RuntimeError(
                        f"NCCL on cuda:{gpus.current} was given {device_name(gpu_index)}"
                    )

    def reject_shared_gpu():
        host = os.environ.get("NCCL_HOSTID", socket.gethostname())
        owners = [None] * dist.get_world_size()
        dist.all_gather_object(owners, (host, gpus.name_of(gpus.current)))
        if len(set(owners)) < len(owners):
            raise RuntimeError("NCCL error: Duplicate GPU detected")

    dist.is_nccl_available = lambda: True

    @intercept(dist, "init_process_group")
    def join(original, backend=None, *args, device_id=None, **kwargs):
        nccl_groups.clear()
        original("gloo", *args, **kwargs)
        if backend == "nccl":
            gpus.on_select(gpus.current)
            reject_shared_gpu()
            nccl_groups.add(dist.group.WORLD.group_name)
            hold_group_until_exit()

    @intercept(dist, "new_group")
    def new_group(original, *args, backend=None, **kwargs):
        group = original(*args, backend="gloo", **kwargs)
        if backend == "nccl" or (backend is None and is_nccl()):
            nccl_groups.add(getattr(group, "group_name", None))
        return group

    @intercept(dist, "get_backend")
    def get_backend(original, group=None):
        return dist.Backend.NCCL if is_nccl(group) and is_user_call() else original(group)

    for name in (*TENSOR_COLLECTIVES, *OBJECT_COLLECTIVES):

        @intercept(dist, name, distributed_c10d)
        def collective(original, *args, name=name, **kwargs):
            if is_user_call():
                group = inspect.signature(original).bind(*args, **kwargs).arguments.get("group")
                if name in TENSOR_COLLECTIVES:
                    require_own_gpu(tensors_in([args, kwargs]), group)
                elif is_nccl(group):
                    mode.report_sync(name)
            return original(*args, **kwargs)

    @intercept(dist, "batch_isend_irecv")
    def batch(original, operations):
        require_own_gpu([operation.tensor for operation in operations], operations[0].group)
        return original(operations)

    @intercept(DistributedDataParallel, "__init__")
    def ddp_init(original, wrapper, module, *args, **kwargs):
        require_own_gpu([*module.parameters(), *module.buffers()], kwargs.get("process_group"))
        original(wrapper, module, *args, **kwargs)
