"""The user's script and its arguments: finding it, and running it as Python would."""

import argparse
import os
import runpy
import sys
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from importlib.machinery import PathFinder
from pathlib import Path

from ddp_tutorial.errors import UsageError
from ddp_tutorial.instrumenting.wording import display_path


@dataclass(frozen=True)
class Invocation:
    script: Path  # For a module, its file.
    args: tuple[str, ...]
    _: KW_ONLY
    module: str | None = None
    # With -m, the module's package counts as user code, even if it is installed.
    user_package: Path | None = None

    @property
    def name(self) -> str:
        return self.module or display_path(str(self.script))

    def run(self, args: Sequence[str]) -> None:
        """Run the script in this process. `args` is this rank's version of the arguments."""
        sys.argv[:] = [str(self.script), *args]
        if self.module:
            sys.path.insert(0, os.getcwd())
            runpy.run_module(self.module, run_name="__main__", alter_sys=True)
        else:
            sys.path.insert(0, str(self.script.resolve().parent))
            runpy.run_path(str(self.script), run_name="__main__")


def add_script_arguments(parser: argparse.ArgumentParser, epilog: str) -> None:
    """Add the arguments that name the script. `epilog` is the rest of the command's help."""
    parser.usage = "%(prog)s [options] (SCRIPT | -m MODULE) [-- ARGS]"
    parser.epilog = (
        "This executes the script's code and is not a sandbox. Put the script's own arguments "
        f"after --. {epilog}"
    )
    add = parser.add_argument
    add("script", metavar="SCRIPT", help="the training script, as you would launch it")
    add("-m", "--module", action="store_true", help="treat SCRIPT as a module name")


def require_valid_timeout(timeout: object) -> None:
    if not (isinstance(timeout, int | float) and timeout > 0):
        raise UsageError(f"The timeout is {timeout!r}. Give a number of seconds above 0.")


def find_script(
    script: str | os.PathLike[str], args: Sequence[object], is_module: bool
) -> Invocation:
    if isinstance(args, str):
        raise UsageError(f"args must be a list of arguments, not one string: {args.split()}.")
    script_args = tuple(map(str, args))
    if is_module:
        file, package = find_module(str(script))
        return Invocation(file, script_args, module=str(script), user_package=package)
    file = Path(script).expanduser().absolute()
    if file.suffix == ".ipynb":
        raise UsageError(f"{script} is a notebook. Give the script that you would launch.")
    if not file.is_file():
        raise UsageError(f"There is no file {script}. Give the script's path, or -m and a module.")
    return Invocation(Path(os.path.normpath(file)), script_args)


def find_module(name: str) -> tuple[Path, Path | None]:
    """Return the module's file and its top-level package, without importing the user's code."""
    path, package = [os.getcwd(), *sys.path], None
    for part in [*name.split("."), "__main__"]:
        spec = PathFinder.find_spec(part, path)
        if spec is None:
            break
        if spec.submodule_search_locations is None:
            return Path(spec.origin or ""), package
        path = list(spec.submodule_search_locations)
        package = package or Path(path[0])
    raise UsageError(
        f"There is no module {name}. Run this from a folder where `python -m {name}` works."
    )
