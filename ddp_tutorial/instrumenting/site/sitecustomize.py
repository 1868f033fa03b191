"""On the script's PYTHONPATH, to instrument every Python interpreter that it starts."""

import os
import runpy
import sys
from importlib import import_module
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path

UNINSTRUMENTED_PROGRAMS = (
    "resource_tracker",
    "torch.distributed.run",
    "torch.distributed.launch",
    "/torchrun",
)


def run_hidden_sitecustomize() -> None:
    elsewhere = [entry for entry in sys.path if entry != os.path.dirname(__file__)]
    hidden = PathFinder.find_spec("sitecustomize", elsewhere)
    if hidden and hidden.origin:
        runpy.run_path(hidden.origin)


def instrument() -> None:
    is_exempt = any(name in word for name in UNINSTRUMENTED_PROGRAMS for word in sys.orig_argv)
    if is_exempt or not find_spec("torch"):
        return
    if not find_spec("ddp_tutorial"):
        sys.path.append(str(Path(__file__).parents[3]))
    from ddp_tutorial.instrumenting.environment import HOOKS_VARIABLE, SCRATCH_VARIABLE

    hooks = import_module(os.environ[HOOKS_VARIABLE])
    hooks.instrument_new_interpreter(Path(os.environ[SCRATCH_VARIABLE]))


if __name__ == "sitecustomize":
    run_hidden_sitecustomize()
    instrument()
