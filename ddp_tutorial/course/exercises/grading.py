"""What all judges share: running an answer on ranks, and saying what its result means."""

import reprlib
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist

from ddp_tutorial.launching.launcher import launch
from ddp_tutorial.launching.reports import RankError
from ddp_tutorial.world import World, process_group

# Seconds. A right answer needs a small part of one, but a busy laptop can be many times slower.
PATIENCE = 20
RANKS = 3  # Not the lessons' usual two, so that a fixed "2" in an answer shows.
GRADERS: dict[str, Callable[[Any], str]] = {}


class Wrong(Exception):
    """What the learner's result means."""


class NotYet(Exception):
    """The learner has not begun."""


def grader(function: Callable[[Any], str]) -> Callable[[Any], str]:
    """A judge is named after its exercise. It returns praise, or raises Wrong."""
    GRADERS[function.__name__] = function
    return function


def on_ranks(observe: Callable[..., Any], *args: Any, ranks: int = RANKS) -> list[Any]:
    """Each rank's `observe(world, *args)`. It may raise Wrong there, as a judge does here."""

    def in_group() -> Any:
        with process_group(device="cpu") as world:
            return observe(world, *args)

    try:
        return launch(in_group, nprocs=ranks, timeout=PATIENCE)
    except RankError as error:
        kind, _, meaning = error.summary.partition(": ")
        if kind == f"{Wrong.__module__}.{Wrong.__name__}":
            raise Wrong(meaning) from None
        raise


def on_one_rank(observe: Callable[[World], Any]) -> Any:
    """Even an answer that needs no peers runs apart, so that it cannot hang the notebook."""
    return on_ranks(observe, ranks=1)[0]


@contextmanager
def watching_calls(on_call: Callable[[str], None]) -> Iterator[None]:
    """Report each torch.distributed function that is called, however it was imported."""

    def watch(frame: FrameType, event: str, _: Any) -> None:
        if event == "call" and frame.f_globals is vars(dist.distributed_c10d):
            on_call(frame.f_code.co_name)

    sys.setprofile(watch)
    try:
        yield
    finally:
        sys.setprofile(None)


def hash_as_on_a_node_of_its_own(answer: Callable, rank: int) -> None:
    """Each Python hashes text in its own way. Our ranks are forks of one, which would hide that."""

    def own_hash(value: Any) -> int:
        return hash((rank, value)) if isinstance(value, str | bytes) else hash(value)

    getattr(answer, "__globals__", {}).setdefault("hash", own_hash)


def same(ours: Any, theirs: Any) -> bool:
    """Equal, but for float32's rounding: a right answer may add things up in another order."""
    if isinstance(ours, list | tuple) and isinstance(theirs, list | tuple):
        return len(ours) == len(theirs) and all(map(same, ours, theirs))
    if isinstance(ours, str) or isinstance(theirs, str):
        return ours == theirs
    ours, theirs = torch.as_tensor(ours).double(), torch.as_tensor(theirs).double()
    return ours.shape == theirs.shape and torch.allclose(ours, theirs, rtol=1e-4, atol=1e-5)


def compare(result: Any, right: Any, *usual: tuple[Any, str], otherwise: str) -> None:
    """Accept the right result, and explain each usual wrong one."""
    if same(result, right):
        return
    for mistake, meaning in usual:
        if same(result, mistake):
            raise Wrong(meaning)
    raise Wrong(otherwise.replace("{got}", shown(result)))


def shown(value: Any) -> str:
    """A value for a message: short, and without the word `tensor` round every number."""

    def plain(part: Any) -> Any:
        if isinstance(part, torch.Tensor):
            return plain(part.tolist())
        if isinstance(part, list):
            return [plain(item) for item in part]
        return round(part, 4) if isinstance(part, float) else part

    short = reprlib.Repr()
    short.maxstring = short.maxother = 80
    return short.repr(plain(value))


def require(condition: object, meaning: str) -> None:
    if not condition:
        raise Wrong(meaning)


def small_model(hidden_layers: int = 1) -> torch.nn.Sequential:
    torch.manual_seed(0)
    layers: list[torch.nn.Module] = []
    for _ in range(hidden_layers):
        layers += [torch.nn.Linear(4, 4), torch.nn.Tanh()]
    return torch.nn.Sequential(*layers, torch.nn.Linear(4, 2))


def weights(model: torch.nn.Module) -> torch.Tensor:
    return torch.cat([parameter.detach().flatten() for parameter in model.parameters()])


def gradients(model: torch.nn.Module) -> torch.Tensor:
    held = [
        torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
        for parameter in model.parameters()
    ]
    return torch.cat([gradient.detach().flatten() for gradient in held])


def inputs_of(rank: int, count: int = 5) -> torch.Tensor:
    return torch.randn(count, 4, generator=torch.Generator().manual_seed(rank))
