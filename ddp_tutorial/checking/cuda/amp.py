"""Autocast and GradScaler change no values, but code that relies on them still has to run."""

from typing import Any

import torch

from ddp_tutorial.checking.cuda.tensors import KeepOnCpu
from ddp_tutorial.instrumenting.patching import Function, intercept, require


def simulate_mixed_precision(mode: KeepOnCpu) -> None:
    @intercept(torch.autocast, "__init__")
    def autocast(
        original: Function, context: Any, device_type: str, *args: Any, **kwargs: Any
    ) -> None:
        is_enabled = args[1] if len(args) > 1 else kwargs.get("enabled", True)
        # This stays on after the block, whose results have other dtypes than they have on a GPU.
        mode.allows_mixed_dtypes |= device_type == "cuda" and bool(is_enabled)
        original(context, device_type, *args, **kwargs)

    @intercept(torch.nn.RNNBase, "check_input")
    def check_input(original: Function, rnn: Any, input: torch.Tensor, batch_sizes: Any) -> None:
        if mode.allows_mixed_dtypes and input.is_floating_point():
            input = input.to(rnn.weight_ih_l0.dtype)
        original(rnn, input, batch_sizes)

    @intercept(torch.amp.GradScaler, "__init__")
    def init(
        original: Function, scaler: Any, device: object = "cuda", *args: Any, **kwargs: Any
    ) -> None:
        """Give the scaler the state of an enabled one whose scale is 1, and then disable it."""
        if mode.gpus.index_of(device) is None:
            original(scaler, device, *args, **kwargs)
            return
        original(scaler, "cpu", *args, **kwargs)
        if scaler.is_enabled():
            require(scaler, "_enabled")
            scaler._scale = torch.ones(())
            scaler._growth_tracker = torch.zeros((), dtype=torch.int32)
            scaler.simulated_state = scaler.state_dict()
            scaler._enabled = False

    @intercept(torch.amp.GradScaler, "state_dict")
    def state_dict(original: Function, scaler: Any) -> Any:
        return original(scaler) or dict(getattr(scaler, "simulated_state", {}))

    @intercept(torch.amp.GradScaler, "is_enabled")
    def is_enabled(original: Function, scaler: Any) -> bool:
        return original(scaler) or hasattr(scaler, "simulated_state")
