"""`launch`: torchrun for a function."""

import base64
import os
import pickle
import socket
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch.distributed as dist

from ddp_tutorial.errors import UsageError
from ddp_tutorial.launching import reports
from ddp_tutorial.launching.output import (
    ProgressBars,
    in_kernel,
    is_interactive,
    print_labelled,
    show_figure,
)
from ddp_tutorial.launching.pickling import explain_full_disk, receive_result, send_call
from ddp_tutorial.launching.processes import RankProcess, rank_starter
from ddp_tutorial.launching.rank import FIGURES_BACKEND
from ddp_tutorial.launching.rank_io import MESSAGE_PREFIX, read_logging_config
from ddp_tutorial.launching.supervisor import EXIT_TIMEOUT, Exit, Supervisor
from ddp_tutorial.launching.torch_settings import read_torch_settings
from ddp_tutorial.machine import usable_cores
from ddp_tutorial.world import LOOPBACK_INTERFACE

STARTUP_TIMEOUT = 300  # Seconds for a rank to import torch, on a busy machine with a slow disk.
ROOT_CAUSE_TIMEOUT = 3  # Seconds to wait for the real error after peers lose their connection.
STOPPED = "the ranks were stopped."


def launch(
    fn: Callable[..., Any],
    *args: Any,
    nprocs: int = 2,
    timeout: float | None = 600,
    quiet: bool = False,
) -> list[Any]:
    """Call `fn(*args)` in `nprocs` new processes, and return their results in rank order.

    Each process gets torchrun's environment variables and no process group, so `fn` can call
    `init_process_group` as a script would. Returned tensors are moved to the CPU. The call and the
    results are passed through files in the temp folder.

    Args:
        timeout: Seconds to wait, counted from when all ranks have started. None sets no limit.
        quiet: Hide the ranks' output, progress bars and figures.

    Raises:
        RankError: A rank raised an exception or died.
        HangError: The ranks were still running after `timeout` seconds.
        KeyboardInterrupt: The call was interrupted. The message shows the line that each rank was
            on. Further interrupts are ignored for up to 10 seconds while the ranks are stopped.

    Output:
        - stdout and stderr are merged, and shown line by line with the rank's number. IPython's
          `display` only prints text.
        - tqdm bars update live, and a saved notebook or a log keeps only their final state.
          `position` is ignored. Inside `fn`, import from `tqdm` or `tqdm.auto`, not
          `tqdm.notebook`.
        - In a notebook, matplotlib figures appear at `plt.show()` or when `fn` ends.
        - Log records use the caller's levels and `basicConfig` format, unless `fn` calls
          `basicConfig` itself.

    The ranks inherit:
        - Copies of `fn`, its arguments, and the notebook's globals that it uses.
        - The working directory, environment variables, `sys.path`, CPU affinity and log levels.
        - torch's default dtype and device, deterministic mode, anomaly detection, print options,
          `set_warn_always`, matmul precision and TF32, reduced-precision reductions, attention
          backends, the `enabled` and `deterministic` flags of cuDNN and oneDNN, and
          `cudnn.benchmark`.

    They do not inherit the following, so set these inside `fn`:
        - Changes to imported modules, such as monkey patches, `rcParams` or NumPy's print options.
          Each rank imports modules from their current files.
        - Seeds. Each rank seeds torch, NumPy and `random` from the operating system.
        - Grad mode, or an enclosing `inference_mode`, `autocast` or `with torch.device(...)`.
        - Other torch settings, such as `set_num_threads`, `cuda.set_device`, the sharing strategy,
          the preferred BLAS library, and the Dynamo and Inductor configuration.
        - Logging handlers, warning filters and signal handlers.

    Differences from torchrun:
        - There is one node and no restart. `sys.argv` has no arguments, and `__main__` is not your
          code. There is no stdin, so `input()` and breakpoints raise an error.
        - On Linux, ranks are forked from a server that has already imported torch, Dynamo, NumPy
          and tqdm and has called `gc.freeze()`, so `hash("text")` is the same on all ranks. In a
          notebook, the server starts when `launch` or `ddp_tutorial.lab` is imported; elsewhere,
          at the first call. Changing a variable that is read at import, such as TORCH_LOGS,
          restarts it, which takes a few seconds.
        - Each rank gets an equal share of the usable cores, and OMP_NUM_THREADS can only lower it.
          Idle OpenMP threads sleep. One extra thread watches the caller. Several ranks on Linux
          run under SCHED_BATCH.
        - DataLoader workers are forked wherever fork is available.
        - All traffic uses loopback: GLOO_SOCKET_IFNAME and NCCL_SOCKET_IFNAME are overwritten.
          RES_OPTIONS retries a DNS query after one second. In a notebook, MPLBACKEND is set.
        - TORCHELASTIC_ERROR_FILE, TORCHELASTIC_SIGNALS_TO_HANDLE and
          TORCH_NCCL_ASYNC_ERROR_HANDLING are not set.
        - A failure, an interrupt, the timeout or the caller's death kills the ranks at once with
          SIGKILL. No signal is forwarded. SIGUSR2 is reserved, and `faulthandler` is enabled.
        - `destroy_process_group` keeps the group's threads until the rank exits, which avoids a
          rare deadlock.
        - When `fn` ends, `atexit` handlers do not run, threads are not joined, open files are not
          flushed, and child processes are killed.
    """
    if not callable(fn):
        raise UsageError("launch needs a function: write launch(train, 3), not launch(train(3)).")
    if not isinstance(nprocs, int) or nprocs < 1:
        raise UsageError(f"nprocs is {nprocs!r}. Give a whole number of at least 1.")
    if timeout is not None and not (isinstance(timeout, int | float) and timeout > 0):
        raise UsageError(f"timeout is {timeout!r}. Give a number of seconds above 0, or None.")
    with (
        reports.clean_interrupt(STOPPED),
        explain_full_disk(),
        tempfile.TemporaryDirectory(prefix="ddp-launch-", ignore_cleanup_errors=True) as name,
    ):
        folder = Path(name)
        classes = send_call(fn, args, folder / "call")
        store = loopback_store()
        ranks = Ranks(folder, quiet)
        try:
            ranks.start(nprocs, store.port)
            ranks.supervise(timeout)
        except KeyboardInterrupt:
            raise KeyboardInterrupt(f"{STOPPED}\n\n{ranks.describe_stacks()}".strip()) from None
        finally:
            ranks.stop()
            del store  # Otherwise a traceback that the notebook saves would keep the port open.
        return [receive_result(folder / f"{rank}.result", classes) for rank in range(nprocs)]


