"""Helpers for monkey-patching functions of torch and the standard library."""

import functools
import sys
from collections.abc import Callable
from importlib.machinery import SourceFileLoader
from types import ModuleType
from typing import Any

Function = Callable[..., Any]


class MissingTarget(Exception):
    """The installed version of a package lacks something that has to be patched."""

    def __init__(self, message: str, package: str = "torch") -> None:
        super().__init__(message)
        self.package = package


def full_name(owner: object) -> str:
    if isinstance(owner, ModuleType):
        return owner.__name__
    kind = owner if isinstance(owner, type) else type(owner)
    return f"{kind.__module__}.{kind.__name__}"


def package_of(owner: object) -> str:
    return full_name(owner).partition(".")[0]


def require(owner: object, name: str) -> None:
    if not hasattr(owner, name):
        raise MissingTarget(f"{full_name(owner)}.{name} is missing", package_of(owner))


def intercept(owner: object, name: str, *other_owners: object) -> Callable[[Function], None]:
    """A decorator that replaces `owner.name`, and the same name in `other_owners`.

    The decorated function is called with the original function, followed by the call's arguments.
    """

    def install(wrapper: Function) -> None:
        require(owner, name)
        original = getattr(owner, name)

        @functools.wraps(original)
        def replacement(*args: Any, **kwargs: Any) -> Any:
            return wrapper(original, *args, **kwargs)

        for target in (owner, *other_owners):
            setattr(target, name, replacement)

    return install


def set_attributes(owner: object, **attributes: object) -> None:
    """In torch's modules and classes each name must exist, or the patch would have no effect."""
    for name, value in attributes.items():
        if isinstance(owner, ModuleType | type) and package_of(owner) == "torch":
            require(owner, name)
        setattr(owner, name, value)


def on_import(actions: dict[str, Function]) -> None:
    """Call `actions[name](module)` if the module `name` is imported, now or later."""
    for name in actions.keys() & sys.modules.keys():
        actions[name](sys.modules[name])

    @intercept(SourceFileLoader, "exec_module")
    def execute(original: Function, loader: SourceFileLoader, module: ModuleType) -> None:
        original(loader, module)
        if module.__name__ in actions:
            actions[module.__name__](module)
