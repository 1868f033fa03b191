"""Summarise the local variables of the user's frame in which an exception was raised.

No object's own `repr` is called: it might be slow, or broken, or print a password.
"""

import linecache
import os
import re
import sysconfig
import traceback
from itertools import islice
from pathlib import Path, PurePath
from types import FrameType, FunctionType, ModuleType
from typing import Any

import numpy as np
import torch

LIBRARY_PATHS = (*(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")), "<")
THIS_PACKAGE = f"{Path(__file__).parents[1]}{os.sep}"
MAX_VARIABLES, MAX_ITEMS, MAX_CHARACTERS = 12, 4, 100
PLAIN_TYPES = (type(None), bool, int, float, complex, range, torch.dtype, torch.device, torch.Size)
BRACKETS: dict[type, str] = {list: "[]", tuple: "()", set: "{}", dict: "{}"}
SECRET_WORD = re.compile(
    r"token|secret|pass|pw|key|auth|bearer|cred|cookie|header|session|signature|env|dsn|login",
    re.IGNORECASE,
)
# A URL with a password or a query, or a long run of letters and digits.
SECRET_FORM = re.compile(r":\S*@|://\S*\?|[A-Za-z0-9+=]{16}|(?=[\w-]*\d)[\w-]{20}|^Basic ")
HIDDEN = "<hidden>"


def format_locals(error: BaseException) -> str:
    below_run_rank = list(traceback.walk_tb(error.__traceback__))[1:]
    user_frames = [(frame, number) for frame, number in below_run_rank if is_user_frame(frame)]
    if not user_frames:
        return ""
    frame, line_number = user_frames[-1]
    variables = {
        name: value
        for name, value in frame.f_locals.items()
        if name.isidentifier()
        and not name.startswith("__")
        and not issubclass(type(value), (ModuleType, FunctionType, type))
    }
    if not variables:
        return ""
    names_on_line = re.findall(r"\w+", linecache.getline(frame.f_code.co_filename, line_number))
    names = sorted(variables, key=lambda name: name not in names_on_line)
    lines = [f"  {name} = {describe(name, variables[name])}" for name in names[:MAX_VARIABLES]]
    if len(names) > MAX_VARIABLES:
        lines.append(f"  and {len(names) - MAX_VARIABLES} more")
    return "\n".join([f"Variables in {frame.f_code.co_name}:", *lines])


def is_user_frame(frame: FrameType) -> bool:
    if frame.f_globals.get("__name__") == "__main__":  # A cell's file name can be anything.
        return True
    filename = frame.f_code.co_filename
    is_library = filename.startswith((*LIBRARY_PATHS, THIS_PACKAGE)) or "site-packages" in filename
    return not is_library


def describe(name: str, value: Any) -> str:
    try:
        can_hold_text = issubclass(type(value), (str, PurePath, *BRACKETS))
        if can_hold_text and SECRET_WORD.search(name):
            return HIDDEN
        if type(value) in BRACKETS:
            text = describe_items(value)
        elif issubclass(type(value), PurePath):
            text = f"Path({quote(PurePath.__str__(value))})"
        else:
            text = quote(value) if type(value) is str else short_repr(value)
    except Exception:  # For example, a nested tensor has no shape, and a huge int has no repr.
        text = f"<{type(value).__name__}>"
    return text if len(text) <= MAX_CHARACTERS else f"{text[:MAX_CHARACTERS]}..."


def describe_items(container: Any) -> str:
    """Show the first items. Strings are left out, as they have no name to reveal a secret."""
    first = list(islice(container, MAX_ITEMS))
    if type(container) is dict:
        keys = [quote(key) if type(key) is str else short_repr(key) for key in first]
        values = islice(container.values(), MAX_ITEMS)
        items = [f"{key}: {short_repr(value)}" for key, value in zip(keys, values)]
    else:
        items = [short_repr(item) for item in first]
    opening, closing = tuple(BRACKETS[type(container)])
    if len(container) > MAX_ITEMS:
        return f"{len(container)} items: {opening}{', '.join(items)}, ...{closing}"
    return f"{opening}{', '.join(items)}{closing}"


def quote(text: str) -> str:
    start = text[: 10 * MAX_CHARACTERS]
    is_from_environment = len(text) >= 8 and text in os.environ.values()
    if is_from_environment or SECRET_WORD.search(start) or SECRET_FORM.search(start):
        return HIDDEN
    return repr(start)


def short_repr(value: Any) -> str:
    kind = type(value)
    if kind in PLAIN_TYPES:
        return repr(value)
    if issubclass(kind, np.number | np.bool_):
        return repr(value.item())
    if issubclass(kind, torch.Tensor):
        with torch._C.DisableTorchFunction():
            dtype = str(value.dtype).removeprefix("torch.")
            return f"{kind.__name__}({list(value.shape)}, {dtype}, {value.device})"
    if kind is np.ndarray:
        return f"ndarray({list(value.shape)}, {value.dtype})"
    if kind in (str, bytes, *BRACKETS):
        return f"<{kind.__name__} of {len(value)}>"
    return f"<{kind.__name__}>"
