"""The life of one process that the checker starts."""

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

from ddp_tutorial.checking.launchers import arguments_for, download_caches
from ddp_tutorial.checking.plan import Plan, Scratch
from ddp_tutorial.checking.watching.landlock import forbid_writing_outside
from ddp_tutorial.checking.watching.start import Watcher
from ddp_tutorial.launching.rank import watch_parent


def run_rank(folder: Path, number: int) -> NoReturn:
    """Standard input is a pipe from the checker. When that closes, the process ends."""
    scratch = Scratch(folder)
    plan, code = scratch.plan(), 1
    become_fresh_process(json.loads((folder / f"{number}.settings").read_text()))
    is_confined = forbid_writing_outside([str(folder), "/dev", "/proc", *download_caches()])
    threading.Thread(target=watch_parent, args=(os.dup(0), sys.stderr), daemon=True).start()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    atexit._clear()
    watcher = Watcher(scratch)
    if is_confined:
        watcher.journal.note("confined")
    watcher.watch_for_standstills()
    try:
        run_script(plan, number)
    except BaseException as error:
        watcher.finish(error)
        code = 0 if isinstance(error, SystemExit) and not error.code else 1
    else:
        # As Python does on its way out: a script may leave the waiting for its children to this.
        threading._shutdown()  # type: ignore[attr-defined]
        sys.modules["multiprocessing.util"]._exit_function()
        atexit._run_exitfuncs()
        watcher.finish()
        code = 0
    finally:
        with suppress(Exception):
            sys.stdout.flush()
        os._exit(code)


def become_fresh_process(settings: dict) -> None:
    """Shed what a fork inherits, and a launcher's process would not."""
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


def run_script(plan: Plan, number: int) -> None:
    sys.argv[:] = [str(plan.script), *arguments_for(plan, number)]
    if plan.module:
        sys.path.insert(0, os.getcwd())
        runpy.run_module(plan.module, run_name="__main__", alter_sys=True)
    else:
        sys.path.insert(0, str(plan.script.resolve().parent))
        runpy.run_path(str(plan.script), run_name="__main__")


if __name__ == "__main__":
    run_rank(Path(sys.argv[1]), int(sys.argv[2]))
