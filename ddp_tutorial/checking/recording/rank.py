"""The entry point of each process that the checker starts."""

import atexit
import json
import os
import runpy
import sys
import threading
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

import numpy as np
import torch

from ddp_tutorial.checking.launchers import arguments_for
from ddp_tutorial.checking.plan import Plan, ScratchDir
from ddp_tutorial.checking.recording.compatibility import exit_if_incompatible
from ddp_tutorial.checking.recording.landlock import forbid_writing_outside
from ddp_tutorial.launching.rank import watch_parent


def run_rank(folder: Path, process_index: int) -> NoReturn:
    """Run the script. Standard input is a pipe from the checker; the process exits if it closes."""
    scratch = ScratchDir(folder)
    plan, code = scratch.plan(), 1
    reset_inherited_state(json.loads((folder / f"{process_index}.settings").read_text()))
    if forbid_writing_outside([str(folder), "/dev", "/proc"]):
        scratch.landlock_marker.touch()
    threading.Thread(target=watch_parent, args=(os.dup(0), sys.stderr), daemon=True).start()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    atexit._clear()
    with exit_if_incompatible(scratch):  # The hooks import names that are private to torch.
        from ddp_tutorial.checking.recording.install import Instrumentation

        instrumentation = Instrumentation(scratch)
    instrumentation.start_stall_detector()
    try:
        try:
            run_script(plan, process_index)
        except SystemExit as error:
            if error.code:
                raise
        shut_down()
    except BaseException as error:
        instrumentation.finish(error)
    else:
        instrumentation.finish()
        code = 0
    finally:
        with suppress(Exception):
            sys.stdout.flush()
        os._exit(code)


def shut_down() -> None:
    """Do what Python does at exit, in its order. A script may rely on it to end its children."""
    threading._shutdown()  # type: ignore[attr-defined]
    atexit._run_exitfuncs()
    # multiprocessing registered this handler before the script began, so it runs last.
    sys.modules["multiprocessing.util"]._exit_function()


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
    torch.set_num_threads(int(os.environ["OMP_NUM_THREADS"]))
    torch.default_generator.seed()
    np.random.seed()


def run_script(plan: Plan, process_index: int) -> None:
    sys.argv[:] = [str(plan.script), *arguments_for(plan, process_index)]
    if plan.module:
        sys.path.insert(0, os.getcwd())
        runpy.run_module(plan.module, run_name="__main__", alter_sys=True)
    else:
        sys.path.insert(0, str(plan.script.resolve().parent))
        runpy.run_path(str(plan.script), run_name="__main__")


if __name__ == "__main__":
    run_rank(Path(sys.argv[1]), int(sys.argv[2]))
