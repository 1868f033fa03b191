"""A rank's input and output beyond printed text: progress bars, logging and prompts."""

import builtins
import functools
import io
import logging
import os
import pdb
import sys
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any, NoReturn, TextIO

import torch.distributed as dist

from ddp_tutorial.errors import UsageError

# Marks a control message to the launcher in a rank's output. It may follow an unfinished line.
MESSAGE_PREFIX = "\0ddp-tutorial "
# In characters. A write of up to 4096 bytes to a pipe is atomic, even with several writers.
MAX_MESSAGE_LENGTH = 1000


def send_to_launcher(kind: str, text: str = "") -> None:
    one_line = " ".join(text[:MAX_MESSAGE_LENGTH].splitlines())
    os.write(1, f"{MESSAGE_PREFIX}{kind} {one_line}\n".encode(errors="replace"))


class BarFile(io.TextIOBase):
    """The file of one tqdm bar. The launcher draws the bar, as ranks cannot share a cursor."""

    encoding = "utf-8"

    def __init__(self, stream: TextIO, interactive: bool) -> None:
        self.stream, self.interactive = stream, interactive
        self.name = f"{os.getpid()}-{id(self)}"
        self.frame = ""

    def isatty(self) -> bool:
        return self.interactive  # tqdm checks this when it is given `disable=None`.

    def write(self, text: str) -> int:
        if text.startswith("\r"):
            self.frame = text.strip()
            send_to_launcher("bar", f"{self.name} {self.frame}")
        elif text == "\n":  # The bar has finished, with `leave=True`.
            send_to_launcher("bar", self.name)
            self.stream.write(f"{self.frame}\n")
        return len(text)


def redirect_tqdm(interactive: bool) -> None:
    """Give a BarFile to logger tqdm bar that would write to stdout or stderr."""
    if not find_spec("tqdm"):
        return
    from tqdm import tqdm

    original_init: Callable[..., None] = tqdm.__init__
    standard_streams = sys.stdout, sys.stderr

    @functools.wraps(original_init)
    def init_with_bar_file(bar: tqdm, *args: Any, **kwargs: Any) -> None:
        stream = kwargs.get("file") or sys.stderr
        file_is_positional = len(args) > 4
        if stream in standard_streams and not file_is_positional:
            kwargs |= {"file": BarFile(stream, interactive), "position": 0}
        original_init(bar, *args, **kwargs)

    tqdm.__init__ = init_with_bar_file  # type: ignore[method-assign, assignment]


def read_logging_config() -> dict[str, Any]:
    """Return the caller's log levels, and the format of the handler that `basicConfig` made."""
    loggers = [logging.root, *logging.root.manager.loggerDict.values()]
    levels = {logger.name: logger.level for logger in loggers if isinstance(logger, logging.Logger)}
    settings = {
        "levels": {name: level for name, level in levels.items() if level or name == "root"},
        "disabled_up_to": logging.root.manager.disable,
        "handler": None,
    }
    for handler in logging.root.handlers:
        if type(handler) is logging.StreamHandler:
            is_plain = type(handler.formatter) is logging.Formatter
            settings["handler"] = handler.level, handler.formatter if is_plain else None
    return settings


def apply_logging_config(settings: dict[str, Any]) -> None:
    for name, level in settings["levels"].items():
        if logging.getLogger(name).level != level:
            logging.getLogger(name).setLevel(level)
    logging.disable(settings["disabled_up_to"])
    if logging.lastResort:  # It replaces the caller's other handlers, which are not copied.
        logging.lastResort.setLevel(logging.NOTSET)
    if settings["handler"] is None or logging.root.handlers:
        return
    level, formatter = settings["handler"]
    handler = logging.StreamHandler()
    handler.setLevel(level)
    handler.setFormatter(formatter)
    logging.root.addHandler(handler)
    basic_config = logging.basicConfig

    @functools.wraps(basic_config)
    def replace_inherited_config(**kwargs: Any) -> None:
        logging.root.removeHandler(handler)  # basicConfig() does nothing if a handler exists.
        basic_config(**kwargs)

    logging.basicConfig = replace_inherited_config


def disable_prompts() -> None:
    """Make debuggers and input() raise a helpful error. Otherwise they fail on an empty stdin."""

    def no_debugger(*args: Any, **kwargs: Any) -> NoReturn:
        raise UsageError(
            "A rank has no stdin, so it cannot stop in a debugger. Print or return what you "
            "want to see, or raise an error there: RankError shows the local variables. To step "
            "through code that needs no other rank, call it without launch."
        )

    def no_input(prompt: object = "") -> NoReturn:
        raise EOFError(
            "A rank has no stdin. Call input() before launch, and pass the answer as an "
            "argument: launch(train, answer)."
        )

    pdb.set_trace = dist.breakpoint = no_debugger  # breakpoint() calls pdb.set_trace().
    builtins.input = no_input
