"""Ends every process of one job when its standard input closes, as it does if the kernel is killed.

torchrun gives each rank a session of its own, so neither a process group nor a parent identifies
them. They all inherit one variable, whose value is unique to the job.
"""

import os
import sys
from contextlib import suppress

import psutil

JOB_ID_VAR = "DDP_TUTORIAL_JOB"


def marked(token: str) -> list[psutil.Process]:
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error, OSError):
            if process.environ().get(JOB_ID_VAR) == token and process.pid != os.getpid():
                found.append(process)
    return found


def sweep(token: str) -> None:
    for _ in range(5):  # A process may start another just before it is ended.
        if not (processes := marked(token)):
            return
        for process in processes:
            with suppress(psutil.Error):
                process.kill()
        psutil.wait_procs(processes, timeout=0.2)


if __name__ == "__main__":
    sys.stdin.buffer.read()
    sweep(sys.argv[1])
