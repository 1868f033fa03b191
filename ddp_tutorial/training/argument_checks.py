"""Rejecting what `fit` cannot do correctly, before its first step."""

import inspect
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from ddp_tutorial.errors import UsageError
from ddp_tutorial.training.layers import frozen_eval_layers
from ddp_tutorial.world import from_every_rank, rank_and_size

AUTOCAST_DTYPES = {"fp32": None, "bf16": torch.bfloat16, "fp16": torch.float16}
OR_OWN_LOOP = "or write your own loop from scripts/templates/train_resumable.py."


def require_unsharded(model: nn.Module) -> None:
    # Compare class names, because importing FSDP takes a second.
    class_names = {type(part).__name__ for part in (*model.modules(), *model.parameters())}
    if class_names & {"FullyShardedDataParallel", "DTensor"}:
        raise UsageError(f"The model is sharded, as by FSDP. Pass an unsharded one, {OR_OWN_LOOP}")


def require_trainable_model(model: nn.Module, optimizer: Any) -> None:
    if any(isinstance(layer, DistributedDataParallel) for layer in model.modules()):
        raise UsageError("fit wraps the model in DDP itself. Pass the unwrapped model.")
    require_unsharded(model)
    if next(model.parameters(), None) is None:
        raise UsageError("The model has no parameters to train. Pass one that has.")
    _, world_size = rank_and_size()
    uses_nccl = dist.is_initialized() and dist.get_backend() == "nccl"
    optimizer_params = [param for group in optimizer.param_groups for param in group["params"]]
    for param in (*model.parameters(), *optimizer_params):
        if param.is_meta or (nn.parameter.is_lazy(param) and world_size > 1):
            raise UsageError(
                "A parameter is uninitialized. Load the weights, or run a lazy model once."
            )
        if uses_nccl and not param.is_cuda:
            raise UsageError("A parameter is on the CPU. Call model.to(world.device) first.")


def require_usable_optimizer(optimizer: Any, scheduler: Any) -> None:
    if not hasattr(optimizer, "param_groups"):
        raise UsageError(
            f"fit takes one optimizer. Give it several parameter groups, {OR_OWN_LOOP}"
        )
    closure = inspect.signature(type(optimizer).step).parameters.get("closure")
    if closure and closure.default is closure.empty:
        raise UsageError(
            f"{type(optimizer).__name__} needs a closure. Use another optimizer, {OR_OWN_LOOP}"
        )
    if isinstance(scheduler, torch.optim.lr_scheduler.ReduceLROnPlateau):
        raise UsageError(
            "fit calls scheduler.step() after every step, with no metric. "
            "Put ReduceLROnPlateau in extra_state, and step it in on_epoch."
        )
    # Compare parameter groups, because a wrapper round the optimizer shares them.
    scheduled_optimizer = getattr(scheduler, "optimizer", None) or optimizer
    if scheduled_optimizer.param_groups[0] is not optimizer.param_groups[0]:
        raise UsageError("The scheduler belongs to another optimizer. Build it from this one.")


def require_usable_precision(precision: str, optimizer: torch.optim.Optimizer) -> None:
    if precision not in AUTOCAST_DTYPES:
        raise UsageError(f"Unknown precision {precision!r}. Use fp32, bf16 or fp16.")
    if precision != "fp16":
        return
    for group in optimizer.param_groups:
        if any(param.requires_grad and param.dtype == torch.half for param in group["params"]):
            raise UsageError("fp16 training needs fp32 parameters. Call model.float() first.")
        if group.get("fused") and group.get("dampening"):
            raise UsageError(
                "Fused SGD with dampening goes wrong when fp16 skips a step. Pass fused=False."
            )


def require_batches_for_batch_norm(model: nn.Module, smallest_micro_batch: int) -> None:
    if smallest_micro_batch >= 2:
        return
    frozen = frozen_eval_layers(model)
    for layer in model.modules():
        if isinstance(layer, nn.modules.batchnorm._BatchNorm) and layer not in frozen:
            raise UsageError(
                "BatchNorm needs two samples at a time, but some rank would get fewer. Pass "
                "drop_last=True, or use a larger global batch or fewer accumulation steps."
            )


def require_long_enough_schedule(scheduler: Any, steps_left: int) -> None:
    if not isinstance(scheduler, torch.optim.lr_scheduler.OneCycleLR):
        return
    needed = scheduler.last_epoch + steps_left
    if scheduler.total_steps < needed:
        raise UsageError(
            f"The schedule has {scheduler.total_steps} steps, and the run needs {needed}. Build "
            "it with that total_steps; if the run has begun, use another output folder too."
        )


def require_state_dicts(extra_state: dict[str, Any]) -> None:
    for name, stateful in extra_state.items():
        if not (hasattr(stateful, "state_dict") and hasattr(stateful, "load_state_dict")):
            raise UsageError(f"extra_state[{name!r}] needs state_dict() and load_state_dict().")


def require_same_on_all_ranks(settings: dict[str, Any], advice: str) -> None:
    on_rank_0, *on_other_ranks = from_every_rank(lambda: settings)
    for rank, on_rank in enumerate(on_other_ranks, start=1):
        for name in on_rank_0 | on_rank:
            expected = on_rank_0.get(name)
            found = on_rank.get(name)
            if found != expected:
                raise UsageError(
                    f"{name} is {expected} on rank 0 but {found} on rank {rank}. {advice}"
                )
