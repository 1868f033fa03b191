"""Lets the script import the modules that it has written, as Hugging Face's libraries do."""

import os
import posix
from importlib import _bootstrap_external
from importlib.machinery import SourceFileLoader
from types import SimpleNamespace

from ddp_tutorial.instrumenting.overlay import Overlay
from ddp_tutorial.instrumenting.patching import Function, intercept, set_attributes
from ddp_tutorial.instrumenting.user_code import LIBRARIES


def import_through_overlay(overlay: Overlay) -> None:
    def is_unchanged(path: str) -> bool:
        """Installed libraries bypass the overlay, which would slow down their many imports."""
        return overlay.is_bypassed or os.fspath(path).startswith(LIBRARIES)

    def locate(path: str) -> str:
        if is_unchanged(path):
            return path
        with overlay.bypassed():
            # The import system lists a folder again only if its modification time has changed.
            copy = overlay.root + overlay.resolve(os.fspath(path), follow=True)
            return copy if os.path.isdir(copy) else overlay.path_for_reading(os.fspath(path))

    def stat(path: str) -> os.stat_result:
        return posix.stat(locate(path))

    def listdir(path: str) -> list[str]:
        return posix.listdir(path) if is_unchanged(path) else os.listdir(path)

    @intercept(SourceFileLoader, "get_data")
    def get_data(original: Function, loader: SourceFileLoader, path: str) -> bytes:
        data: bytes = original(loader, locate(path))
        return data

    # The import system calls the `posix` module, which the patches to `os` do not reach.
    functions = vars(posix) | {"stat": stat, "listdir": listdir}
    set_attributes(_bootstrap_external, _os=SimpleNamespace(**functions))
