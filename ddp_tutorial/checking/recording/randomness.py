"""Makes a sample's gradient independent of the RNG, and of the other samples in its batch."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.nn import functional

from ddp_tutorial.checking.cuda.tensors import KeepOnCpu
from ddp_tutorial.instrumenting.patching import Function

# Unlike 0, this leaves the autograd graph and the use of the RNG as they are.
NEGLIGIBLE_DROPOUT = 1e-12
# In each of these, the only positional float is the dropout probability.
DROPOUT_FUNCTIONS = (
    *(functional.dropout, functional.dropout1d, functional.dropout2d, functional.dropout3d),
    *(functional.alpha_dropout, functional.feature_alpha_dropout, torch.dropout),
    *(functional.scaled_dot_product_attention, functional.multi_head_attention_forward),
    *(torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu),
)
# The value that stands in for each draw. Stochastic depth keeps a layer for 0.7, and for 1.
CONSTANTS: dict[Function, float] = {
    **dict.fromkeys((torch.rand, torch.rand_like), 0.7),
    **dict.fromkeys((torch.randn, torch.randn_like, torch.Tensor.normal_), 0.5),
    torch.Tensor.bernoulli_: 1,
}
MAX_CONSTANT_DRAWS = 2000  # A loop that draws until it gets another value must end.


class RandomnessControl:
    """Turns dropout off, which is harmless. The other controls act only if `controls_all`."""

    def __init__(self, mode: KeepOnCpu, controls_all: bool, in_step: Callable[[], bool]) -> None:
        self.mode, self.controls_all, self.in_step = mode, controls_all, in_step
        self.needs_control = False
        self.draws = 0
        self.replacements: dict[Function, Function] = {
            **dict.fromkeys(DROPOUT_FUNCTIONS, without_dropout),
            **{function: partial(self.draw, value) for function, value in CONSTANTS.items()},
            torch.randint: self.randint,
            functional.batch_norm: self.batch_norm,
        }
        mode.replacements |= self.replacements

    def remove(self) -> None:
        for function in self.replacements:
            self.mode.replacements.pop(function, None)

    def draw(self, constant: float, original: Function, *args: Any, **kwargs: Any) -> Any:
        values = original(*args, **kwargs)
        if self.in_step():
            self.needs_control = True
            self.draws += 1
            if self.controls_all and self.draws <= MAX_CONSTANT_DRAWS:
                values.detach().fill_(constant)
        return values

    def randint(self, original: Function, *args: Any, **kwargs: Any) -> Any:
        bounds = [bound for bound in (*args, kwargs.get("high")) if isinstance(bound, int)]
        if not bounds:
            return original(*args, **kwargs)
        return self.draw(max(bounds) - 1, original, *args, **kwargs)

    def batch_norm(
        self, original: Function, inputs: Any, mean: Any, variance: Any, **kwargs: Any
    ) -> Any:
        """Normalize with the running statistics, as in eval mode."""
        self.needs_control |= kwargs["training"]
        if self.controls_all:
            kwargs["training"] = False
            if mean is None:
                mean = inputs.new_zeros(inputs.shape[1])
                variance = inputs.new_ones(inputs.shape[1])
        return original(inputs, mean, variance, **kwargs)


def without_dropout(original: Function, *args: Any, **kwargs: Any) -> Any:
    def lowered(value: Any) -> Any:
        return min(value, NEGLIGIBLE_DROPOUT) if isinstance(value, float) else value

    for name in kwargs.keys() & {"p", "dropout_p"}:
        kwargs[name] = lowered(kwargs[name])
    return original(*map(lowered, args), **kwargs)
