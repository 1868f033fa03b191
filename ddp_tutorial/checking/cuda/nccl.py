"""Makes gloo accept the calls that NCCL accepts."""

import inspect
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d

from ddp_tutorial.instrumenting.patching import Function, intercept

# The names that end in "single" replace the others in recent versions of torch.
ALL_GATHERS = ("all_gather_into_tensor", "all_gather_single")
REDUCE_SCATTERS = ("reduce_scatter_tensor", "reduce_scatter_single", "reduce_scatter")


class WorkWithFuture:
    """gloo's reduce-scatter returns a Work that has no future."""

    def __init__(self, work: Any, output: torch.Tensor) -> None:
        self.work, self.output = work, output

    def __getattr__(self, name: str) -> Any:
        return getattr(self.work, name)

    def get_future(self) -> Any:
        self.work.wait()
        future: Any = torch.futures.Future()
        future.set_result([self.output])
        return future


def call_as_nccl(name: str, original: Function, *args: Any, **kwargs: Any) -> Any:
    call = inspect.signature(original).bind(*args, **kwargs)
    output_name, input_name = list(call.arguments)[:2]
    output, source = call.arguments[output_name], call.arguments[input_name]
    # NCCL compares only the numbers of elements, so a script may stack tensors. gloo needs them
    # concatenated.
    if torch.is_tensor(source) and source.is_contiguous() and output.is_contiguous():
        call.arguments[output_name] = output.detach().view(-1)
        call.arguments[input_name] = source.detach().view(-1)
    work = original(*call.args, **call.kwargs)
    if name in REDUCE_SCATTERS and isinstance(work, dist.Work):
        return WorkWithFuture(work, output)
    return work


def accept_nccl_calls() -> None:
    for name in (*ALL_GATHERS, *REDUCE_SCATTERS):
        if hasattr(dist, name):
            intercept(dist, name, distributed_c10d)(partial(call_as_nccl, name))
