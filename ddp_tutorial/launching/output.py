"""Show the output, figures and progress bars of several processes in a cell or a terminal."""

import shutil
import sys
import time
from typing import Any

REDRAW_SECONDS = 0.2


def in_kernel() -> bool:
    """Return True in a Jupyter kernel, without importing IPython anywhere else."""
    ipython = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")


def is_interactive() -> bool:
    """Return True in a notebook or a terminal, and False if the output goes to a file or pipe."""
    return in_kernel() or sys.stdout.isatty()


def print_labelled(label: str, line: str) -> None:
    prefix = f"[{label}] " if label else ""
    sys.stdout.write(f"{prefix}{line.removeprefix(prefix)}\n")
    if not hasattr(sys.stdout, "pub_thread"):  # Jupyter flushes on a timer, and flush() is slow.
        sys.stdout.flush()


def show_figure(label: str, png: bytes) -> None:
    from IPython.display import Image, display

    print_labelled(label, "Figure:")
    display(Image(png, metadata={"alt": f"A figure drawn by {label}."}))  # IPython 7 has no alt=.


class ProgressBars:
    """The active progress bars, one per line. Their intermediate states are never saved.

    A notebook shows them in one output that is updated. A terminal shows them below the last line.
    """

    def __init__(self) -> None:
        self.texts: dict[tuple[int, str], str] = {}  # The keys are (rank, bar name).
        self.drawn: list[str] = []
        self.next_draw = 0.0
        self.notebook_output: Any = None

    def draw_if_due(self) -> None:
        if time.monotonic() < self.next_draw or not is_interactive():
            return
        by_rank = sorted(self.texts, key=lambda bar: bar[0])
        self.draw([f"[rank {rank}] {self.texts[rank, name]}" for rank, name in by_rank])

    def clear_before_print(self) -> None:
        """Erase the bars from a terminal, so that a line can be printed in their place."""
        if not in_kernel():
            self.draw([])

    def draw(self, lines: list[str]) -> None:
        if lines == self.drawn:
            return
        if in_kernel():
            self.draw_in_notebook(lines)
        else:
            self.draw_on_terminal(lines)
        self.drawn = lines
        if lines:
            self.next_draw = time.monotonic() + REDRAW_SECONDS

    def draw_in_notebook(self, lines: list[str]) -> None:
        from IPython.display import DisplayHandle

        content = {"text/plain": "\n".join(lines)}
        if self.notebook_output is None:
            self.notebook_output = DisplayHandle()
            self.notebook_output.display(content, raw=True)
        else:
            self.notebook_output.update(content, raw=True)

    def draw_on_terminal(self, lines: list[str]) -> None:
        # A line that wrapped, or scrolled off the top, could not be erased.
        max_lines = shutil.get_terminal_size().lines - 1
        erase = "\x1b[A\x1b[2K" * len(self.drawn[:max_lines])
        unwrapped = [f"\x1b[?7l{line}\x1b[?7h\n" for line in lines[:max_lines]]
        sys.stdout.write(erase + "".join(unwrapped))
        sys.stdout.flush()
