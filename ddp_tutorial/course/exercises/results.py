"""Reading what an answer returned. Any fair form will do; for another, say what to return.

`wanted` finishes the sentence "Return ...".
"""

from collections.abc import Iterable, Mapping
from itertools import islice
from numbers import Real
from typing import Any

import numpy as np
import torch

from ddp_tutorial.course.exercises.grading import Wrong, require, shown

MOST_ITEMS = 10_000  # Far more than any exercise asks for: an endless generator must end.
RANK_VARIABLES = ("RANK", "WORLD_SIZE", "LOCAL_RANK")


def unwanted(result: Any, wanted: str) -> Wrong:
    if result is None:
        return Wrong(f"Your function returned None. Is `return` missing? Return {wanted}.")
    if isinstance(result, str):
        return Wrong(f"Your function returned {shown(result)}. That is text. Return {wanted}.")
    kind = type(result).__name__
    return Wrong(f"Your function returned {shown(result)}, of type {kind}. Return {wanted}.")


def as_number(value: Any) -> Any:
    """The Python number in a number, or in a tensor or array of one element. Otherwise None."""
    if isinstance(value, torch.Tensor | np.ndarray | np.generic):
        elements = value.reshape(-1).tolist()
        value = elements[0] if len(elements) == 1 else None
    return value if isinstance(value, Real) else None


def number_from(result: Any, wanted: str) -> float:
    number = as_number(result)
    if number is None:
        raise unwanted(result, wanted)
    return number if isinstance(number, int) else float(number)


def truth_from(result: Any, wanted: str) -> bool:
    return bool(number_from(result, wanted))


def prediction_from(answer: Any) -> float:
    number = as_number(answer)
    require(number is not None, f"Your answer is {shown(answer)}. Give a number, without quotes.")
    return float(number)


def tensor_from(result: Any, wanted: str) -> torch.Tensor:
    """A copy, so that the judge sees the tensor as it was when the answer returned."""
    if not isinstance(result, torch.Tensor):
        raise unwanted(result, wanted)
    return result.detach().clone()


def items_from(result: Any, wanted: str) -> list[Any]:
    """The items of a list, tensor, generator or any other collection."""
    is_one_number = getattr(result, "ndim", None) == 0
    if isinstance(result, str | Mapping) or not isinstance(result, Iterable) or is_one_number:
        raise unwanted(result, wanted)
    return list(islice(result, MOST_ITEMS))


def numbers_from(result: Any, wanted: str) -> list[float]:
    items = items_from(result, wanted)
    for item in items:
        require(as_number(item) is not None, f"{shown(item)} is not a number. Return {wanted}.")
    return [number_from(item, wanted) for item in items]


def pair_from(result: Any, wanted: str) -> list[float]:
    numbers = numbers_from(result, wanted)
    if len(numbers) != 2:
        raise unwanted(numbers, wanted)
    return numbers


def setting_from(value: Any, name: str) -> int:
    """A whole number that is bound for an environment variable, and so may be text already."""
    text = value if isinstance(value, str) else str(as_number(value))
    require(
        text.removeprefix("-").isdecimal(),
        f"{name} is {shown(value)}. It must be an int, or an int's text.",
    )
    return int(text)


def rank_variables_from(result: Any) -> dict[str, int]:
    wanted = "a dictionary with the keys RANK, WORLD_SIZE and LOCAL_RANK"
    if not isinstance(result, Mapping):
        raise unwanted(result, wanted)
    for name in RANK_VARIABLES:
        require(name in result, f"Your dictionary has no {name}. Return {wanted}.")
    return {name: setting_from(result[name], name) for name in RANK_VARIABLES}
