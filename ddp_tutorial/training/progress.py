"""The progress bar of an epoch."""

from contextlib import ExitStack
from importlib.util import find_spec
from typing import Any


class NoProgressBar(ExitStack):
    """Takes tqdm's place on a node that has only torch."""

    def update(self) -> None:
        pass


def epoch_bar(epoch: int, steps: int, done: int, rank: int) -> Any:
    if not find_spec("tqdm"):
        return NoProgressBar()
    from tqdm import tqdm

    # None means: only on a terminal, so that log files stay clean.
    hidden = None if rank == 0 else True
    return tqdm(desc=f"Epoch {epoch}", total=steps, initial=done, disable=hidden, leave=False)
