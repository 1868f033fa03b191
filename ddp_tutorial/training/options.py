"""The command line that the training scripts share."""

import argparse
import math
from pathlib import Path
from typing import Any, NoReturn

from ddp_tutorial.data.images.bundled import DEFAULT_SOURCE
from ddp_tutorial.errors import UsageError
from ddp_tutorial.models import MODEL_NAMES


class Options(argparse.ArgumentParser):
    """A parser whose flags take - or _, and whose errors are one line."""

    def add_flag(self, name: str, **settings: Any) -> None:
        spellings = [name, name.replace("_", "-")] if name.startswith("--") else [name]
        self.add_argument(*dict.fromkeys(spellings), **settings)

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. See --help.")


def whole_number(text: str) -> int:
    if not text.isdecimal() or int(text) >= 2**32:
        raise argparse.ArgumentTypeError(f"{text!r} must be a whole number from 0 to 2**32 - 1")
    return int(text)


def at_least_one(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} must be a whole number of at least 1")
    return int(text)


def positive_number(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"{text!r} must be above 0")
    return float(text)


def folder_path(text: str) -> Path:
    return Path(text).expanduser()


def training_options() -> Options:
    parser = Options(allow_abbrev=False, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    add = parser.add_flag
    add("total_epochs", type=at_least_one, nargs="?", default=15, help="passes over the data")
    add("save_every", type=at_least_one, nargs="?", default=5, help="epochs between saves")
    add("--batch_size", type=at_least_one, default=32, help="samples per step on each rank")
    add("--lr", type=positive_number, default=0.03, help="learning rate")
    add("--seed", type=whole_number, default=0, help="seed for initialization and shuffling")
    add("--model", choices=MODEL_NAMES, default="mlp", help="model architecture")
    add("--data", default=DEFAULT_SOURCE, help="synthetic, mnist, fashion-mnist or a folder")
    add("--device", choices=("auto", "cpu", "cuda"), default="auto", help="device to train on")
    add("--out", type=folder_path, help="folder for the results; without it, one under runs/")
    return parser


def resumable_options(name: str) -> Options:
    """The flags of a script that trains with `fit`, and resumes from a snapshot."""
    parser = training_options()
    parser.set_defaults(out=Path("runs", name), save_every=1)
    add = parser.add_flag
    add(
        "--global_batch_size",
        type=at_least_one,
        help="total over all ranks; overrides --batch_size",
    )
    add("--save_every_steps", type=at_least_one, help="steps between extra saves")
    add("--num_workers", type=whole_number, default=0, help="DataLoader workers per rank")
    add("--precision", choices=("fp32", "bf16", "fp16"), default="fp32", help="autocast precision")
    return parser
