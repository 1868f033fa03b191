"""Simulates NCCL with gloo, and enforces NCCL's requirements on devices."""

import inspect
import os
import socket

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d
from torch.nn.parallel import DistributedDataParallel

from ddp_tutorial.instrumenting.patching import intercept
from ddp_tutorial.world import hold_group_until_exit
from strict_cuda.devices import device_name, gpu_of, is_user_call, tensors_in

TENSOR_COLLECTIVES = (
    *("all_reduce", "reduce", "broadcast", "all_gather", "all_gather_into_tensor", "gather"),
    *("scatter", "reduce_scatter", "reduce_scatter_tensor", "all_to_all", "all_to_all_single"),
    *("send", "recv", "isend", "irecv"),
)
OBJECT_COLLECTIVES = ("all_gather_object", "broadcast_object_list", "gather_object")


def simulate_nccl(gpus, mode):
    # The backend that each group asked for, such as "nccl" or "cpu:gloo,cuda:nccl". The keys are
    # the groups' names, because references to groups would keep their threads alive.
    backends = {}
    bound_gpu = None

    def backend_of(group=None):
        if not dist.is_initialized():
            return ""
        return backends.get(getattr(group or dist.group.WORLD, "group_name", None), "")

    def is_nccl(group=None):
        return "nccl" in backend_of(group)

    def is_only_nccl(group=None):
        return is_nccl(group) and "gloo" not in backend_of(group)

    def require_own_gpu(tensors, group=None):
        # Skip autograd hooks: their tensors come from C++ and carry no device tag.
        if is_nccl(group) and torch._C._current_graph_task_id() == -1:
            for gpu_index in map(gpu_of, tensors):
                if gpu_index is None and is_only_nccl(group):
                    raise RuntimeError("No backend type associated with device type cpu")
                if gpu_index not in (None, gpus.current):
                    raise RuntimeError(
                        f"NCCL on cuda:{gpus.current} was given {device_name(gpu_index)}"
                    )

    def waits_for_gpu(name, arguments):
        """If a group also has gloo, torch prefers it, except for a barrier that knows its GPU."""
        group = arguments.get("group")
        if name == "barrier" and (bound_gpu is not None or arguments.get("device_ids")):
            return is_nccl(group)
        return is_only_nccl(group)

    def reject_shared_gpu():
        host = os.environ.get("NCCL_HOSTID", socket.gethostname())
        owners = [None] * dist.get_world_size()
        dist.all_gather_object(owners, (host, gpus.name_of(gpus.current)))
        if len(set(owners)) < len(owners):
            raise RuntimeError("NCCL error: Duplicate GPU detected")

    dist.is_nccl_available = lambda: True

    @intercept(dist, "init_process_group")
    def join(original, backend=None, *args, device_id=None, **kwargs):
        nonlocal bound_gpu
        backends.clear()
        bound_gpu = gpus.index_of(device_id)
        original("gloo", *args, **kwargs)
        if "nccl" in (backend or ""):
            gpus.on_select(gpus.current)
            reject_shared_gpu()
            backends[dist.group.WORLD.group_name] = backend
            hold_group_until_exit()

    @intercept(dist, "new_group")
    def new_group(original, *args, backend=None, **kwargs):
        group = original(*args, backend="gloo", **kwargs)
        if isinstance(group, dist.ProcessGroup):  # A rank outside the group gets an integer.
            backends[group.group_name] = backend or backend_of()
        return group

    @intercept(dist, "get_backend")
    def get_backend(original, group=None):
        return backend_of(group) if is_nccl(group) and is_user_call() else original(group)

    for name in (*TENSOR_COLLECTIVES, *OBJECT_COLLECTIVES, "barrier"):

        @intercept(dist, name, distributed_c10d)
        def collective(original, *args, name=name, **kwargs):
            if is_user_call():
                arguments = inspect.signature(original).bind(*args, **kwargs).arguments
                if name in TENSOR_COLLECTIVES:
                    require_own_gpu(tensors_in([args, kwargs]), arguments.get("group"))
                elif waits_for_gpu(name, arguments):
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
