"""Tools for all graders: running an answer on ranks, comparing results, and giving feedback."""

import reprlib
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from ddp_tutorial.course.exercises.failures import explain_crash, explain_hang
from ddp_tutorial.launching.launcher import launch
from ddp_tutorial.launching.reports import HangError, RankError
from ddp_tutorial.world import World, process_group

# In seconds. A right answer takes well under a second, but a busy laptop can be many times slower.
TIMEOUT = 20
RANKS = 3  # The lessons usually use two, so three exposes a hard-coded world size.
FILL_IT_IN = "Fill in the cell above, run it, and run this one again."
GRADERS: dict[str, Callable[[Any], str]] = {}


class Wrong(Exception):
    """The answer is wrong. The message is the feedback that the learner reads."""


class Crashed(Wrong):
    """The answer raised an exception, or its rank died. `summary` says which, in one line."""

    def __init__(self, feedback: str, summary: str) -> None:
        super().__init__(feedback)
        self.summary = summary


class NotYet(Exception):
    """The learner has not started the exercise, or its next stage."""


def grader(function: Callable[[Any], str]) -> Callable[[Any], str]:
    """Register a grader under its exercise's name. It returns a pass message or raises Wrong."""
    GRADERS[function.__name__] = function
    return function


def on_ranks(function: Callable[..., Any], *args: Any, ranks: int = RANKS) -> list[Any]:
    """Return `function(world, *args)` from every rank. If a rank fails, raise Wrong or NotYet."""

    def in_process_group() -> Any:
        with process_group(device="cpu") as world:
            return function(world, *args)

    try:
        return launch(in_process_group, nprocs=ranks, timeout=TIMEOUT)
    except HangError as hang:
        raise Wrong(explain_hang(hang, ranks)) from None
    except RankError as error:
        error_type, _, feedback = error.summary.partition(": ")
        for verdict in (Wrong, NotYet):
            if error_type == f"{verdict.__module__}.{verdict.__name__}":
                raise verdict(feedback) from None
        # A stub raises NotImplementedError with no message. torch raises it with one, for
        # example for an unsupported dtype, and that is a real failure.
        if error.summary == "NotImplementedError":
            raise NotYet(FILL_IT_IN) from None
        raise Crashed(explain_crash(error, ranks), error.summary) from None


def on_one_rank(function: Callable[[World], Any]) -> Any:
    """Run an answer that needs no peers in its own process, so that it cannot hang the notebook."""
    return on_ranks(function, ranks=1)[0]


@contextmanager
def trace_dist_calls(on_call: Callable[[str], None]) -> Iterator[None]:
    """Pass the name of each torch.distributed call to `on_call`, however it was imported."""

    def profiler(frame: FrameType, event: str, _: Any) -> None:
        if event == "call" and frame.f_globals is vars(dist.distributed_c10d):
            on_call(frame.f_code.co_name)

    sys.setprofile(profiler)
    try:
        yield
    finally:
        sys.setprofile(None)


def simulate_hash_randomization(answer: Callable, rank: int) -> None:
    """Make `hash` of a string differ by rank, as it does between separately started Pythons.

    Our ranks are forked from one process, so they would otherwise share its hash seed.
    """

    def salted_hash(value: Any) -> int:
        return hash((rank, value)) if isinstance(value, str | bytes) else hash(value)

    getattr(answer, "__globals__", {}).setdefault("hash", salted_hash)


def is_close(actual: Any, expected: Any) -> bool:
    """Compare up to float32 rounding, because a right answer may sum in a different order."""
    if isinstance(actual, list | tuple) and isinstance(expected, list | tuple):
        return len(actual) == len(expected) and all(map(is_close, actual, expected))
    if isinstance(actual, str) or isinstance(expected, str):
        return actual == expected
    actual = torch.as_tensor(actual).double()
    expected = torch.as_tensor(expected).double()
    return actual.shape == expected.shape and torch.allclose(actual, expected, rtol=1e-4, atol=1e-5)


def compare(actual: Any, expected: Any, *mistakes: tuple[Any, str], otherwise: str) -> None:
    """Raise Wrong unless `actual` is close to `expected`.

    Each mistake is a common wrong result and its feedback. Any other result gets `otherwise`,
    in which "{got}" stands for the result.
    """
    if is_close(actual, expected):
        return
    for wrong_result, feedback in mistakes:
        if is_close(actual, wrong_result):
            raise Wrong(feedback)
    raise Wrong(otherwise.replace("{got}", short_repr(actual)))


def short_repr(value: Any) -> str:
    """Format a value for feedback: abbreviated, rounded, and with tensors shown as lists."""

    def to_python(part: Any) -> Any:
        if isinstance(part, torch.Tensor | np.ndarray | np.generic):
            return to_python(part.tolist())
        if isinstance(part, list):
            return [to_python(item) for item in part]
        return round(part, 4) if isinstance(part, float) else part

    formatter = reprlib.Repr()
    formatter.maxstring = 80
    formatter.maxother = 80
    return formatter.repr(to_python(value))


def require(condition: object, feedback: str) -> None:
    if not condition:
        raise Wrong(feedback)


def small_model(hidden_layers: int = 1) -> torch.nn.Sequential:
    torch.manual_seed(0)
    layers: list[torch.nn.Module] = []
    for _ in range(hidden_layers):
        layers += [torch.nn.Linear(4, 4), torch.nn.Tanh()]
    return torch.nn.Sequential(*layers, torch.nn.Linear(4, 2))


def weights(model: torch.nn.Module) -> torch.Tensor:
    """A copy of all the parameters, as one vector."""
    return torch.cat([parameter.detach().flatten() for parameter in model.parameters()])


def gradients(model: torch.nn.Module) -> torch.Tensor:
    """A copy of all the gradients, as one vector. A missing gradient counts as zeros."""
    grads = [
        torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
        for parameter in model.parameters()
    ]
    return torch.cat([grad.detach().flatten() for grad in grads])


def random_batch(seed: int, batch_size: int = 5) -> torch.Tensor:
    """Inputs for `small_model`."""
    return torch.randn(batch_size, 4, generator=torch.Generator().manual_seed(seed))
