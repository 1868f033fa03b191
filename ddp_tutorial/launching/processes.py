"""Start rank processes: with the fork server on Linux, and as new interpreters elsewhere."""

import json
import multiprocessing
import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping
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
    """A running rank. It exits when `parent_pipe` closes, so it cannot outlive its launcher."""

    def __init__(
        self, pid: int, parent_pipe: IO[bytes], output: IO[bytes], wait: Callable[[], int]
    ) -> None:
        self.pid, self.parent_pipe, self.output = pid, parent_pipe, output
        self.wait_for_exit_code = wait

    def wait(self) -> int:
        with self.parent_pipe:
            return self.wait_for_exit_code()

    def request_stack(self) -> None:
        with suppress(OSError):
            if sys.platform == "win32":
                self.parent_pipe.write(b"?")
            else:  # A signal gets through even when the rank holds the GIL.
                os.kill(self.pid, signal.SIGUSR2)

    def kill(self) -> None:
        with suppress(OSError):
            os.kill(self.pid, getattr(signal, "SIGKILL", signal.SIGTERM))


def python_module(module: str, *args: object) -> list[str]:
    """Build a command like `python -m`, but without the working directory on `sys.path`.

    Otherwise a learner's own random.py, for example, would shadow the standard library's.
    """
    path = [str(entry) for entry in sys.path if os.path.isabs(entry) and entry != os.getcwd()]
    path.append(str(Path(__file__).parents[2]))
    run_module = f"import runpy; runpy.run_module({module!r}, run_name='__main__')"
    code = f"import sys; sys.path[:] = {path!r}; {run_module}"
    return [sys.executable, "-c", code, *map(str, args)]


def spawn_rank(
    folder: Path, rank: int, module: str, environment: Mapping[str, str] | None = None
) -> RankProcess:
    process = subprocess.Popen(
        python_module(module, folder, rank),
        env=environment or {**PASSIVE_OPENMP, **os.environ},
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
                os.killpg(process.pid, signal.SIGKILL)  # Kill its DataLoader workers too.
        return code

    return RankProcess(process.pid, process.stdin.raw, process.stdout, wait)  # type: ignore[attr-defined]


class ForkServer:
    """Starts the server in `forkserver.py`, and sends it requests."""

    def __init__(self) -> None:
        self.owner = os.getpid()
        self.variables = import_time_variables()
        self.channel, server_end = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        # If an import calls torch.cuda.is_available(), NVML answers without initializing CUDA.
        fork_safe = {"OMP_NUM_THREADS": "1", "PYTORCH_NVML_BASED_CUDA_CHECK": "1"}
        with server_end:
            self.process = subprocess.Popen(
                python_module("ddp_tutorial.launching.forkserver", server_end.fileno()),
                env={**PASSIVE_OPENMP, **os.environ, **fork_safe},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[server_end.fileno()],
                start_new_session=True,  # Jupyter interrupts the kernel's whole process group.
            )

    def is_usable(self) -> bool:
        is_current = (self.owner, self.variables) == (os.getpid(), import_time_variables())
        return is_current and self.process.poll() is None

    def fork_rank(self, folder: Path, rank: int, module: str) -> RankProcess:
        stdin_read, stdin_write = os.pipe()
        output_read, output_write = os.pipe()
        status_read, status_write = os.pipe()
        parent_pipe = os.fdopen(stdin_write, "wb", 0)
        output = os.fdopen(output_read, "rb")
        status = os.fdopen(status_read, "rb")
        server_fds = [stdin_read, output_write, status_write]
        try:
            try:
                request = json.dumps([str(folder), rank, module]).encode()
                socket.send_fds(self.channel, [request], server_fds)
            finally:
                for descriptor in server_fds:
                    os.close(descriptor)
            if not (pid := status.readline()):
                raise RuntimeError("The process that starts ranks died. Run `ddp-tutorial doctor`.")
        except BaseException:
            for pipe in (parent_pipe, output, status):
                pipe.close()
            raise

        def wait() -> int:
            with status:
                if code := status.readline():
                    return int(code)
            with suppress(OSError):  # The server died, so nothing else will kill this rank.
                os.killpg(int(pid), signal.SIGKILL)
            return -signal.SIGKILL

        return RankProcess(int(pid), parent_pipe, output, wait)


def import_time_variables() -> dict[str, str]:
    names = [name for name in os.environ if name.startswith(READ_AT_IMPORT)]
    return {name: os.environ[name] for name in names if name not in READ_AGAIN_BY_RANKS}


_server: ForkServer | None = None
_server_lock = threading.Lock()


def rank_starter() -> Callable[[Path, int, str], RankProcess]:
    """Return `start(folder, rank, module)`, which calls `module.run_rank` in a new process."""
    global _server
    if not USE_FORK_SERVER:
        return spawn_rank
    with _server_lock:
        if _server is None or not _server.is_usable():
            _server = ForkServer()  # The old server exits once its channel is no longer used.
        return _server.fork_rank


def close_channel_after_fork() -> None:
    """Close the channel in a forked child, or the server could outlive the launcher."""
    if _server is not None:
        _server.channel.close()


if USE_FORK_SERVER:
    os.register_at_fork(after_in_child=close_channel_after_fork)


def warm_up() -> None:
    """In a notebook, start the fork server now, so that the first launch is fast."""
    is_forked_from_kernel = multiprocessing.parent_process() is not None
    if in_kernel() and not is_forked_from_kernel:
        with suppress(OSError):  # The first launch will try again and report the error.
            rank_starter()
