"""Noticing that a run has diverged, before it overwrites a good snapshot."""

import torch
from torch import nn

from ddp_tutorial.errors import UsageError
from ddp_tutorial.training.replica import Replica
from ddp_tutorial.training.tensors import is_finite

INITIAL_LOSS_SCALE = 2.0**16  # This is GradScaler's default.
MIN_LOSS_SCALE = 2.0**-24  # It takes forty overflows to get here.


def divergence_error(cause: str) -> UsageError:
    return UsageError(
        f"{cause}, so all ranks stopped; any earlier snapshot is kept. Clip the gradients, look "
        "for NaN in the data, or lower the learning rate. A lower learning rate needs a new "
        "output folder, because resuming restores the saved one."
    )


class FiniteCheck:
    """Checks that whatever started finite still is. An attention mask may start with -inf."""

    def __init__(self, replica: Replica) -> None:
        self.replica = replica
        saved_names = replica.model.state_dict().keys()
        self.checked_buffers = {
            name
            for name, buffer in replica.model.named_buffers()
            if name in saved_names and (nn.parameter.is_lazy(buffer) or is_finite(buffer))
        }

    def __call__(self, step: int) -> None:
        if not all(map(is_finite, self.replica.all_params())):
            raise divergence_error(f"A weight is not finite after step {step}")
        for name, buffer in self.replica.model.named_buffers():
            if name in self.checked_buffers and not is_finite(buffer):
                raise divergence_error(f"The buffer {name} is not finite after step {step}")
        for state in self.replica.optimizer.state.values():
            values = state.values() if isinstance(state, dict) else [state]
            if not all(is_finite(value) for value in values if torch.is_tensor(value)):
                raise divergence_error(f"The optimizer's state is not finite after step {step}")


def require_usable_loss_scale(scaler: torch.amp.GradScaler, step: int, is_last_step: bool) -> None:
    """GradScaler silently skips a step whose gradient is not finite, and halves the loss scale."""
    if not scaler.is_enabled():
        return
    scale = scaler.get_scale()
    skipped_every_step = scale == INITIAL_LOSS_SCALE * 0.5**step
    if scale < MIN_LOSS_SCALE or (is_last_step and skipped_every_step):
        raise UsageError(
            f"The fp16 gradients are not finite, so steps are skipped and nothing is learnt (step "
            f"{step}). Use bf16 or fp32, and look for a square root or logarithm of 0 in the loss."
        )
