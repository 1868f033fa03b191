"""Pickle a function and its arguments for the ranks, and their results for the caller."""

import errno
import importlib
import io
import linecache
import marshal
import pickle
import pkgutil
import sys
import tempfile
import types
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import cloudpickle
import torch

from ddp_tutorial.errors import UsageError


def is_disk_full(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)


def disk_full_message(temp_folder: Path | str) -> str:
    return (
        f"There is no space left in the temp folder {temp_folder}, where launch stores the "
        "function, its arguments and its results. Free some space, or choose another folder: "
        "tempfile.tempdir = '/some/where'."
    )


@contextmanager
def explain_full_disk() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if is_disk_full(error):
            raise UsageError(disk_full_message(tempfile.gettempdir())) from None
        raise


class CallPickler(cloudpickle.Pickler):
    """cloudpickle, except that code keeps its file name and classes sent by value are listed."""

    def __init__(self, file: Any) -> None:
        super().__init__(file)
        self.classes: list[type] = []

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, types.CodeType):
            return marshal.loads, (marshal.dumps(obj),)
        if isinstance(obj, types.ModuleType) and type(obj) is not types.ModuleType:
            # torch.classes, torch.ops, torch.backends.cudnn: cloudpickle knows only plain modules.
            for name, module in list(sys.modules.items()):
                if module is obj:
                    return importlib.import_module, (name,)
        if isinstance(obj, type) and obj.__name__ == "tqdm_notebook":
            return pkgutil.resolve_name, ("tqdm:tqdm",)  # A rank cannot make a widget.
        reduced = super().reducer_override(obj)
        if isinstance(obj, type) and reduced is not NotImplemented:
            self.classes.append(obj)
        return reduced


class ResultPickler(cloudpickle.Pickler):
    """Tensors go back on the CPU, and the kernel's own classes go back by reference.

    Sent by value, a class would overwrite the kernel's methods with copies whose globals are stale.
    """

    def __init__(self, file: Any, classes: list[type]) -> None:
        super().__init__(file)
        self.positions = {id(cls): position for position, cls in enumerate(classes)}

    def persistent_id(self, obj: Any) -> int | None:
        return self.positions.get(id(obj))

    def reducer_override(self, obj: Any) -> Any:
        if type(obj) is torch.Tensor and obj.device.type not in ("cpu", "meta"):
            return obj.detach().cpu().__reduce_ex__(pickle.HIGHEST_PROTOCOL)
        return super().reducer_override(obj)


class ResultUnpickler(pickle.Unpickler):
    def __init__(self, file: Any, classes: list[type]) -> None:
        super().__init__(file)
        self.classes = classes

    def persistent_load(self, position: int) -> type:
        return self.classes[position]


def send_call(fn: Callable, args: tuple, path: Path) -> list[type]:
    """Write the call for the ranks to read. Returns the classes that `receive_result` needs."""
    with path.open("wb") as file:
        pickle.dump(cell_sources(), file)
        pickler = CallPickler(file)
        try:
            pickler.dump((fn, args))
        except Exception as error:
            if is_disk_full(error):
                raise
            raise UsageError(
                f"Cannot send {getattr(fn, '__name__', 'the function')} to the ranks: "
                f"{unpicklable_part(fn, args)} cannot be pickled ({error}). "
                "Create that object inside the function instead."
            ) from None
        pickler.dump(list(pickler.classes))
    return pickler.classes


def receive_call(path: Path) -> tuple[Callable, tuple, list[type]]:
    with path.open("rb") as file:
        linecache.cache.update(pickle.load(file))
        unpickler = pickle.Unpickler(file)
        fn, args = unpickler.load()
        return fn, args, unpickler.load()


def send_result(value: object, classes: list[type], path: Path) -> None:
    with path.open("wb") as file:
        try:
            ResultPickler(file, classes).dump(value)
        except Exception as error:
            if is_disk_full(error):
                raise
            raise UsageError(
                f"The return value cannot be sent back ({error}). "
                "Return tensors, numbers or a state_dict()."
            ) from None


def receive_result(path: Path, classes: list[type]) -> Any:
    with path.open("rb") as file:
        return ResultUnpickler(file, classes).load()


def cell_sources() -> dict[str, Any]:
    """Return the cells' source code for tracebacks: the linecache entries that have no mtime."""
    entries = dict(linecache.cache).items()
    sources = {name: entry for name, entry in entries if len(entry) == 4 and entry[1] is None}
    for name, (size, _, lines, _) in ipython7_cells().items():
        sources[name] = size, None, lines, name  # Given an mtime, linecache would look for a file.
    return sources


def ipython7_cells() -> dict[str, Any]:
    """IPython 7, which Colab uses, keeps cells in a separate cache, with an mtime and no label."""
    return dict(getattr(linecache, "_ipython_cache", {}))


def cell_label(filename: str) -> str | None:
    """Turn the file name under which IPython compiled a cell into a label such as `Cell In[3]`."""
    ipython = sys.modules.get("IPython")
    shell = ipython.get_ipython() if ipython else None
    if shell and hasattr(shell.compile, "format_code_name"):
        label = shell.compile.format_code_name(filename)
        return " ".join(label) if label else None
    return "Cell" if filename in ipython7_cells() else None


def unpicklable_part(fn: Any, args: tuple) -> str:
    parts = {f"argument {position}": value for position, value in enumerate(args, start=1)}
    if isinstance(fn, types.FunctionType):
        used = {name: fn.__globals__.get(name) for name in fn.__code__.co_names}
        used.update(zip(fn.__code__.co_freevars, fn.__closure__ or ()))
        parts.update({f"`{name}`, which it uses,": value for name, value in used.items()})
    for description, value in parts.items():
        try:
            CallPickler(io.BytesIO()).dump(value)
        except Exception:
            return description
    return "something that it uses"
