"""Helpers for monkey-patching functions of torch and the standard library."""

import functools
from collections.abc import Callable
from typing import Any

Function = Callable[..., Any]


def intercept(owner: object, name: str, *other_owners: object) -> Callable[[Function], None]:
    """A decorator that replaces `owner.name`, and the same name in `other_owners`.

    The decorated function is called with the original function, followed by the call's arguments.
    """

    def install(wrapper: Function) -> None:
        original = getattr(owner, name)

        @functools.wraps(original)
        def replacement(*args: Any, **kwargs: Any) -> Any:
            return wrapper(original, *args, **kwargs)

        for target in (owner, *other_owners):
            setattr(target, name, replacement)

    return install


def set_attributes(owner: object, **attributes: object) -> None:
    for name, value in attributes.items():
        setattr(owner, name, value)
