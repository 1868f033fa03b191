"""Starting rank processes: from the fork server on Linux, from scratch elsewhere."""

import json
import multiprocessing
import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import IO

from ddp_tutorial.launching.output import in_kernel
from ddp_tutorial.machine import PASSIVE_OPENMP

USE_FORK_SERVER = sys.platform == "linux"
# Libraries read these once, as they load. When one changes, the fork server is replaced.
READ_AT_IMPORT = (
    *("TORCH", "PYTORCH_", "ATEN_", "GLOG_", "LD_", "PYTHON", "NPY_", "TQDM_"),
    *("MKL_", "KMP_", "GOMP_", "OMP_", "OPENBLAS_"),
)
READ_AGAIN_BY_RANKS = ("TORCH_DISTRIBUTED_DEBUG", "TORCHINDUCTOR_CACHE_DIR", "OMP_NUM_THREADS")


class RankProcess:
    """A running rank. Closing `lifeline` ends it, even if the kernel did not mean to close it."""

    def __init__(
        self, pid: int, lifeline: IO[bytes], output: IO[bytes], wait: Callable[[], int]
    ) -> None:
        self.pid, self.lifeline, self.output = pid, lifeline, output
        self.await_code = wait

    def wait(self) -> int:
        with self.lifeline:
            return self.await_code()

    def ask_for_stack(self) -> None:
        with suppress(OSError):
            if sys.platform == "win32":
                self.lifeline.write(b"?")
            else:  # A signal gets through even when the rank holds the interpreter lock.
                os.kill(self.pid, signal.SIGUSR2)

    def kill(self) -> None:
        with suppress(OSError):
            os.kill(self.pid, getattr(signal, "SIGKILL", signal.SIGTERM))


def python_module(module: str, *args: object) -> list[str]:
    """Like `python -m`, but a learner's own random.py in the present folder shadows nothing."""
    path = [str(entry) for entry in sys.path if os.path.isabs(entry) and entry != os.getcwd()]
    path.append(str(Path(__file__).parents[2]))
    run_it = f"import runpy; runpy.run_module({module!r}, run_name='__main__')"
    return [sys.executable, "-c", f"import sys; sys.path[:] = {path!r}; {run_it}", *map(str, args)]


def spawn_rank(folder: Path, rank: int, module: str) -> RankProcess:
    process = subprocess.Popen(
        python_module(module, folder, rank),
        env={**PASSIVE_OPENMP, **os.environ},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        start_new_session=True,
    )
    assert process.stdin and process.stdout

    def wait() -> int:
        code = process.wait()
        if sys.platform != "win32":
            with suppress(OSError):
                os.killpg(process.pid, signal.SIGKILL)  # Its loader workers.
        return code

    return RankProcess(process.pid, process.stdin.raw, process.stdout, wait)  # type: ignore[attr-defined]


class ForkServer:
    """The kernel's end of `forkserver.py`."""

    def __init__(self) -> None:
        self.owner, self.variables = os.getpid(), import_time_variables()
        self.channel, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        # NVML answers "is there a GPU?" without starting CUDA, should an import ask.
        quiet = {"OMP_NUM_THREADS": "1", "PYTORCH_NVML_BASED_CUDA_CHECK": "1"}
        with theirs:
            self.process = subprocess.Popen(
                python_module("ddp_tutorial.launching.forkserver", theirs.fileno()),
                env={**PASSIVE_OPENMP, **os.environ, **quiet},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Jupyter interrupts the kernel's whole process group.
            )

    def is_usable(self) -> bool:
        is_current = (self.owner, self.variables) == (os.getpid(), import_time_variables())
        return is_current and self.process.poll() is None

    def fork_rank(self, folder: Path, rank: int, module: str) -> RankProcess:
        (stdin, lifeline), (output, stdout), (status, report) = os.pipe(), os.pipe(), os.pipe()
        ours = os.fdopen(lifeline, "wb", 0), os.fdopen(output, "rb"), os.fdopen(status, "rb")
        try:
            try:
                request = json.dumps([str(folder), rank, module]).encode()
                socket.send_fds(self.channel, [request], [stdin, stdout, report])
            finally:
                for descriptor in (stdin, stdout, report):
                    os.close(descriptor)
            if not (pid := ours[2].readline()):
                raise RuntimeError("The process that starts ranks died. Run `ddp-tutorial doctor`.")
        except BaseException:
            for pipe in ours:
                pipe.close()
            raise

        def wait() -> int:
            with ours[2] as pipe:
                if code := pipe.readline():
                    return int(code)
            with suppress(OSError):  # The server died, and left nobody to watch this rank.
                os.killpg(int(pid), signal.SIGKILL)
            return -signal.SIGKILL

        return RankProcess(int(pid), ours[0], ours[1], wait)


def import_time_variables() -> dict[str, str]:
    names = [name for name in os.environ if name.startswith(READ_AT_IMPORT)]
    return {name: os.environ[name] for name in names if name not in READ_AGAIN_BY_RANKS}


_server: ForkServer | None = None
_server_lock = threading.Lock()


def rank_starter() -> Callable[[Path, int, str], RankProcess]:
    """The function's last argument names the module whose `run_rank` the new process calls."""
    global _server
    if not USE_FORK_SERVER:
        return spawn_rank
    with _server_lock:
        if _server is None or not _server.is_usable():
            _server = ForkServer()  # The old one ends when its last user drops the channel.
        return _server.fork_rank


def drop_fork_server() -> None:
    """A fork of the kernel must not hold the channel, or the server would outlive the kernel."""
    if _server is not None:
        _server.channel.close()


if USE_FORK_SERVER:
    os.register_at_fork(after_in_child=drop_fork_server)


def warm_up() -> None:
    """In a notebook, let the fork server import torch while the learner reads."""
    is_forked_from_kernel = multiprocessing.parent_process() is not None
    if in_kernel() and not is_forked_from_kernel:
        with suppress(OSError):  # If it matters, the first launch will say so.
            rank_starter()