def loopback_store() -> dist.TCPStore:
    """Create the rendezvous store. We bind its socket, or it would listen on every interface."""
    listener = socket.create_server(("127.0.0.1", 0), backlog=socket.SOMAXCONN)
    port = listener.getsockname()[1]
    return dist.TCPStore(
        "127.0.0.1",
        port,
        is_master=True,
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
        use_libuv=sys.platform != "win32",
    )


def rank_settings(rank: int, nprocs: int, port: int) -> dict[str, Any]:
    threads = max(1, usable_cores() // nprocs)
    requested = os.environ.get("OMP_NUM_THREADS", "")
    if requested.isdecimal() and int(requested) > 0:
        threads = min(threads, int(requested))
    variables = {
        **dict.fromkeys(("RANK", "LOCAL_RANK", "ROLE_RANK"), rank),
        **dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE", "ROLE_WORLD_SIZE"), nprocs),
        "GROUP_RANK": 0,
        "GROUP_WORLD_SIZE": 1,
        "ROLE_NAME": "default",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": port,
        "TORCHELASTIC_USE_AGENT_STORE": True,
        "TORCHELASTIC_RESTART_COUNT": 0,
        "TORCHELASTIC_MAX_RESTARTS": 0,
        "TORCHELASTIC_RUN_ID": f"launch-{port}",
        "OMP_NUM_THREADS": threads,
        # torch's store does a reverse DNS lookup of 127.0.0.1. A lost reply would look like a hang.
        "RES_OPTIONS": os.environ.get("RES_OPTIONS", "timeout:1 attempts:3"),
    }
    if sys.platform != "win32":
        variables |= dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), LOOPBACK_INTERFACE)
    if in_kernel():
        variables["MPLBACKEND"] = f"module://{FIGURES_BACKEND}"
    return {
        "environment": {**os.environ, **{name: str(value) for name, value in variables.items()}},
        "folder": os.getcwd(),
        "path": [str(entry) for entry in sys.path],
        "threads": threads,
        "affinity": sorted(os.sched_getaffinity(0)) if sys.platform == "linux" else None,
        "torch": read_torch_settings(),
        "logging": read_logging_config(),
        "interactive": is_interactive(),
    }


