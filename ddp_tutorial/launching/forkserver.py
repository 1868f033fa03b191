"""A process that imports torch once, and forks a rank whenever the kernel asks.

It never runs a tensor operation and never touches CUDA: neither OpenMP's threads nor a CUDA context
survive a fork, which is also why the kernel cannot fork itself. multiprocessing's fork server will
not do: it is one shared global, it imports `__main__` again, and its children outlive the kernel.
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

SPARES = 2  # Forked while the learner reads, because a fork is a third of a short launch.
REQUEST_BYTES = 65536


def preload() -> None:
    """Do once what every rank would otherwise do on first use."""
    gc.disable()  # Imports leave little garbage, and looking for it is a third of their time.
    import torch.distributed as dist

    for name in ("ddp_tutorial.launching.rank", "torch._dynamo", "numpy.random", "encodings.idna"):
        importlib.import_module(name)
    dist.BackendConfig(dist.Backend("gloo"))  # The first look-up scans every installed package.
    gc.freeze()  # Or each rank's collector would touch, and so copy, every inherited object.
    gc.enable()


class Server:
    """A request carries three pipes: the rank's input, its output, and one for its status.

    The server writes the rank's pid to the last, and later its exit code.
    """

    def __init__(self, kernel: socket.socket) -> None:
        self.kernel = kernel
        self.spares: dict[int, socket.socket] = {}
        self.status_pipes: dict[int, int] = {}
        self.wake_up, self.alarm = os.pipe()
        os.set_blocking(self.alarm, False)
        signal.set_wakeup_fd(self.alarm, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)

    def serve(self) -> None:
        folder = None
        while True:
            while not self.status_pipes and len(self.spares) < SPARES:
                self.fork_spare()
            if self.wake_up in select.select([self.kernel.fileno(), self.wake_up], [], [])[0]:
                os.read(self.wake_up, 4096)
                self.report_exits()
                continue
            request, pipes, _, _ = socket.recv_fds(self.kernel, REQUEST_BYTES, 3)
            if not request:  # The kernel is gone.
                break
            folder = json.loads(request)[0]
            self.start_rank(request, pipes)
        for pid in (*self.status_pipes, *self.spares):
            os.kill(pid, signal.SIGKILL)  # A new spare may not have its group yet.
            kill_group(pid)
            os.waitpid(pid, 0)
        if folder:
            shutil.rmtree(folder, ignore_errors=True)

    def fork_spare(self, not_its_own: tuple[int, ...] = ()) -> None:
        ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        if pid := os.fork():
            theirs.close()
            self.spares[pid] = ours
            return
        try:
            os.setsid()  # A group of its own, so that its loader workers can be ended with it.
            signal.set_wakeup_fd(-1)
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            for channel in (self.kernel, ours, *self.spares.values()):
                channel.close()
            for pipe in (self.wake_up, self.alarm, *self.status_pipes.values(), *not_its_own):
                os.close(pipe)
            become_rank(theirs)
        finally:
            os._exit(1)

    def start_rank(self, request: bytes, pipes: list[int]) -> None:
        lifeline, output, status = pipes
        if not self.spares:
            self.fork_spare(not_its_own=tuple(pipes))
        pid, channel = self.spares.popitem()
        self.status_pipes[pid] = status
        with suppress(BrokenPipeError):
            os.write(status, b"%d\n" % pid)
        with channel, suppress(OSError):  # A spare that just died is reported like any rank.
            socket.send_fds(channel, [request], [lifeline, output])
        os.close(lifeline)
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


def become_rank(server: socket.socket) -> None:
    with server:
        request, (lifeline, output), _, _ = socket.recv_fds(server, REQUEST_BYTES, 2)
    for pipe, standard in ((lifeline, 0), (output, 1), (output, 2)):
        os.dup2(pipe, standard)
    os.close(lifeline)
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
