"""Intercepts every request to put a tensor on a GPU, and leaves the tensor on the CPU."""

import re
import threading
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._device import DeviceContext
from torch.utils._pytree import tree_leaves, tree_map

from ddp_tutorial.checking.cuda.gpus import NAMED_CPU, SimulatedGpus
from ddp_tutorial.instrumenting.patching import Function, intercept, require, set_attributes

CPU = torch.device("cpu")
TENSOR_TYPES = (
    *("Float", "Double", "Half", "BFloat16"),
    *("Long", "Int", "Short", "Char", "Byte", "Bool"),
)
AUTOCAST_DTYPES = {torch.float16, torch.bfloat16, torch.float32}
DTYPE_ERROR = re.compile(r"type|Half|BFloat16")


class KeepOnCpu(TorchFunctionMode):
    """`observers` maps a torch function to a callback that receives the function's result."""

    def __init__(self, gpus: SimulatedGpus) -> None:
        super().__init__()
        self.gpus = gpus
        # Each is called in a torch function's place, with that function as its first argument.
        self.replacements: dict[Function, Function] = {}
        self.observers: dict[Function, Callable[[Any], None]] = {}
        self.allows_mixed_dtypes = False  # True once the script has used autocast.

    def __torch_function__(
        self, func: Function, types: object, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is torch.Tensor.cuda:
            device = args[1] if len(args) > 1 else kwargs.get("device")
            index = self.gpus.index_of("cuda" if device is None else device)
            if index is not None:
                self.gpus.transfer(args[0], index)
            return args[0]
        if func is torch.Tensor.pin_memory:
            return args[0]
        if func is torch.device and len(args) == 1 and type(args[0]) is int:
            return func("cuda", args[0])
        if func is torch.device and args == ("cpu",) and not kwargs:
            return NAMED_CPU
        if func is torch._C._nn._parse_to:  # Module.to() goes on to call Tensor.to().
            device_kwargs: Any = {name: self.as_device(value) for name, value in kwargs.items()}
            return func(*map(self.as_device, args), **device_kwargs)

        index = None
        if func is torch.Tensor.to and len(args) > 1:
            index = self.gpus.index_of(args[1])
            if index is not None:
                args = (args[0], CPU, *args[2:])
        elif func is torch.Tensor.type and len(args) > 1 and isinstance(args[1], str):
            args = (args[0], args[1].replace("torch.cuda.", "torch."), *args[2:])
        if (requested := self.gpus.index_of(kwargs.get("device"))) is not None:
            index, kwargs = requested, {**kwargs, "device": CPU}
        if kwargs.get("pin_memory"):
            kwargs = {**kwargs, "pin_memory": False}

        replacement = self.replacements.get(func)
        call = partial(replacement, func) if replacement else func
        try:
            result = call(*args, **kwargs)
        except RuntimeError as error:
            if not (self.allows_mixed_dtypes and DTYPE_ERROR.search(str(error))):
                raise
            operands = with_one_dtype(func, args, kwargs)
            if operands is None:
                raise
            result = call(*operands[0], **operands[1])
        if index is not None:
            self.gpus.transfer(result, index)
        if func in self.observers:
            self.observers[func](result)
        return result

    def as_device(self, argument: object) -> Any:
        """Turn an int into a CUDA device, which a CPU-only build of torch cannot do itself."""
        if type(argument) is int:
            return torch.device("cuda", self.gpus.index_of(argument) or 0)
        return argument


def with_one_dtype(func: Function, args: tuple, kwargs: dict) -> tuple[tuple, dict] | None:
    """Cast the operands to one dtype, as autocast would. Return None if they already have one."""

    def is_castable(value: Any) -> bool:
        return isinstance(value, torch.Tensor) and value.dtype in AUTOCAST_DTYPES

    tensors = list(filter(is_castable, tree_leaves((args, kwargs))))
    if len({tensor.dtype for tensor in tensors}) < 2:
        return None
    name = getattr(func, "__name__", "")
    dtype = torch.float32
    # A tensor that is written to must not be replaced with a copy.
    if is_castable(kwargs.get("out")):
        dtype = kwargs["out"].dtype
    elif name == "__setitem__" or (name.endswith("_") and not name.endswith("__")):
        dtype = tensors[0].dtype
    operands: tuple[tuple, dict] = tree_map(
        lambda value: value.to(dtype) if is_castable(value) else value, (args, kwargs)
    )
    return operands


def keep_tensors_on_cpu(gpus: SimulatedGpus) -> KeepOnCpu:
    require(torch._C._nn, "_parse_to")
    mode = KeepOnCpu(gpus)
    mode.__enter__()

    @intercept(threading.Thread, "_bootstrap_inner")
    def start_thread_in_mode(original: Function, thread: threading.Thread) -> None:
        with mode:
            original(thread)

    @intercept(DeviceContext, "__init__")
    def default_device(original: Function, context: DeviceContext, device: Any) -> None:
        original(context, device if gpus.index_of(device) is None else CPU)

    @intercept(torch, "load")
    def load(
        original: Function, file: Any, map_location: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        return original(file, "meta" if map_location == "meta" else CPU, *args, **kwargs)

    @intercept(torch.jit, "load")
    def load_script_module(
        original: Function, f: Any, map_location: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        return original(f, CPU, *args, **kwargs)

    @intercept(torch, "set_default_tensor_type")
    def default_type(original: Function, kind: Any) -> None:
        original(kind.replace("torch.cuda.", "torch.") if isinstance(kind, str) else kind)

    for kind in TENSOR_TYPES:
        setattr(torch.cuda, f"{kind}Tensor", getattr(torch, f"{kind}Tensor"))
    set_attributes(torch.Tensor, record_stream=lambda tensor, stream: None)
    keep_generators_on_cpu()
    return mode


def keep_generators_on_cpu() -> None:
    generator = torch.Generator

    class AnyGenerator(type(generator)):  # type: ignore[misc]
        def __call__(cls, device: object = None) -> torch.Generator:
            return generator()

        def __instancecheck__(cls, instance: object) -> bool:
            return isinstance(instance, generator)

    class Generator(generator, metaclass=AnyGenerator):  # type: ignore[valid-type, misc]
        pass

    set_attributes(torch, Generator=Generator)
