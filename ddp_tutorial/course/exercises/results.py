"""Convert what an answer returned into the type that a grader needs.

Any reasonable form is accepted, such as a one-element tensor for a number. For anything else, the
feedback says what to return: `wanted` completes the sentence "Return ...".
"""

from collections.abc import Iterable, Mapping
from itertools import islice
from numbers import Real
from typing import Any

import numpy as np
import torch

from ddp_tutorial.course.exercises.grading import Wrong, require, short_repr

MAX_ITEMS = 10_000  # Cuts off an endless generator. No exercise asks for nearly so many items.
RANK_VARIABLES = ("RANK", "WORLD_SIZE", "LOCAL_RANK")


def wrong_type(result: Any, wanted: str) -> Wrong:
    if result is None:
        return Wrong(f"Your function returned None. Is `return` missing? Return {wanted}.")
    if isinstance(result, str):
        return Wrong(f"Your function returned the string {short_repr(result)}. Return {wanted}.")
    name = type(result).__name__
    return Wrong(f"Your function returned {short_repr(result)}, of type {name}. Return {wanted}.")


def as_number(value: Any) -> Any:
    """Return a number, or the only element of a tensor or array. Return None for anything else."""
    if isinstance(value, torch.Tensor | np.ndarray | np.generic):
        elements = value.reshape(-1).tolist()
        value = elements[0] if len(elements) == 1 else None
    return value if isinstance(value, Real) else None


def number_from(result: Any, wanted: str) -> float:
    number = as_number(result)
    if number is None:
        raise wrong_type(result, wanted)
    return number if isinstance(number, int) else float(number)


def bool_from(result: Any, wanted: str) -> bool:
    return bool(number_from(result, wanted))


def prediction_from(answer: Any) -> float:
    """The answer to a Predict exercise, which is a number and not a function."""
    number = as_number(answer)
    require(
        number is not None, f"Your answer is {short_repr(answer)}. Give a number, without quotes."
    )
    return float(number)


def tensor_from(result: Any, wanted: str) -> torch.Tensor:
    """Return a copy, so that a transfer that is still running cannot change it afterwards."""
    if not isinstance(result, torch.Tensor):
        raise wrong_type(result, wanted)
    return result.detach().clone()


def array_from(result: Any, wanted: str) -> torch.Tensor:
    """The numbers of a tensor, a NumPy array or nested lists, as a tensor of the same shape."""

    def to_lists(part: Any) -> Any:
        if isinstance(part, list | tuple):
            return [to_lists(item) for item in part]
        return part.tolist() if isinstance(part, torch.Tensor | np.ndarray | np.generic) else part

    try:
        return torch.tensor(to_lists(result))
    except (TypeError, ValueError, RuntimeError):
        raise wrong_type(result, wanted) from None


def items_from(result: Any, wanted: str) -> list[Any]:
    """The items of a list, tensor, generator or any other iterable."""
    is_scalar = getattr(result, "ndim", None) == 0
    if isinstance(result, str | Mapping) or not isinstance(result, Iterable) or is_scalar:
        raise wrong_type(result, wanted)
    return list(islice(result, MAX_ITEMS))


def numbers_from(result: Any, wanted: str) -> list[float]:
    items = items_from(result, wanted)
    for item in items:
        require(
            as_number(item) is not None, f"{short_repr(item)} is not a number. Return {wanted}."
        )
    return [number_from(item, wanted) for item in items]


def pair_from(result: Any, wanted: str) -> list[float]:
    numbers = numbers_from(result, wanted)
    if len(numbers) != 2:
        raise wrong_type(numbers, wanted)
    return numbers


def env_int_from(value: Any, name: str) -> int:
    """An integer that is meant for an environment variable, and so may also be a string."""
    text = value if isinstance(value, str) else str(as_number(value))
    require(
        text.removeprefix("-").isdecimal(),
        f"{name} is {short_repr(value)}. It must be an int, or a string of digits.",
    )
    return int(text)


def rank_variables_from(result: Any) -> dict[str, int]:
    wanted = "a dictionary with the keys RANK, WORLD_SIZE and LOCAL_RANK"
    if not isinstance(result, Mapping):
        raise wrong_type(result, wanted)
    for name in RANK_VARIABLES:
        require(name in result, f"Your dictionary has no {name}. Return {wanted}.")
    return {name: env_int_from(result[name], name) for name in RANK_VARIABLES}
