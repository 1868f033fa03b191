"""The tools that the lessons use. `course/lab_names.py` lists them.

Each name is imported on first use, so a lesson waits only for the modules that it needs.
"""

from importlib import import_module
from typing import Any

from ddp_tutorial.course.lab_names import LAB_MODULES
from ddp_tutorial.launching.processes import warm_up

warm_up()


def __getattr__(name: str) -> Any:
    if name == "plots":
        return import_module("ddp_tutorial.course.plots")
    if name not in LAB_MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(LAB_MODULES[name]), name)


def __dir__() -> list[str]:
    return [*LAB_MODULES, "plots"]
