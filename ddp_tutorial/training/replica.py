"""One rank's copy of everything that is trained, and how the copies are kept in sync."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from ddp_tutorial.training.losses import LossSum
from ddp_tutorial.world import rank_and_size


class Replica(nn.Module):
    """The model together with its loss. DDP wraps this, so `batch_loss` gets the bare model."""

    def __init__(
        self, model: nn.Module, optimizer: torch.optim.Optimizer, batch_loss: Callable[..., LossSum]
    ) -> None:
        super().__init__()
        self.model = model
        self.optimizer = optimizer
        self.batch_loss = batch_loss
        _, self.world_size = rank_and_size()
        self.model_params = list(model.parameters())  # Walking the layers in every step is slow.
        self.ddp_param_ids: set[int] = set()
        self.optimizer_param_ids: set[int] | None = None
        self.grad_accumulators: list[object] = []

        # The gradient of this dummy parameter is the rank's count of samples or tokens, so DDP's
        # own all-reduce averages the counts too. Over three or more ranks, the rounding of a sum
        # depends on its offset in the bucket. There float64 puts the counter in a separate bucket,
        # which leaves the real gradients where plain DDP would have them.
        first_param = self.model_params[0]
        use_float64 = self.world_size > 2 or first_param.dtype == torch.float64
        dtype = torch.float64 if use_float64 else torch.float32
        self.counter = nn.Parameter(torch.zeros((), dtype=dtype, device=first_param.device))

    def forward(self, batch: Any) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        loss_sum, count = self.batch_loss(self.model, batch)
        return loss_sum, count, self.counter * count

    def optimizer_params(self) -> list[nn.Parameter]:
        return [param for group in self.optimizer.param_groups for param in group["params"]]

    def params_outside_model(self) -> list[nn.Parameter]:
        """Return what the optimizer trains but the model lacks, such as a loss's temperature."""
        model_ids = set(map(id, self.model.parameters()))
        return [param for param in self.optimizer_params() if id(param) not in model_ids]

    def all_params(self) -> list[nn.Parameter]:
        by_id = {id(param): param for param in (*self.model_params, *self.optimizer_params())}
        return list(by_id.values())

    def refresh_trainable_params(self) -> bool:
        """Return True on the first call, and whenever the trainable parameters have changed."""
        optimizer_ids = trainable_ids(self.optimizer_params())
        model_is_unchanged = self.ddp_param_ids == trainable_ids(self.model_params)
        if model_is_unchanged and self.optimizer_param_ids == optimizer_ids:
            return False
        self.model_params = list(self.model.parameters())
        self.ddp_param_ids = trainable_ids(self.model_params)
        self.optimizer_param_ids = optimizer_ids
        self.grad_accumulators = grad_accumulators(self.model_params)
        broadcast_from_rank_0(self.params_outside_model())  # DDP broadcasts the model's.
        return True

    def clear_gradients(self) -> None:
        for param in (*self.all_params(), self.counter):
            param.grad = None

    def finish_gradients(self, assumed_count: float) -> None:
        """Average the gradients that DDP does not manage, then rescale all to the true count."""
        if self.world_size > 1:
            for param in self.optimizer_params():
                if param.requires_grad and id(param) not in self.ddp_param_ids:
                    all_reduce_gradient(param)
        true_mean_count: Any = self.counter.grad
        assumed_mean_count = torch.full_like(true_mean_count, assumed_count / self.world_size)
        correction = torch.where(true_mean_count == 0, 0.0, assumed_mean_count / true_mean_count)
        gradients = [param.grad for param in self.all_params() if param.grad is not None]
        if gradients:
            dtype = torch.promote_types(gradients[0].dtype, torch.float32)
            torch._foreach_mul_(gradients, correction.to(dtype))

    def broadcast_buffers(self) -> None:
        """BatchNorm's statistics differ between ranks after a step, and rank 0's are saved."""
        broadcast_from_rank_0(writable_buffers(self.model))

    def broadcast_params_and_buffers(self) -> None:
        """Resynchronize after user code, which may have reinitialized weights on each rank."""
        self.model_params = list(self.model.parameters())
        broadcast_from_rank_0([*self.all_params(), *writable_buffers(self.model)])
        if grad_accumulators(self.model_params) != self.grad_accumulators:
            self.optimizer_param_ids = None  # This makes the next step wrap the model again.


def trainable_ids(params: list[nn.Parameter]) -> set[int]:
    return {id(param) for param in params if param.requires_grad}


def grad_accumulators(params: list[nn.Parameter]) -> list[object]:
    """Return the autograd nodes that carry DDP's hooks. A parametrization replaces them."""
    return [
        torch.autograd.graph.get_gradient_edge(param).node
        for param in params
        if param.requires_grad and not nn.parameter.is_lazy(param)
    ]


def writable_buffers(model: nn.Module) -> list[torch.Tensor]:
    """Leave out buffers made with expand(): they cannot be written to, so they are constants."""
    return [
        buffer for buffer in model.buffers() if buffer.is_contiguous() or 0 not in buffer.stride()
    ]


def all_reduce_gradient(param: nn.Parameter) -> None:
    """Average a gradient that some ranks may lack. If all of them do, it stays None."""
    gradient = torch.zeros_like(param) if param.grad is None else param.grad
    dist.all_reduce(gradient)
    if param.grad is not None or gradient.any():
        param.grad = gradient / dist.get_world_size()


def broadcast_from_rank_0(tensors: Iterable[torch.Tensor]) -> None:
    rank, world_size = rank_and_size()
    if world_size == 1:
        return
    for tensor in tensors:
        contiguous = tensor.detach().contiguous()  # NCCL accepts only contiguous tensors.
        dist.broadcast(contiguous, src=0)
        if rank > 0 and not tensor.is_contiguous():
            tensor.detach().copy_(contiguous)
