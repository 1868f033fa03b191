"""The script or module that a job runs, and its imports. The code is parsed but never run."""

import ast
import tokenize
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from ddp_tutorial.cluster.messages import warn
from ddp_tutorial.errors import UsageError

PARSE_ERRORS = (SyntaxError, ValueError, RecursionError)


@dataclass(frozen=True)
class Program:
    target: str  # A script's path, or a module's name.
    is_module: bool = False
    in_image: bool = False

    @property
    def is_local_script(self) -> bool:
        return not self.is_module and not self.in_image

    @property
    def folder(self) -> Path:
        """The folder that Python puts first on sys.path."""
        return Path(self.target).parent if self.is_local_script else Path()

    @property
    def title(self) -> str:
        return self.target if self.is_module else Path(self.target).stem

    @cached_property
    def local_code(self) -> dict[Path, ast.Module]:
        """The program's own file, and the files in its folder that it imports, recursively."""
        if self.is_module:
            queue = list(imported_files([*self.target.split("."), "__main__"], self.folder))
        else:
            queue = [Path(self.target)] if self.is_local_script else []
        code: dict[Path, ast.Module] = {}
        while queue:
            path = queue.pop(0)
            if path not in code:
                code[path] = parse(path)
                for level, parts in imports_in(code[path]):
                    if level <= len(path.parents):
                        start = path.parents[level - 1] if level else self.folder
                        queue += imported_files(parts, start)
        return code

    @cached_property
    def imports(self) -> set[str]:
        """The dotted names that running the program imports, apart from relative imports."""
        names = {f"{self.target}.__main__"} if self.is_module else set()
        for tree in self.local_code.values():
            names |= absolute_imports(tree)
        return names

    @cached_property
    def saves_on_signal(self) -> bool:
        """Guess from whether the code, ignoring comments, uses SIGUSR1 or this package's `fit`."""
        return any(map(uses_sigusr1_or_fit, self.local_code.values()))


def read_script(path: Path) -> str:
    try:
        with tokenize.open(path) as file:
            return file.read()
    except (OSError, SyntaxError, UnicodeError) as error:
        reason = getattr(error, "strerror", None) or "it is not Python source"
        fix = "Check its path, or give --in-image if it exists only where the job runs."
        raise UsageError(f"Cannot read the script {path}: {reason}. {fix}") from None


def parse_source(source: str | bytes) -> ast.Module:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return ast.parse(source)


def parse(path: Path) -> ast.Module:
    try:
        return parse_source(read_script(path))
    except PARSE_ERRORS as error:
        # The cluster's Python may be newer than this one, so this is not an error.
        warn(f"{path} does not parse here ({error}), so its imports were not followed.")
        return ast.parse("")


def imports_in(tree: ast.Module) -> Iterator[tuple[int, list[str]]]:
    """Yield each import's level (its number of leading dots) and the parts of its name."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from ((0, alias.name.split(".")) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            package = node.module.split(".") if node.module else []
            yield from ((node.level, [*package, alias.name]) for alias in node.names)


def absolute_imports(tree: ast.Module) -> set[str]:
    return {".".join(parts) for level, parts in imports_in(tree) if level == 0}


def imported_files(parts: list[str], folder: Path) -> Iterator[Path]:
    """The files under `folder` that importing a.b.c would run."""
    if parts[0] == "ddp_tutorial":  # In the course's checkout it is local, but it is not user code.
        return
    for part in parts:
        if (folder / part / "__init__.py").is_file():
            yield folder / part / "__init__.py"
        elif (folder / f"{part}.py").is_file():
            yield folder / f"{part}.py"
            return
        folder = folder / part


def uses_sigusr1_or_fit(tree: ast.Module) -> bool:
    imported = [parts for _, parts in imports_in(tree)]
    names = {parts[-1] for parts in imported}
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            names.add(node.attr)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            names.add(node.value)  # As in getattr(signal, "SIGUSR1").
    from_package = [parts for parts in imported if parts[0] == "ddp_tutorial"]
    imports_fit = any(parts[-1] == "fit" for parts in from_package)
    calls_fit = ["ddp_tutorial"] in from_package and "fit" in names
    return "SIGUSR1" in names or imports_fit or calls_fit
