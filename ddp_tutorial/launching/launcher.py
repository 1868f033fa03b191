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
from ddp_tutorial.launching.cell import MESSAGE, read_logging
from ddp_tutorial.launching.output import Bars, can_redraw, in_kernel, print_labelled, show_figure
from ddp_tutorial.launching.processes import RankProcess, rank_starter
from ddp_tutorial.launching.rank import FIGURES_BACKEND
from ddp_tutorial.launching.supervisor import EXIT_LIMIT, Exit, Supervisor
from ddp_tutorial.launching.torch_settings import read_torch_settings
from ddp_tutorial.launching.transport import explaining_full_disk, receive_result, send_call
from ddp_tutorial.machine import usable_cores
from ddp_tutorial.world import LOOPBACK_INTERFACE

START_LIMIT = 300  # Seconds for a rank to import torch, on a busy machine with a slow disk.
BLAME_LIMIT = 3  # Seconds to wait for the rank at fault, once its peers have complained.
STOPPED = "the ranks were stopped."


def launch(
    fn: Callable[..., Any],
    *args: Any,
    nprocs: int = 2,
    timeout: float | None = 600,
    quiet: bool = False,
) -> list[Any]:
    """Call `fn(*args)` in `nprocs` new processes, and return their results in rank order.

    Each process has torchrun's variables, so `fn` can call `init_process_group`. Raises RankError
    if a rank fails, and HangError if the ranks are still running `timeout` seconds into the call;
    None sets no limit. `quiet` hides what they print and draw.
    """
    if not callable(fn):
        raise UsageError("launch needs a function: write launch(train, 3), not launch(train(3)).")
    if not isinstance(nprocs, int) or nprocs < 1:
        raise UsageError(f"nprocs is {nprocs!r}. Give a whole number of at least 1.")
    if timeout is not None and not (isinstance(timeout, int | float) and timeout > 0):
        raise UsageError(f"timeout is {timeout!r}. Give a number of seconds above 0, or None.")
    with (
        reports.brief_interrupt(STOPPED),
        explaining_full_disk(),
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
            raise KeyboardInterrupt(f"{STOPPED}\n\n{ranks.standings()}".strip()) from None
        finally:
            ranks.stop()
            del store  # Or a traceback kept by the notebook would keep the port open.
        return [receive_result(folder / f"{rank}.result", classes) for rank in range(nprocs)]


def loopback_store() -> dist.TCPStore:
    """The ranks' meeting point. Left to bind its own socket, it would listen on every interface."""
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
    asked = os.environ.get("OMP_NUM_THREADS", "")
    share = max(1, usable_cores() // nprocs)
    threads = min(int(asked), share) if asked.isdecimal() and int(asked) > 0 else share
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
        # torch's store asks DNS for the name of 127.0.0.1. A lost answer would look like a hang.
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
        "logging": read_logging(),
        "is_watched": can_redraw(),
    }


class Ranks(Supervisor[RankProcess]):
    """The processes of one launch, and what is known of each."""

    def __init__(self, folder: Path, quiet: bool) -> None:
        super().__init__()
        self.folder, self.quiet = folder, quiet
        self.started: set[int] = set()
        self.bars = Bars()
        self.unfinished_lines: dict[int, str] = defaultdict(str)
        self.png_pieces: dict[int, list[str]] = defaultdict(list)

    def start(self, nprocs: int, port: int) -> None:
        start_rank = rank_starter()
        for rank in range(nprocs):
            settings = rank_settings(rank, nprocs, port)
            (self.folder / f"{rank}.settings").write_bytes(pickle.dumps(settings))
            process = start_rank(self.folder, rank, "ddp_tutorial.launching.rank")
            self.watch(process, process.output)

    def returned(self) -> list[int]:
        clean = [rank for rank, (code, _) in sorted(self.exits.items()) if code == 0]
        return [rank for rank in clean if (self.folder / f"{rank}.result").exists()]

    def failures(self) -> list[reports.Failure]:
        failed = self.exits.keys() - set(self.returned())
        return [reports.read_failure(self.folder, rank, *self.exits[rank]) for rank in failed]

    def failures_still_running(self) -> list[reports.Failure]:
        """A rank that has raised may be slow to exit, as it draws the figures that it left open."""
        raised = [rank for rank in self.running() if (self.folder / f"{rank}.error").exists()]
        return [reports.read_failure(self.folder, rank, 1, time.time()) for rank in raised]

    def on_line(self, rank: int, line: str) -> None:
        text, is_message, message = line.partition(MESSAGE)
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
            self.show_drawing(rank, kind, content)

    def show_line(self, rank: int, line: str) -> None:
        if not self.quiet:
            self.bars.make_way()
            print_labelled(f"rank {rank}", line)

    def show_drawing(self, rank: int, kind: str, content: str) -> None:
        if kind == "bar":
            name, _, frame = content.partition(" ")
            if frame:
                self.bars.texts[rank, name] = frame
            else:
                self.bars.texts.pop((rank, name), None)
        elif kind == "png":
            self.png_pieces[rank].append(content)
        elif kind == "figure":
            show_figure(f"rank {rank}", base64.b64decode("".join(self.png_pieces.pop(rank, []))))

    def show_what_was_cut_short(self) -> None:
        self.bars.draw([])
        for rank, line in self.unfinished_lines.items():
            if line:
                self.show_line(rank, line)
        for (rank, _), frame in self.bars.texts.items():
            self.show_line(rank, frame)

    def act_on_events(self, patience: float) -> None:
        super().act_on_events(patience)
        self.bars.draw_if_due()

    def supervise(self, timeout: float | None) -> None:
        def all_started() -> bool:
            return len(self.started) == len(self.processes)

        if not self.wait_until(lambda: all_started() or self.failures(), START_LIMIT):
            raise reports.HangError(
                f"the ranks had not started after {START_LIMIT} s.\n\n{self.standings()}\n\n"
                "Does a module that the function uses wait for something as it is imported?"
            )
        in_time = self.wait_until(lambda: not self.running() or self.failures(), timeout)
        if self.failures():
            self.wait_until(
                lambda: not self.running() or not all(f.lost_a_peer for f in self.failures()),
                BLAME_LIMIT,
            )
            failures = self.failures() + self.failures_still_running()
            raise reports.rank_error(failures, self.returned(), self.stacks())
        if not in_time:
            raise reports.HangError(
                f"the ranks had not finished after {timeout:g} s.\n\n{self.standings()}\n\n"
                "Ranks on different lines may be waiting for each other. "
                "If they were only slow, pass a longer timeout."
            )

    def stacks(self) -> dict[int, str]:
        running = self.running()
        asked = [rank for rank in running if rank in self.started]
        for rank in asked:
            self.processes[rank].ask_for_stack()

        def has_answered(rank: int) -> bool:
            return rank in self.exits or bool(reports.read_stack(self.folder, rank))

        self.wait_until(lambda: all(has_answered(rank) for rank in asked), 2)
        time.sleep(0.05)  # A stack is written in many pieces.
        return {rank: reports.read_stack(self.folder, rank) for rank in running}

    def standings(self) -> str:
        return reports.standings(self.returned(), self.stacks())

    def stop(self) -> None:
        cut_short = len(self.returned()) < len(self.processes)
        try:
            self.kill_running()
            self.wait_until(lambda: not self.running(), EXIT_LIMIT)
            # Something that a rank started may hold its pipe open: wait only while lines come.
            for _ in range(30):
                if self.wait_until(lambda: not self.open_outputs, 1) or self.events.empty():
                    break
        finally:
            self.close(wait=cut_short)
            self.show_what_was_cut_short()
