"""The life of one rank started by `launch`."""

import faulthandler
import functools
import json
import multiprocessing
import os
import pickle
import signal
import sys
import tempfile
import threading
import time
import traceback
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, NoReturn

import numpy as np
import torch
import torch.distributed as dist

from ddp_tutorial.launching.cell import apply_logging, explain_prompts, send_bars, tell_launcher
from ddp_tutorial.launching.torch_settings import apply_torch_settings
from ddp_tutorial.launching.transport import is_disk_full, receive_call, send_result
from ddp_tutorial.launching.variables import failing_variables
from ddp_tutorial.world import hold_group_until_exit, prepare_gloo

FIGURES_BACKEND = "ddp_tutorial.launching.figures"
NO_SPACE_CODE = 228  # With the temp folder full, a rank has only its exit code to say so.
LONGEST_SOCKET_FOLDER = 89 if sys.platform == "linux" else 85  # Bytes; a socket's path is short.
# SIGUSR1 is left to the learner: schedulers use it to ask for a snapshot.
STACK_SIGNAL = getattr(signal, "SIGUSR2", None)


def run_rank(folder: Path, rank: int) -> NoReturn:
    """Call the function. Standard input is a pipe from the kernel, and both outputs go to it."""
    code, in_function = 1, False
    try:
        stack_file = (folder / f"{rank}.stack").open("w")
        faulthandler.enable(stack_file)
        if STACK_SIGNAL:
            faulthandler.register(STACK_SIGNAL, stack_file)
        threading.Thread(target=watch_parent, args=(os.dup(0), stack_file), daemon=True).start()
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        settings = pickle.loads((folder / f"{rank}.settings").read_bytes())
        become_fresh_process(settings)
        keep_sockets_in(folder)
        guard_group_shutdown()
        explain_prompts()
        send_bars(settings["is_watched"])
        fn, args, classes = receive_call(folder / "call")
        # After the imports that the call needs, which the kernel's later choices overrode.
        apply_torch_settings(settings["torch"])
        apply_logging(settings["logging"])
        tell_launcher("started")
        in_function = True
        try:
            value = fn(*args)
        except SystemExit as stop:
            if stop.code:
                raise
            value = None
        in_function = False
        show_open_figures()
        send_result(value, classes, folder / f"{rank}.result")
        code = 0
    except BaseException as error:
        if is_disk_full(error) and not in_function:
            code = NO_SPACE_CODE
        else:
            code = record_failure(error, folder / f"{rank}.error")
            show_open_figures()
    finally:
        with suppress(Exception):
            for child in multiprocessing.active_children():  # Loader workers tidy up on SIGTERM.
                child.terminate()
            sys.stderr.flush()
            sys.stdout.flush()
            if code == 0 and not torch.cuda.is_initialized():
                # Freeing a process that holds torch takes as long as a short launch. The cell need
                # not wait for that, unless the next launch wants this one's GPU memory.
                tell_launcher("returned")
                time.sleep(0.01)  # Let the kernel have a core first.
        os._exit(code)


def watch_parent(lifeline: int, stack_file: IO[str]) -> None:
    """A byte asks for the stack, where signals cannot. The pipe's end means the kernel is gone."""
    while os.read(lifeline, 1):
        faulthandler.dump_traceback(stack_file)
    if hasattr(os, "killpg"):
        os.killpg(0, signal.SIGKILL)
    os._exit(1)


def become_fresh_process(settings: dict) -> None:
    """Take on the kernel's surroundings, and shed what a fork inherits but torchrun would not."""
    os.environ.clear()
    os.environ.update(settings["environment"])
    tempfile.tempdir = None  # The fork server chose one before TMPDIR was last set.
    os.chdir(settings["folder"])
    sys.path[:] = settings["path"]
    sys.argv[1:] = []
    sys.stdout, sys.stderr = (
        open(descriptor, "w", buffering=1, encoding="utf-8", errors="replace", closefd=False)  # noqa: SIM115
        for descriptor in (1, 2)
    )
    if settings["affinity"]:
        os.sched_setaffinity(0, settings["affinity"])
    prepare_gloo(int(os.environ["WORLD_SIZE"]), one_node=True)
    torch.set_num_threads(settings["threads"])
    dist.set_debug_level_from_env()
    torch.default_generator.seed()
    np.random.seed()
    if hasattr(os, "fork"):  # Only a fork can hand a loader worker a class defined in a cell.
        multiprocessing.set_start_method("fork", force=True)


def keep_sockets_in(folder: Path) -> None:
    """Each loader worker would make a pymp-* folder, and leave it behind if it is killed."""
    if len(os.fsencode(folder)) <= LONGEST_SOCKET_FOLDER:
        multiprocessing.current_process()._config["tempdir"] = str(folder)  # type: ignore[attr-defined]


def guard_group_shutdown() -> None:
    """Give a function that calls init_process_group itself the protection of `process_group`."""
    destroy = dist.destroy_process_group

    @functools.wraps(destroy)
    def destroy_safely(*args: Any, **options: Any) -> None:
        hold_group_until_exit()
        destroy(*args, **options)

    dist.destroy_process_group = dist.distributed_c10d.destroy_process_group = destroy_safely


def show_open_figures() -> None:
    if FIGURES_BACKEND not in sys.modules:
        return
    try:
        sys.modules[FIGURES_BACKEND].FigureManager.pyplot_show()
    except Exception as error:  # Not worth losing the result for.
        print(f"A figure could not be drawn: {error}")


def record_failure(error: BaseException, path: Path) -> int:
    """Returns the rank's exit code."""
    now = time.time()
    below_run_rank = error.__traceback__.tb_next if error.__traceback__ else None
    text = "".join(traceback.format_exception(type(error), error, below_run_rank))
    summary = "".join(traceback.format_exception_only(type(error), error)).strip()
    variables = failing_variables(error)
    record = {"time": now, "traceback": text, "summary": summary, "variables": variables}
    try:
        path.write_text(json.dumps(record))
    except OSError as failure:
        print(text, end="")
        return NO_SPACE_CODE if is_disk_full(failure) else 1
    return 1


if __name__ == "__main__":
    run_rank(Path(sys.argv[1]), int(sys.argv[2]))
