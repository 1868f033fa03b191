"""Stops experiment trackers from logging the run."""

from types import ModuleType
from typing import Any

from ddp_tutorial.instrumenting.patching import Function, intercept

TRACKERS_OFF = {
    "WANDB_MODE": "disabled",
    "SWANLAB_MODE": "disabled",
    "NEPTUNE_MODE": "debug",
    "COMET_MODE": "DISABLED",
    "COMET_START_ONLINE": "0",
    "CLEARML_OFFLINE_MODE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}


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
