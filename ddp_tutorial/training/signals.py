"""Turning SIGTERM and SIGUSR1 into a request to save a snapshot and stop."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from ddp_tutorial.data.workers import STOP_SIGNALS

# This is the usual exit code after SIGTERM. Schedulers retry the job, and do not call it a success.
STOPPED_EXIT_CODE = 143


@contextmanager
def catch_stop_signals() -> Iterator[list[int]]:
    """Yield the list of stop signals received so far. They interrupt nothing, not even a save."""
    received: list[int] = []
    previous_handlers = {}
    if threading.current_thread() is threading.main_thread():  # Only it may set handlers.
        for signum in STOP_SIGNALS:
            previous_handlers[signum] = signal.signal(signum, lambda got, _: received.append(got))
    try:
        yield received
    finally:
        for signum, handler in previous_handlers.items():
            signal.signal(signum, handler or signal.SIG_DFL)
    if received:  # The signal arrived too late for the block to act on it.
        raise SystemExit(STOPPED_EXIT_CODE)
