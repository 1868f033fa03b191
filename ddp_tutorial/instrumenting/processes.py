"""Sets up a process of the script, which may have been forked from a warm server."""

import atexit
import json
import os
import sys
import threading

import numpy as np
import torch

from ddp_tutorial.instrumenting.landlock import forbid_writing_outside
from ddp_tutorial.instrumenting.scratch import Scratch
from ddp_tutorial.launching.rank import watch_parent


def enter_process(scratch: Scratch, index: int) -> None:
    """Standard input is a pipe from the supervisor. The process exits if that closes."""
    reset_inherited_state(json.loads(scratch.settings(index).read_text()))
    if forbid_writing_outside([str(scratch.root), "/dev", "/proc"]):
        scratch.landlock_marker.touch()
    threading.Thread(target=watch_parent, args=(os.dup(0), sys.stderr), daemon=True).start()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    atexit._clear()


def reset_inherited_state(settings: dict) -> None:
    """Make this forked process look like one that a launcher has just started."""
    os.environ.clear()
    os.environ.update(settings["environment"])
    os.chdir(settings["folder"])
    sys.path[:] = settings["path"]
    sys.stdout, sys.stderr = (
        open(descriptor, "w", buffering=1, encoding="utf-8", errors="replace", closefd=False)  # noqa: SIM115
        for descriptor in (1, 2)
    )
    if threads := os.environ.get("OMP_NUM_THREADS"):
        torch.set_num_threads(int(threads))
    torch.default_generator.seed()
    np.random.seed()


def shut_down() -> None:
    """Do what Python does at exit, in its order. A script may rely on it to end its children."""
    threading._shutdown()  # type: ignore[attr-defined]
    atexit._run_exitfuncs()
    # multiprocessing registered this handler before the script began, so it runs last.
    sys.modules["multiprocessing.util"]._exit_function()
