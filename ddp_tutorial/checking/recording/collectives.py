"""Records every collective call in order, so that the ranks' sequences can be compared."""

import inspect
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d
from torch.distributed.algorithms.join import Join
from torch.nn.parallel import DistributedDataParallel

from ddp_tutorial.checking.events import Collective, ReducedValues
from ddp_tutorial.checking.recording.recorder import Recorder
from ddp_tutorial.instrumenting.patching import Function, intercept

SINGLE_TENSOR_COLLECTIVES = ("all_reduce", "broadcast", "reduce")
OTHER_COLLECTIVES = (
    *("barrier", "monitored_barrier", "all_gather", "all_gather_into_tensor", "all_gather_object"),
    *("gather", "gather_object", "scatter", "scatter_object_list", "broadcast_object_list"),
    *("reduce_scatter", "reduce_scatter_tensor", "all_to_all", "all_to_all_single"),
    *("all_gather_single", "reduce_scatter_single"),
)
POINT_TO_POINT = ("send", "recv", "send_object_list", "recv_object_list", "batch_isend_irecv")
GRADIENT_SYNC = "DDP's all-reduce of gradients"
MAX_RECORDED_COLLECTIVES = 50_000
MAX_REDUCED_VALUES = 16


def brings_results_to_rank_0(name: str, arguments: dict[str, Any]) -> bool:
    if name.startswith(("broadcast", "scatter")):
        return bool(arguments.get("src") or arguments.get("group_src"))
    # Lightning's ranks vote on each decision, whether or not they have combined their metrics.
    callers = (frame.f_code.co_name for frame, _ in traceback.walk_stack(sys._getframe()))
    return "barrier" not in name and "reduce_boolean_decision" not in callers


class CollectiveHooks:
    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self.thread = threading.local()
        self.on_all_reduce: Callable[[torch.Tensor], None] = lambda tensor: None
        for name in (*SINGLE_TENSOR_COLLECTIVES, *OTHER_COLLECTIVES):
            if hasattr(dist, name):
                signature = inspect.signature(getattr(dist, name))
                intercept(dist, name, distributed_c10d)(partial(self.call, name, signature))
        for name in (*POINT_TO_POINT, "isend", "irecv"):
            intercept(dist, name, distributed_c10d)(partial(self.note_and_call, "point to point"))
        intercept(Join, "__enter__")(partial(self.note_and_call, "Join"))
        intercept(Join, "__exit__")(partial(self.note_and_call, "left Join"))
        intercept(DistributedDataParallel, "__init__")(self.ddp_init)
        intercept(DistributedDataParallel, "_sync_buffers")(self.sync_buffers)

    def record(self, name: str, contents: str, may_combine: bool) -> None:
        recorder = self.recorder
        recorder.counts.collectives += 1
        if recorder.counts.collectives <= MAX_RECORDED_COLLECTIVES:
            stack, iterations = recorder.stack(), dict(recorder.iterations)
            recorder.write(
                Collective(name, contents, stack, iterations, recorder.in_forward, may_combine)
            )
        else:
            recorder.note("too many collectives")

    @contextmanager
    def single_collective(
        self, name: str, group: Any, contents: str = "", may_combine: bool = False
    ) -> Iterator[None]:
        """Record one collective, and ignore any others that it calls internally."""
        if getattr(self.thread, "is_inside", False) or not dist.is_initialized():
            yield
            return
        if isinstance(group, dist.ProcessGroup) and group.size() < dist.get_world_size():
            self.recorder.note("subgroups")
        elif group is None or isinstance(group, dist.ProcessGroup):
            self.record(name, contents, may_combine)
        self.thread.is_inside = True
        try:
            yield
        finally:
            self.thread.is_inside = False

    def call(
        self, name: str, signature: inspect.Signature, original: Function, *args: Any, **kwargs: Any
    ) -> Any:
        kwargs.pop("device_ids", None)
        arguments = signature.bind(*args, **kwargs).arguments
        tensor = arguments.get("tensor") if name in SINGLE_TENSOR_COLLECTIVES else None
        contents = ""
        if torch.is_tensor(tensor) and not tensor.is_sparse:
            contents = f"{tensor.numel():,} {str(tensor.dtype).removeprefix('torch.')}"
            if name == "all_reduce" and not getattr(self.thread, "is_inside", False):
                self.on_all_reduce(tensor)
        if name == "all_reduce" and arguments.get("op") == dist.ReduceOp.MIN:
            self.recorder.note("all-reduced a minimum")
        may_combine = brings_results_to_rank_0(name, arguments)
        with self.single_collective(name, arguments.get("group"), contents, may_combine):
            result = original(*args, **kwargs)
        is_reduction = contents and name != "broadcast" and not arguments.get("async_op")
        # A torch function mode dispatches the call again, inside the first one.
        is_inside = getattr(self.thread, "is_inside", False)
        is_recorded = not is_inside and self.recorder.counts.collectives <= MAX_RECORDED_COLLECTIVES
        if (
            is_reduction
            and is_recorded
            and tensor is not None
            and tensor.numel() <= MAX_REDUCED_VALUES
        ):
            self.recorder.write(ReducedValues(tensor.detach().flatten().tolist()))
        return result

    def note_and_call(self, subject: str, original: Function, *args: Any, **kwargs: Any) -> Any:
        self.recorder.note(subject)
        return original(*args, **kwargs)

    def ddp_init(self, original: Function, *args: Any, **kwargs: Any) -> None:
        if kwargs.get("device_mesh") is not None:
            self.recorder.note("subgroups")
        with self.single_collective("DDP's broadcast of the weights", kwargs.get("process_group")):
            original(*args, **kwargs)

    def sync_buffers(self, original: Function, ddp_model: DistributedDataParallel) -> None:
        with self.single_collective("DDP's broadcast of the buffers", ddp_model.process_group):
            original(ddp_model)
