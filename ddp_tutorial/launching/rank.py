"""The entry point of a rank process started by `launch`."""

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

from ddp_tutorial.launching.frame_locals import format_locals
from ddp_tutorial.launching.pickling import is_disk_full, receive_call, send_result
from ddp_tutorial.launching.rank_io import (
    apply_logging_config,
    disable_prompts,
    redirect_tqdm,
    send_to_launcher,
)
from ddp_tutorial.launching.torch_settings import apply_torch_settings
from ddp_tutorial.world import hold_group_until_exit, prepare_gloo

FIGURES_BACKEND = "ddp_tutorial.launching.figures"
DISK_FULL_EXIT_CODE = 228  # A rank cannot write an error file when the temp folder is full.
# In bytes. The path of a Unix socket is limited to about 100.
MAX_SOCKET_FOLDER_LENGTH = 89 if sys.platform == "linux" else 85
# SIGUSR1 is left to the user, because schedulers use it to request a snapshot.
STACK_SIGNAL = getattr(signal, "SIGUSR2", None)


def run_rank(folder: Path, rank: int) -> NoReturn:
    """Call the user's function. stdin, stdout and stderr are pipes to the launcher."""
    code = 1
    in_function = False
    try:
        stack_file = (folder / f"{rank}.stack").open("w")
        faulthandler.enable(stack_file)
        if STACK_SIGNAL:
            faulthandler.register(STACK_SIGNAL, stack_file)
        threading.Thread(target=watch_parent, args=(os.dup(0), stack_file), daemon=True).start()
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        settings = pickle.loads((folder / f"{rank}.settings").read_bytes())
        reset_process_state(settings)
        keep_sockets_in(folder)
        guard_group_shutdown()
        disable_prompts()
        redirect_tqdm(settings["interactive"])
        fn, args, classes = receive_call(folder / "call")
        # Unpickling imports modules, which may change these settings. The caller's values must win.
        apply_torch_settings(settings["torch"])
        apply_logging_config(settings["logging"])
        send_to_launcher("started")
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
            code = DISK_FULL_EXIT_CODE
        else:
            code = record_failure(error, folder / f"{rank}.error")
            show_open_figures()
    finally:
        with suppress(Exception):
            for child in multiprocessing.active_children():  # Workers clean up on SIGTERM.
                child.terminate()
            sys.stderr.flush()
            sys.stdout.flush()
            if code == 0 and not torch.cuda.is_initialized():
                # Exiting takes as long as a short launch, so tell the launcher not to wait for it.
                # With CUDA it must wait, because the next launch may need the GPU memory.
                send_to_launcher("returned")
                time.sleep(0.01)  # Yield the CPU to the launcher before the slow exit.
        os._exit(code)


def watch_parent(parent_pipe: int, stack_file: IO[str]) -> None:
    """Kill this rank when the launcher closes the pipe.

    A byte on the pipe requests a stack dump. That is for Windows, which has no SIGUSR2.
    """
    while os.read(parent_pipe, 1):
        faulthandler.dump_traceback(stack_file)
    if hasattr(os, "killpg"):
        os.killpg(0, signal.SIGKILL)
    os._exit(1)


def reset_process_state(settings: dict) -> None:
    """Apply the caller's environment, and reset the state inherited from the fork server."""
    os.environ.clear()
    os.environ.update(settings["environment"])
    tempfile.tempdir = None  # The fork server's cached value may predate a change to TMPDIR.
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
    if hasattr(os, "fork"):  # Only forked DataLoader workers can use a class defined in a cell.
        multiprocessing.set_start_method("fork", force=True)


def keep_sockets_in(folder: Path) -> None:
    """Stop DataLoader workers from creating pymp-* folders, which a killed worker leaves behind."""
    if len(os.fsencode(folder)) <= MAX_SOCKET_FOLDER_LENGTH:
        multiprocessing.current_process()._config["tempdir"] = str(folder)  # type: ignore[attr-defined]


def guard_group_shutdown() -> None:
    """Apply `hold_group_until_exit` to code that calls destroy_process_group() itself."""
    destroy = dist.destroy_process_group

    @functools.wraps(destroy)
    def destroy_safely(*args: Any, **kwargs: Any) -> None:
        hold_group_until_exit()
        destroy(*args, **kwargs)

    dist.destroy_process_group = dist.distributed_c10d.destroy_process_group = destroy_safely


def show_open_figures() -> None:
    if FIGURES_BACKEND not in sys.modules:
        return
    try:
        sys.modules[FIGURES_BACKEND].FigureManager.pyplot_show()
    except Exception as error:  # A broken figure must not lose the function's result.
        print(f"A figure could not be drawn: {error}")


def record_failure(error: BaseException, path: Path) -> int:
    """Write the error to `path` for the launcher, and return the rank's exit code."""
    now = time.time()
    below_run_rank = error.__traceback__.tb_next if error.__traceback__ else None
    text = "".join(traceback.format_exception(type(error), error, below_run_rank))
    summary = "".join(traceback.format_exception_only(type(error), error)).strip()
    variables = format_locals(error)
    record = {"time": now, "traceback": text, "summary": summary, "variables": variables}
    try:
        path.write_text(json.dumps(record))
    except OSError as failure:
        print(text, end="")
        return DISK_FULL_EXIT_CODE if is_disk_full(failure) else 1
    return 1


if __name__ == "__main__":
    run_rank(Path(sys.argv[1]), int(sys.argv[2]))
