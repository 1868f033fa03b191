"""One optimizer step on one rank's part of a global batch."""

import copy
import math
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from ddp_tutorial.data.batches import LocalBatch
from ddp_tutorial.data.randomness import get_rng_states, set_rng_states
from ddp_tutorial.errors import UsageError
from ddp_tutorial.training.argument_checks import (
    AUTOCAST_DTYPES,
    require_state_dicts,
    require_trainable_model,
    require_usable_optimizer,
    require_usable_precision,
)
from ddp_tutorial.training.losses import LossSum
from ddp_tutorial.training.replica import Replica
from ddp_tutorial.training.tensors import to_device
from ddp_tutorial.world import rank_and_size


@dataclass
class TrainStep:
    model: nn.Module
    optimizer: torch.optim.Optimizer
    batch_loss: Callable[[nn.Module, Any], LossSum]
    scheduler: Any
    extra_state: dict[str, Any]
    accumulation_steps: int
    clip_norm: float | None
    precision: str
    find_unused_parameters: bool

    def __post_init__(self) -> None:
        require_usable_optimizer(self.optimizer, self.scheduler)
        require_trainable_model(self.model, self.optimizer)
        require_usable_precision(self.precision, self.optimizer)
        require_state_dicts(self.extra_state)
        if self.clip_norm is not None and not self.clip_norm > 0:
            raise UsageError(f"clip_norm is {self.clip_norm}. Give a number above 0, or None.")
        self.replica = Replica(self.model, self.optimizer, self.batch_loss)
        self.ddp_replica: Any = self.replica  # The first step wraps it, if there are several ranks.
        _, self.world_size = rank_and_size()
        self.device = self.replica.counter.device
        self.scaler = torch.amp.GradScaler(self.device.type, enabled=self.precision == "fp16")
        self.global_step = 0
        self.tokens_per_sample = 0.0  # It is estimated in the first forward pass.

    def __call__(self, local_batch: LocalBatch, global_batch_size: int) -> LossSum:
        """Take one step, and return this rank's part of the global batch's loss."""
        # DDP manages the parameters that were trainable when it wrapped them, so wrap again
        # whenever some are frozen or unfrozen.
        params_changed = self.replica.refresh_trainable_params()
        if params_changed and self.world_size > 1:
            self.ddp_replica = DistributedDataParallel(
                self.replica,
                gradient_as_bucket_view=True,
                find_unused_parameters=self.find_unused_parameters,
            )
            self.warm_up_buckets(local_batch, global_batch_size)

        loss = self.forward_and_backward(local_batch, global_batch_size)
        self.replica.finish_gradients(assumed_count=global_batch_size * self.tokens_per_sample)
        if params_changed:
            require_some_gradient(self.optimizer)
            initialize_fused_momentum(self.optimizer)
        if self.clip_norm:
            self.scaler.unscale_(self.optimizer)  # The limit applies to the unscaled gradients.
            nn.utils.clip_grad_norm_(self.replica.all_params(), self.clip_norm)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        if self.scheduler is not None:
            self.scheduler.step()
        self.global_step += 1
        return loss

    def forward_and_backward(self, local_batch: LocalBatch, global_batch_size: int) -> LossSum:
        self.replica.clear_gradients()
        dtype = AUTOCAST_DTYPES[self.precision]
        local_loss_sum: Any = 0
        local_count: Any = 0
        for micro_step, micro_batch in enumerate(local_batch.micro_batches, start=1):
            is_last = micro_step == len(local_batch.micro_batches)
            skip_all_reduce = self.world_size > 1 and not is_last
            with self.ddp_replica.no_sync() if skip_all_reduce else nullcontext():
                micro_batch = to_device(micro_batch, self.device)
                with torch.autocast(self.device.type, dtype) if dtype else nullcontext():
                    loss_sum, count, counter_term = self.ddp_replica(micro_batch)
                if not self.tokens_per_sample:
                    self.estimate_tokens_per_sample(count, global_batch_size)
                if local_batch.is_padding:
                    loss_sum = loss_sum * 0
                    count = count * 0
                    counter_term = counter_term * 0
                # Multiplying by the world size undoes DDP's averaging over ranks, which leaves
                # the mean over the global batch.
                loss = loss_sum / self.tokens_per_sample * (1 / global_batch_size * self.world_size)
                (self.scaler.scale(loss) + counter_term).backward()
            local_loss_sum = local_loss_sum + loss_sum.detach()
            local_count = local_count + count
        if self.world_size > 1:
            require_all_reduced(self.ddp_replica)
        return LossSum(local_loss_sum, local_count)

    def estimate_tokens_per_sample(self, count: torch.Tensor, global_batch_size: int) -> None:
        """Make one rough estimate for all ranks and the whole run. It is 1 for classification.

        The true global count is known only after backward(). Dividing by an estimate until then
        keeps the gradients near their final size, so that fp16 does not overflow.
        """
        largest_count = count.to(torch.float64, copy=True)
        if self.world_size > 1:
            dist.all_reduce(largest_count, dist.ReduceOp.MAX)
        micro_batches = self.world_size * self.accumulation_steps
        largest_micro_batch = math.ceil(global_batch_size / micro_batches)
        self.tokens_per_sample = largest_count.item() / largest_micro_batch or 1.0

    def warm_up_buckets(self, local_batch: LocalBatch, global_batch_size: int) -> None:
        """Run a backward pass that leaves no trace, after wrapping the model in mid-run.

        DDP rebuilds its gradient buckets after the first backward pass, which changes the rounding
        of a sum over three or more ranks. Without this pass, a resumed run would drift away from
        an uninterrupted one.
        """
        if self.global_step == 0 or self.world_size < 3:
            return
        rng_states = get_rng_states(self.device)
        buffers = {name: buffer.clone() for name, buffer in self.replica.named_buffers()}
        extra_states = {
            name: copy.deepcopy(stateful.state_dict())
            for name, stateful in self.extra_state.items()
        }
        self.forward_and_backward(local_batch, global_batch_size)
        set_rng_states(rng_states, self.device)
        for name, buffer in self.replica.named_buffers():
            # A buffer that is new, or has changed its shape, is a cache.
            if name in buffers and buffer.shape == buffers[name].shape:
                buffer.detach().copy_(buffers[name])
        for name, stateful in self.extra_state.items():
            stateful.load_state_dict(extra_states[name])


