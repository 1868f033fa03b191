"""Tells the user's own source files from those of libraries."""

import os
import sysconfig
from collections.abc import Callable
from functools import cache
from pathlib import Path

from ddp_tutorial.instrumenting.invocation import Invocation

LIBRARIES = (
    *(sysconfig.get_path(name) + os.sep for name in ("stdlib", "purelib", "platlib")),
    f"{Path(__file__).parents[1]}{os.sep}",
    "<",
)


def user_file_filter(invocation: Invocation) -> Callable[[str], bool]:
    script, package = invocation.script, invocation.user_package
    # Treat folders that `pip install --target` has filled as libraries too.
    other_libraries = [
        f"{folder}{os.sep}"
        for folder in filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
        if any(Path(folder).glob("*.dist-info")) and not script.is_relative_to(folder)
    ]

    @cache
    def is_user_file(filename: str) -> bool:
        if filename == str(script) or (package and filename.startswith(f"{package}/")):
            return True
        is_installed = "site-packages" in filename or "dist-packages" in filename
        return not (is_installed or filename.startswith((*LIBRARIES, *other_libraries)))

    return is_user_file
