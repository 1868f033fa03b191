"""Keeping a second job out of a run's output folder."""

import errno
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ddp_tutorial.errors import UsageError

LOCK_TIMEOUT = 10  # After a restart, the previous rank 0 may need a few seconds to exit.


@contextmanager
def lock_folder(folder: Path) -> Iterator[None]:
    """Hold the folder's lock. The operating system releases it however this process ends."""
    with (folder / ".lock").open("a") as file:
        deadline = time.monotonic() + LOCK_TIMEOUT
        while not try_lock(file.fileno()):
            if time.monotonic() > deadline:
                raise UsageError(f"Another job is writing in {folder}. Use another output folder.")
            time.sleep(0.1)
        yield


def try_lock(descriptor: int) -> bool:
    try:
        if sys.platform == "win32":
            import msvcrt

            msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
        else:
            import fcntl

            # Loader workers would inherit an flock(), and hold it after their rank is killed.
            fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        if error.errno in (errno.EACCES, errno.EAGAIN):
            return False
        print("This file system has no locks, so never give two jobs the same folder.", flush=True)
    return True