def require_all_reduced(ddp_replica: DistributedDataParallel) -> None:
    """DDP itself complains only in the next step, when the replicas have already diverged."""
    try:
        ddp_replica._check_reducer_finalized()
    except RuntimeError:
        params = ddp_replica.module.model.named_parameters()
        unused = [name for name, param in params if param.requires_grad and param.grad is None]
        raise UsageError(
            f"{', '.join(unused[:3]) or 'A parameter'} got no gradient, so DDP cannot average this "
            "step. Freeze what is never used, or pass find_unused_parameters=True."
        ) from None


def require_some_gradient(optimizer: torch.optim.Optimizer) -> None:
    if all(param.grad is None for group in optimizer.param_groups for param in group["params"]):
        raise UsageError(
            "None of the optimizer's parameters got a gradient, so nothing would be learnt. Build "
            "it from this model's parameters, unfreeze some, and do not detach the loss."
        )


def initialize_fused_momentum(optimizer: torch.optim.Optimizer) -> None:
    """Start fused SGD's momentum at zero, which gives the same first step.

    Fused SGD fills its momentum buffers in its own first step. If GradScaler skips that step they
    stay uninitialized, and a parameter that is unfrozen later never gets one.
    """
    if not isinstance(optimizer, torch.optim.SGD):
        return
    for group in optimizer.param_groups:
        if group.get("fused") and group["momentum"] and not group["dampening"]:
            for param in group["params"]:
                if param.requires_grad and optimizer.state[param].get("momentum_buffer") is None:
                    optimizer.state[param]["momentum_buffer"] = torch.zeros_like(param)
