"""The errors that `launch` raises: which rank failed first, and what each rank was running."""

import json
import linecache
import re
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ddp_tutorial.launching.frame_locals import LIBRARY_PATHS
from ddp_tutorial.launching.pickling import cell_label, disk_full_message
from ddp_tutorial.launching.rank import DISK_FULL_EXIT_CODE

# The errors that gloo, NCCL and the store raise when another rank has failed or exited.
LOST_CONNECTION = re.compile(
    r"Connection (closed|reset) by peer|Connection was likely closed|connectFullMesh failed"
    r"|remote process exited|gloo.*(Broken pipe|Socket closed|Socket unexpectedly closed)",
    re.IGNORECASE | re.DOTALL,
)
FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.MULTILINE)
LAUNCHER_FILES = (
    str(Path(__file__).with_name("rank.py")),
    str(Path(__file__).with_name("forkserver.py")),
)
CLEANUP_TIMEOUT = 10  # Seconds after an interrupt during which further interrupts are ignored.


class LaunchError(RuntimeError):
    def _render_traceback_(self) -> list[str]:
        """IPython shows this instead of a traceback through the launcher."""
        return [f"\x1b[31m{type(self).__name__}\x1b[0m: {self}"]


class RankError(LaunchError):
    """A rank raised an exception or died.

    `rank` is the rank that failed first, and `summary` is its exception's type and message.

    The message has that rank's traceback, and up to 12 local variables of the innermost frame of
    the user's code. Tensors are shown by shape, dtype and device, and most other objects by type.
    Strings are hidden if their name or form suggests a secret, or if they are items of a list or
    values of a dict. That is a heuristic, so read a report before you share it.
    """

    def __init__(self, message: str, rank: int = -1, summary: str = "") -> None:
        super().__init__(message)
        self.rank, self.summary = rank, summary


class HangError(LaunchError):
    """The ranks did not finish in time. The message shows the line that each one was on."""


@contextmanager
def clean_interrupt(default_report: str) -> Iterator[None]:
    """Let the block clean up despite repeated interrupts, and show one short message."""
    ignore_until = 0.0

    def interrupt_once(*_: object) -> None:
        nonlocal ignore_until
        if time.monotonic() >= ignore_until:
            ignore_until = time.monotonic() + CLEANUP_TIMEOUT
            raise KeyboardInterrupt

    with ExitStack() as on_exit:
        # Only the main thread gets signals, and we must not replace the caller's own handler.
        on_main_thread = threading.current_thread() is threading.main_thread()
        if on_main_thread and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            on_exit.callback(signal.signal, signal.SIGINT, signal.default_int_handler)
            signal.signal(signal.SIGINT, interrupt_once)
        try:
            yield
        except KeyboardInterrupt as caught:
            report = str(caught) or default_report
            interrupt: Any = KeyboardInterrupt(report)
            interrupt._render_traceback_ = lambda: [f"\x1b[31mKeyboardInterrupt\x1b[0m: {report}"]
            raise interrupt from None


@dataclass(frozen=True)
class Failure:
    rank: int
    time: float
    summary: str
    details: str

    @property
    def lost_connection(self) -> bool:
        return bool(LOST_CONNECTION.search(self.summary))


def read_failure(folder: Path, rank: int, code: int, exit_time: float) -> Failure:
    try:
        record = json.loads((folder / f"{rank}.error").read_text())
    except (OSError, ValueError):
        if code == DISK_FULL_EXIT_CODE:
            message = disk_full_message(folder.parent)
            return Failure(rank, exit_time, message, message)
        summary = describe_exit(code)
        details = f"It {summary}.\n{read_stack(folder, rank)}".strip()
        return Failure(rank, exit_time, summary, details)
    details = re.sub(r'File "(.*?)"', lambda m: cell_label(m[1]) or m[0], record["traceback"])
    details = f"{details.strip()}\n\n{record['variables']}".strip()
    return Failure(rank, record["time"], record["summary"], details)


def describe_exit(code: int) -> str:
    if code >= 0:
        return f"exited with code {code} before its function returned"
    name = next((known.name for known in signal.Signals if known == -code), f"signal {-code}")
    if name == "SIGKILL":
        return "was killed by SIGKILL (this often means that memory ran out)"
    return f"was killed by {name}"


def rank_error(failures: list[Failure], returned: list[int], stacks: dict[int, str]) -> RankError:
    # A failing rank closes its connections as it unwinds, so its peers often fail before it does.
    first, *others = sorted(failures, key=lambda failure: (failure.lost_connection, failure.time))
    parts = [f"rank {first.rank} failed first.", first.details]
    if returned:
        advice = " Every rank must make the same collective calls." if first.lost_connection else ""
        parts.append(f"{name_ranks(returned)} had already returned.{advice}")
    if first.lost_connection:
        parts += [f"Rank {rank} was at:\n{stack}" for rank, stack in stacks.items()]
    if also_failed := [other.rank for other in others if not other.lost_connection]:
        parts.append(f"{name_ranks(sorted(also_failed))} failed too.")
    return RankError("\n\n".join(parts), first.rank, first.summary)


def describe_stacks(returned: list[int], stacks: dict[int, str]) -> str:
    """Show each rank's stack. Identical stacks are grouped, so that a different one stands out."""
    groups: dict[str, list[int]] = {}
    for rank, stack in sorted(stacks.items()):
        groups.setdefault(stack or "  (it had not started, or did not answer)", []).append(rank)
    parts = [
        f"{name_ranks(ranks)} {'is' if len(ranks) == 1 else 'are'} at:\n{stack}"
        for stack, ranks in groups.items()
    ]
    if returned:
        parts.append(f"{name_ranks(returned)} had already returned.")
    return "\n\n".join(parts)


def name_ranks(ranks: list[int]) -> str:
    noun = "Rank" if len(ranks) == 1 else "Ranks"
    return f"{noun} {', '.join(map(str, ranks))}"


def read_stack(folder: Path, rank: int) -> str:
    """Format the main thread's stack dump: the user's frames, then the innermost library call."""
    path = folder / f"{rank}.stack"
    dump = path.read_text(errors="replace") if path.exists() else ""
    threads = [block for block in dump.split("\n\n") if FRAME.search(block)]
    if not threads:
        return ""
    frames = [(unescape(f), int(n), unescape(name)) for f, n, name in FRAME.findall(threads[-1])]
    lines, inside = [], ""
    for filename, number, function in reversed(frames):
        label = cell_label(filename)
        if filename in LAUNCHER_FILES:
            inside = ""
        elif label or not filename.startswith(LIBRARY_PATHS):
            lines.append(f"  {label or filename}, line {number}, in {function}")
            lines.append(f"    {linecache.getline(filename, number).strip()}")
            inside = ""
        else:
            inside = f"  inside {function}() of {Path(filename).name}, line {number}"
    return "\n".join([*lines, inside]).rstrip()


def unescape(text: str) -> str:
    """Decode the escapes that faulthandler writes for non-ASCII characters."""
    escape = r"\\(x[89a-f][0-9a-f]|u[0-9a-f]{4}|U[0-9a-f]{8})"
    return re.sub(escape, lambda match: chr(int(match[1][1:], 16)), text)