class Ranks(Supervisor[RankProcess]):
    """Starts, monitors and stops the ranks of one `launch` call."""

    def __init__(self, folder: Path, quiet: bool) -> None:
        super().__init__()
        self.folder, self.quiet = folder, quiet
        self.started: set[int] = set()
        self.bars = ProgressBars()
        self.unfinished_lines: dict[int, str] = defaultdict(str)
        self.png_chunks: dict[int, list[str]] = defaultdict(list)

    def start(self, nprocs: int, port: int) -> None:
        start_rank = rank_starter()
        for rank in range(nprocs):
            settings = rank_settings(rank, nprocs, port)
            (self.folder / f"{rank}.settings").write_bytes(pickle.dumps(settings))
            process = start_rank(self.folder, rank, "ddp_tutorial.launching.rank")
            self.watch(process, process.output)

    def returned(self) -> list[int]:
        exited_cleanly = [rank for rank, (code, _) in sorted(self.exits.items()) if code == 0]
        return [rank for rank in exited_cleanly if (self.folder / f"{rank}.result").exists()]

    def failures(self) -> list[reports.Failure]:
        failed = self.exits.keys() - set(self.returned())
        return [reports.read_failure(self.folder, rank, *self.exits[rank]) for rank in failed]

    def failures_still_running(self) -> list[reports.Failure]:
        """Find ranks that have raised but not exited, for example because they draw figures."""
        raised = [rank for rank in self.running() if (self.folder / f"{rank}.error").exists()]
        return [reports.read_failure(self.folder, rank, 1, time.time()) for rank in raised]

    def on_line(self, rank: int, line: str) -> None:
        text, is_message, message = line.partition(MESSAGE_PREFIX)
        self.unfinished_lines[rank] += text
        if not is_message:
            self.show_line(rank, self.unfinished_lines.pop(rank))
            return
        kind, _, content = message.partition(" ")
        if kind == "started":
            self.started.add(rank)
        elif kind == "returned":
            self.exits[rank] = Exit(0, time.time())
            self.open_outputs.discard(rank)
        elif not self.quiet:
            self.on_graphics_message(rank, kind, content)

    def show_line(self, rank: int, line: str) -> None:
        if not self.quiet:
            self.bars.clear_before_print()
            print_labelled(f"rank {rank}", line)

    def on_graphics_message(self, rank: int, kind: str, content: str) -> None:
        if kind == "bar":
            name, _, frame = content.partition(" ")
            if frame:
                self.bars.texts[rank, name] = frame
            else:
                self.bars.texts.pop((rank, name), None)
        elif kind == "png":
            self.png_chunks[rank].append(content)
        elif kind == "figure":
            show_figure(f"rank {rank}", base64.b64decode("".join(self.png_chunks.pop(rank, []))))

    def flush_partial_output(self) -> None:
        self.bars.draw([])
        for rank, line in self.unfinished_lines.items():
            if line:
                self.show_line(rank, line)
        for (rank, _), frame in self.bars.texts.items():
            self.show_line(rank, frame)

    def process_events(self, timeout: float) -> None:
        super().process_events(timeout)
        self.bars.draw_if_due()

    def supervise(self, timeout: float | None) -> None:
        def all_started() -> bool:
            return len(self.started) == len(self.processes)

        def found_root_cause() -> bool:
            return any(not failure.lost_connection for failure in self.failures())

        if not self.wait_until(lambda: all_started() or self.failures(), STARTUP_TIMEOUT):
            raise reports.HangError(
                f"the ranks had not started after {STARTUP_TIMEOUT} s.\n\n"
                f"{self.describe_stacks()}\n\n"
                "Check whether a module that the function uses blocks while it is imported."
            )
        finished_in_time = self.wait_until(lambda: not self.running() or self.failures(), timeout)
        if self.failures():
            self.wait_until(lambda: not self.running() or found_root_cause(), ROOT_CAUSE_TIMEOUT)
            failures = self.failures() + self.failures_still_running()
            raise reports.rank_error(failures, self.returned(), self.stacks())
        if not finished_in_time:
            raise reports.HangError(
                f"the ranks had not finished after {timeout:g} s.\n\n{self.describe_stacks()}\n\n"
                "Ranks on different lines may be waiting for each other. "
                "If they were only slow, pass a longer timeout."
            )

    def stacks(self) -> dict[int, str]:
        running = self.running()
        requested = [rank for rank in running if rank in self.started]
        for rank in requested:
            self.processes[rank].request_stack()

        def has_answered(rank: int) -> bool:
            return rank in self.exits or bool(reports.read_stack(self.folder, rank))

        self.wait_until(lambda: all(has_answered(rank) for rank in requested), 2)
        time.sleep(0.05)  # faulthandler writes a stack in many small writes, so let it finish.
        return {rank: reports.read_stack(self.folder, rank) for rank in running}

    def describe_stacks(self) -> str:
        return reports.describe_stacks(self.returned(), self.stacks())

    def stop(self) -> None:
        stopped_early = len(self.returned()) < len(self.processes)
        try:
            self.kill_running()
            self.wait_until(lambda: not self.running(), EXIT_TIMEOUT)
            # A rank's child may keep the output pipe open, so wait only while output arrives.
            for _ in range(30):
                if self.wait_until(lambda: not self.open_outputs, 1) or self.events.empty():
                    break
        finally:
            self.close(wait=stopped_early)
            self.flush_partial_output()
