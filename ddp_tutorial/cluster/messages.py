"""Notes and warnings of `ddp-tutorial job`. They use stderr, because stdout is the job file."""

import sys


def note(text: str) -> None:
    print(f"note: {text}", file=sys.stderr)


def warn(text: str) -> None:
    print(f"warning: {text}", file=sys.stderr)
