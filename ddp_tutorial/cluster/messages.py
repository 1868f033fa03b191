"""Notes and warnings of `ddp-tutorial job`. They use stderr, because stdout is the job file."""

import re
import sys


def shown(value: object, otherwise: str) -> str:
    """Quote a short word for an error. Anything longer could be a secret in the wrong place."""
    is_short_word = isinstance(value, str) and re.fullmatch(r"[-\w.:]{0,20}", value)
    return repr(value) if is_short_word else otherwise


def note(text: str) -> None:
    print(f"note: {text}", file=sys.stderr)


def warn(text: str) -> None:
    print(f"warning: {text}", file=sys.stderr)
