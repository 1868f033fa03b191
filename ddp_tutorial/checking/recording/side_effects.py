"""Stops the script from causing side effects through shell commands and experiment trackers."""

import os
import re
import shlex
import subprocess
import sys
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

from ddp_tutorial.checking.patching import Function, intercept
from ddp_tutorial.checking.recording.overlay import Overlay
from ddp_tutorial.checking.recording.recorder import Recorder

WRITING_PROGRAMS = "rm|rmdir|mv|cp|ln|mkdir|touch|tee|rsync|scp|sbatch|scancel|aws|gsutil|rclone"
WRITING_COMMAND = re.compile(
    rf"(^|[;&|(]|\bxargs|-exec|sh -c)[\s']*(\S*/)?({WRITING_PROGRAMS})\s|\s-delete\b"
)
REDIRECTION = re.compile(r">(?![>&]|\s*/dev/)")


def skip_commands_that_write(recorder: Recorder, overlay: Overlay) -> None:
    def is_skipped(command: str, in_shell: bool) -> bool:
        if not (WRITING_COMMAND.search(command) or (in_shell and REDIRECTION.search(command))):
            return False
        recorder.note("skipped a command")
        Path(overlay.command_was_skipped).touch()
        return True

    @intercept(os, "system")
    def system(original: Function, command: Any) -> Any:
        return 0 if is_skipped(os.fsdecode(command), in_shell=True) else original(command)

    @intercept(subprocess.Popen, "__init__")
    def popen(original: Function, process: Any, args: Any, *more_args: Any, **kwargs: Any) -> None:
        if isinstance(args, str | bytes | os.PathLike):
            command = os.fsdecode(args)
        else:
            args = list(args)
            command = shlex.join(map(os.fsdecode, args))
        if is_skipped(command, kwargs.get("shell", False)):
            args = ["true"]
        original(process, args, *more_args, **kwargs)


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
