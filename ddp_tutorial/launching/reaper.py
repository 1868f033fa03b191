"""A helper process that kills all of a job's processes when its own stdin closes.

The pipe closes when the job ends, and also if the notebook's kernel is killed.

torchrun starts each rank in a new session, so neither a process group nor a parent identifies the
job's processes. Instead, they all inherit an environment variable that holds the job's unique id.
"""

import os
import sys
from contextlib import suppress

import psutil

JOB_ID_VAR = "DDP_TUTORIAL_JOB"


def find_processes(job_id: str) -> list[psutil.Process]:
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error, OSError):
            if process.environ().get(JOB_ID_VAR) == job_id and process.pid != os.getpid():
                found.append(process)
    return found


def kill_job(job_id: str) -> None:
    for _ in range(5):  # A process may start another just before it is killed.
        if not (processes := find_processes(job_id)):
            return
        for process in processes:
            with suppress(psutil.Error):
                process.kill()
        psutil.wait_procs(processes, timeout=0.2)


if __name__ == "__main__":
    sys.stdin.buffer.read()
    kill_job(sys.argv[1])
