"""Patches libraries as they are imported, and stops experiment trackers from logging the run."""

import sys
from importlib.machinery import SourceFileLoader
from types import ModuleType
from typing import Any

from ddp_tutorial.checking.patching import Function, intercept


def on_import(actions: dict[str, Function]) -> None:
    """Call `actions[name](module)` if the module `name` is imported, now or later."""
    for name in actions.keys() & sys.modules.keys():
        actions[name](sys.modules[name])

    @intercept(SourceFileLoader, "exec_module")
    def execute(original: Function, loader: SourceFileLoader, module: ModuleType) -> None:
        original(loader, module)
        if module.__name__ in actions:
            actions[module.__name__](module)


def disable_wandb(wandb: ModuleType) -> None:
    """WANDB_MODE is not enough, because an argument to `wandb.init` overrides it."""

    @intercept(wandb, "init")
    def init(original: Function, *args: Any, **kwargs: Any) -> Any:
        return original(*args, **{**kwargs, "mode": "disabled"})

    @intercept(wandb, "login")
    def login(original: Function, *args: Any, **kwargs: Any) -> bool:
        return True


def keep_mlflow_local(mlflow: ModuleType) -> None:
    @intercept(mlflow, "set_tracking_uri")
    def keep_local(original: Function, *args: Any, **kwargs: Any) -> None:
        pass


TRACKERS: dict[str, Function] = {"wandb": disable_wandb, "mlflow": keep_mlflow_local}
