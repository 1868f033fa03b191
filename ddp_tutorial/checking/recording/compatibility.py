"""Tells a mismatch between the checker and the installed torch from an error in the script."""

import os
import sys
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType

from ddp_tutorial.checking.events import Incompatible, ScriptEnded
from ddp_tutorial.checking.plan import ScratchDir
from ddp_tutorial.checking.recording.recorder import CHECKER, Recorder
from ddp_tutorial.instrumenting.patching import MissingTarget, package_of


def is_missing_from_torch(error: BaseException) -> bool:
    if isinstance(error, ImportError):
        return str(error.name).partition(".")[0] == "torch"
    return isinstance(error, AttributeError) and package_of(error.obj) == "torch"


def is_incompatibility(error: BaseException | None) -> bool:
    """Whether a hook failed because something that it patches or reads in torch is missing."""
    if isinstance(error, MissingTarget):
        return True
    if not isinstance(error, AttributeError) or not is_missing_from_torch(error):
        return False
    if not (isinstance(error.obj, ModuleType) or str(error.name).startswith("_")):
        return False
    frames = traceback.extract_tb(error.__traceback__)
    in_checker = [frame for frame in frames if frame.filename.startswith(CHECKER)]
    # The script's own calls pass through hooks too, so the hook's line must name the attribute.
    return bool(in_checker) and f".{error.name}" in (in_checker[-1].line or "")


def record_incompatibility(recorder: Recorder, error: BaseException) -> None:
    package = error.package if isinstance(error, MissingTarget) else "torch"
    version = getattr(sys.modules.get(package), "__version__", "")
    if package in sys.stdlib_module_names:
        package, version = "Python", sys.version.split()[0]
    recorder.write(Incompatible(f"{package} {version}".strip(), str(error).partition(" (/")[0]))


@contextmanager
def exit_if_incompatible(scratch: ScratchDir) -> Iterator[None]:
    """Guard the installation of the hooks, which happens before any of the script has run."""
    recorder = Recorder(scratch.plan(), scratch)
    try:
        yield
    except Exception as error:
        if isinstance(error, MissingTarget) or is_missing_from_torch(error):
            record_incompatibility(recorder, error)
        else:
            text = traceback.format_exc().rstrip()
            recorder.write(ScriptEnded(time.time(), repr(error), text, in_checker=True))
        os._exit(1)
