"""The progress bar of an epoch."""

from contextlib import ExitStack
from importlib.util import find_spec
from typing import Any


class NoProgressBar(ExitStack):
    """Replaces tqdm on a node where it is not installed."""

    def update(self) -> None:
        pass


def epoch_bar(epoch: int, steps: int, done: int, rank: int) -> Any:
    if not find_spec("tqdm"):
        return NoProgressBar()
    from tqdm import tqdm

    # With disable=None, tqdm draws only on a terminal, so log files stay clean.
    disable = None if rank == 0 else True
    return tqdm(desc=f"Epoch {epoch}", total=steps, initial=done, disable=disable, leave=False)
