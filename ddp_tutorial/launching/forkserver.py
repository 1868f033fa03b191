"""A server that imports torch once, and forks a rank whenever the launcher asks for one.

The server never runs a tensor operation or initializes CUDA, because neither OpenMP threads nor a
CUDA context survive a fork. For the same reason, the notebook's kernel cannot fork ranks itself.

multiprocessing's own fork server is not suitable: there is one per process, it imports `__main__`
again, and its children outlive the kernel.
"""

import gc
import importlib
import json
import os
import select
import shutil
import signal
import socket
import sys
from contextlib import suppress
from pathlib import Path

NUM_SPARES = 2  # Processes forked in advance, because forking is a third of a short launch.
REQUEST_BYTES = 65536


def preload() -> None:
    """Do once what every rank would otherwise do on first use."""
    gc.disable()  # Imports create little garbage, and collecting takes a third of their time.
    import torch.distributed as dist

    for name in ("ddp_tutorial.launching.rank", "torch._dynamo", "numpy.random", "encodings.idna"):
        importlib.import_module(name)
    dist.BackendConfig(dist.Backend("gloo"))  # The first look-up scans every installed package.
    gc.freeze()  # Otherwise each rank's garbage collector would copy every inherited page.
    gc.enable()


class Server:
    """Serves requests for ranks. Each request carries three pipes: stdin, output and status.

    The server writes the rank's pid to the status pipe, and later its exit code.
    """

    def __init__(self, launcher: socket.socket) -> None:
        self.launcher = launcher
        self.spares: dict[int, socket.socket] = {}
        self.status_pipes: dict[int, int] = {}
        self.wakeup_read, self.wakeup_write = os.pipe()
        os.set_blocking(self.wakeup_write, False)
        signal.set_wakeup_fd(self.wakeup_write, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)

    def serve(self) -> None:
        folder = None
        while True:
            while not self.status_pipes and len(self.spares) < NUM_SPARES:
                self.fork_spare()
            readable, _, _ = select.select([self.launcher.fileno(), self.wakeup_read], [], [])
            if self.wakeup_read in readable:  # SIGCHLD has arrived.
                os.read(self.wakeup_read, 4096)
                self.report_exits()
                continue
            request, pipes, _, _ = socket.recv_fds(self.launcher, REQUEST_BYTES, 3)
            if not request:  # The launcher has exited.
                break
            folder = json.loads(request)[0]
            self.start_rank(request, pipes)
        for pid in (*self.status_pipes, *self.spares):
            os.kill(pid, signal.SIGKILL)  # A new spare may not have called setsid() yet.
            kill_group(pid)
            os.waitpid(pid, 0)
        if folder:
            shutil.rmtree(folder, ignore_errors=True)

    def fork_spare(self, close_in_child: tuple[int, ...] = ()) -> None:
        parent_end, child_end = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        if pid := os.fork():
            child_end.close()
            self.spares[pid] = parent_end
            return
        try:
            os.setsid()  # So that killing its process group also kills its DataLoader workers.
            signal.set_wakeup_fd(-1)
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            for channel in (self.launcher, parent_end, *self.spares.values()):
                channel.close()
            server_pipes = (self.wakeup_read, self.wakeup_write, *self.status_pipes.values())
            for pipe in (*server_pipes, *close_in_child):
                os.close(pipe)
            wait_and_run_rank(child_end)
        finally:
            os._exit(1)

    def start_rank(self, request: bytes, pipes: list[int]) -> None:
        parent_pipe, output, status = pipes
        if not self.spares:
            self.fork_spare(close_in_child=tuple(pipes))
        pid, channel = self.spares.popitem()
        self.status_pipes[pid] = status
        with suppress(BrokenPipeError):
            os.write(status, b"%d\n" % pid)
        with channel, suppress(OSError):  # A spare that just died is reported like any rank.
            socket.send_fds(channel, [request], [parent_pipe, output])
        os.close(parent_pipe)
        os.close(output)

    def report_exits(self) -> None:
        for pid in (*self.status_pipes, *self.spares):
            ended, wait_status = os.waitpid(pid, os.WNOHANG)
            if ended and pid in self.spares:
                self.spares.pop(pid).close()
            elif ended:
                kill_group(pid)
                status = self.status_pipes.pop(pid)
                with suppress(BrokenPipeError):
                    os.write(status, b"%d\n" % os.waitstatus_to_exitcode(wait_status))
                os.close(status)


def wait_and_run_rank(server: socket.socket) -> None:
    with server:
        request, (parent_pipe, output), _, _ = socket.recv_fds(server, REQUEST_BYTES, 2)
    for pipe, target_fd in ((parent_pipe, 0), (output, 1), (output, 2)):
        os.dup2(pipe, target_fd)
    os.close(parent_pipe)
    os.close(output)
    folder, rank, module = json.loads(request)
    importlib.import_module(module).run_rank(Path(folder), rank)


def kill_group(pid: int) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, signal.SIGKILL)


if __name__ == "__main__":
    preload()
    Server(socket.socket(fileno=int(sys.argv[1]))).serve()
    os._exit(0)
