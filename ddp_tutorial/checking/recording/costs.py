"""Estimates how costly the script's work is from the sizes of its tensors, and never from a clock.

The unit is one multiply-add. A CPU core does about 20 billion of them in a second.
"""

import os
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import nn

from ddp_tutorial.checking.recording.recorder import Recorder
from ddp_tutorial.checking.recording.tensor_summaries import tensors_in
from ddp_tutorial.instrumenting.patching import Function, intercept

COST_PER_CALL = 20_000_000  # Python's own overhead in a forward pass.
COST_PER_PARAMETER = 200  # For the all-reduce, the optimizer and the recording.
COST_PER_VALUE = 500  # For loading one value of a batch, such as a pixel.
COST_PER_TOKEN = 10_000  # A stream may tokenize its text as it is read.
MEASURED_FORWARDS = 16


def loading_cost(batch: Any) -> int:
    with torch._C.DisableTorchFunction():
        return sum(
            tensor.numel() * (COST_PER_TOKEN if tensor.dtype == torch.int64 else COST_PER_VALUE)
            for tensor in tensors_in(batch)
        )


def layer_cost(layer: nn.Module, output: Any) -> int:
    """Each weight of a layer is used once for each position in its output."""
    weights = [weight for weight in layer._parameters.values() if weight is not None]
    result = next(tensors_in(output), None) if weights else None
    if result is None or result.is_nested or not result.dim():
        return 0
    size = sum(weight.numel() for weight in weights if weight.dim() > 1)
    if not size or isinstance(layer, nn.Embedding | nn.EmbeddingBag):
        return result.numel()
    width = layer.out_channels if isinstance(layer, nn.modules.conv._ConvNd) else result.shape[-1]
    # A container's own parameters, such as position embeddings, are not applied to each position.
    is_container = any(child._parameters for child in layer.children())
    if is_container and not isinstance(layer, nn.MultiheadAttention):
        return size
    return size * result.numel() // max(width, 1)


class CostMeter:
    """Measures the costliest forward pass before the first backward pass."""

    def __init__(self, recorder: Recorder, before_training_forward: Callable[[], None]) -> None:
        self.recorder, self.before_training_forward = recorder, before_training_forward
        self.own_cost = COST_PER_CALL
        self.shared_cost: int | None = None
        self.running_total: int | None = None
        self.measured = {True: 0, False: 0}  # With and without gradients.
        self.path = recorder.scratch.decisions / "cost"
        self.link, self.read_link = os.symlink, os.readlink
        intercept(nn.Module, "_call_impl")(self.call)
        intercept(torch.autograd, "_engine_run_backward")(self.backward)

    @property
    def forward_cost(self) -> int:
        """All ranks use rank 0's estimate, because their batches may differ in size."""
        if self.shared_cost is None:
            with suppress(FileNotFoundError):
                self.shared_cost = int(self.read_link(self.path))
        return self.shared_cost or self.own_cost

    def backward(self, original: Function, *args: Any, **kwargs: Any) -> Any:
        is_first = not self.recorder.counts.backwards and torch.distributed.is_initialized()
        if is_first and torch.distributed.get_rank() == 0:
            with suppress(FileExistsError):
                self.link(str(self.own_cost), self.path)
        return original(*args, **kwargs)

    def call(self, original: Function, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if torch.jit.is_tracing() or torch.compiler.is_compiling():
            return original(module, *args, **kwargs)
        if self.running_total is not None:
            return self.measure_layer(original, module, args, kwargs)
        if not self.recorder.in_top_level_code or next(module.parameters(), None) is None:
            return original(module, *args, **kwargs)

        has_gradients = torch.is_grad_enabled()
        if has_gradients:
            self.before_training_forward()
        else:
            self.recorder.counts.inferences += 1
        if self.recorder.counts.backwards or self.measured[has_gradients] >= MEASURED_FORWARDS:
            return original(module, *args, **kwargs)
        self.measured[has_gradients] += 1
        self.running_total = COST_PER_CALL
        try:
            output = self.measure_layer(original, module, args, kwargs)
            with torch._C.DisableTorchFunction():
                weights = [each for each in module.parameters() if not nn.parameter.is_lazy(each)]
                size = sum(weight.numel() for weight in weights)
                values = sum(tensor.numel() for tensor in tensors_in([args, kwargs]))
            cost = self.running_total + size * COST_PER_PARAMETER + values * COST_PER_VALUE
            self.own_cost = max(self.own_cost, cost)
        finally:
            self.running_total = None
        return output

    def measure_layer(self, forward: Function, layer: nn.Module, args: tuple, kwargs: dict) -> Any:
        output = forward(layer, *args, **kwargs)
        if self.running_total is not None and not isinstance(layer, torch.jit.ScriptModule):
            with torch._C.DisableTorchFunction():
                self.running_total += layer_cost(layer, output)
        return output
