"""Propagates device tags through torch's functions, and rejects operations on mixed devices."""

import threading
import warnings
from contextlib import contextmanager, nullcontext

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ddp_tutorial.checking.cuda.queries import mock_function
from ddp_tutorial.instrumenting.patching import intercept
from strict_cuda.devices import device_name, gpu_of, is_user_call, set_gpu, storage_of, tensors_in
from strict_cuda.timing import QUEUE, marked_as_gpu_work

DEVICE_QUERIES = {
    Tensor.device.__get__: lambda gpu_index: torch.device(device_name(gpu_index)),
    Tensor.is_cuda.__get__: lambda gpu_index: True,
    Tensor.is_cpu.__get__: lambda gpu_index: False,
    Tensor.get_device: lambda gpu_index: gpu_index,
}
METADATA_FUNCTIONS = {
    *(getattr(Tensor, name).__get__ for name in ("shape", "dtype", "requires_grad", "is_sparse")),
    *("dim", "size", "numel", "__len__", "is_floating_point", "is_complex", "_set_grad_enabled"),
}
READS_VALUES = {
    *("item", "tolist", "__bool__", "__int__", "__float__", "__index__", "__format__", "__repr__"),
    *("__contains__", "equal", "allclose", "nonzero", "unique", "masked_select", "bincount"),
}
MAY_MIX_DEVICES = {
    "to",
    "type_as",
    "copy_",
    "__set__",
    "_has_compatible_shallow_copy_type",
    "view_as",
}
MOVES = {"to", "cpu", "cuda", "type_as", "as_tensor"}
TENSOR_CONSTRUCTORS = {"tensor", "as_tensor", "new_tensor"}
RANDOM = ("dropout", "rand", "bernoulli", "normal", "uniform", "multinomial")


class StrictDevices(TorchFunctionMode):
    def __init__(self, gpus):
        super().__init__()
        self.gpus = gpus
        self.sync_debug_mode = "default"
        self.generators = [torch.Generator() for _ in range(gpus.gpus_on_node)]

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if name in METADATA_FUNCTIONS or func in METADATA_FUNCTIONS:
            return func(*args, **kwargs)
        from_user = is_user_call()
        inputs = tensors_in([args, kwargs])
        gpu_indices = [gpu_of(tensor) for tensor in inputs]
        source = next((gpu_index for gpu_index in gpu_indices if gpu_index is not None), None)
        if func in DEVICE_QUERIES and source is not None and from_user:
            return DEVICE_QUERIES[func](source)
        target = self.target_of(name, args, kwargs, source) if from_user else source
        if name == "pin_memory" and source is None:
            pinned = args[0].clone()
            storage_of(pinned).pinned = True
            return pinned
        if source is None and target is None:
            return func(*args, **kwargs)

        if from_user and name not in MAY_MIX_DEVICES:
            reject_mixed_devices(name, inputs, gpu_indices)
        if synchronizes(name, args, kwargs, gpu_indices, target):
            self.report_sync(name)
        is_random = target is not None and name.startswith(RANDOM) and not kwargs.get("generator")
        with self.use_gpu_rng(target) if is_random else nullcontext(), marked_as_gpu_work():
            result = func(*args, **kwargs)

        changes_device = name in MOVES and inputs and gpu_indices[0] != target
        if changes_device and storage_of(result) is storage_of(inputs[0]):
            result = result.clone()  # Between devices, a move is a copy.
        for output in tensors_in(result):
            if not any(storage_of(output) is storage_of(tensor) for tensor in inputs):
                set_gpu(output, target)
        return result

    def target_of(self, name, args, kwargs, source):
        """Return the GPU index of the result, or None for the CPU."""
        named = kwargs.get("device")
        if name == "cpu":
            return None
        if name == "cuda":
            named = args[1] if args[1:] else named
            return self.gpus.index_of("cuda" if named is None else named)
        if name in ("to", "type_as") and args[1:]:
            if isinstance(args[1], Tensor):
                return gpu_of(args[1])
            if isinstance(args[1], str | int | torch.device):
                named = args[1]
        if named is not None:
            return self.gpus.index_of(named)
        return None if name == "tensor" and not isinstance(args[0], Tensor) else source

    def report_sync(self, name):
        """Wait, and warn or raise according to torch.cuda.set_sync_debug_mode."""
        QUEUE.wait()
        message = f"called a synchronizing CUDA operation: {name}"
        if self.sync_debug_mode in ("error", 2):
            raise RuntimeError(message)
        if self.sync_debug_mode in ("warn", 1):
            warnings.warn(message, stacklevel=3)

    @contextmanager
    def use_gpu_rng(self, gpu_index):
        """Draw from this GPU's own RNG, and leave the CPU's RNG state unchanged."""
        on_cpu = torch.get_rng_state()
        torch.set_rng_state(self.generators[gpu_index].get_state())
        try:
            yield
        finally:
            self.generators[gpu_index].set_state(torch.get_rng_state())
            torch.set_rng_state(on_cpu)


def reject_mixed_devices(name, inputs, gpu_indices):
    if name in ("numpy", "__array__", "pin_memory"):
        if gpu_indices[0] is not None:
            raise TypeError(
                f"{name} needs a CPU tensor, and got one on {device_name(gpu_indices[0])}"
            )
        return
    found = set()
    for number, (tensor, gpu_index) in enumerate(zip(inputs, gpu_indices)):
        is_written = number == 0 and (name.endswith("_") and not name.startswith("__"))
        is_scalar = tensor.dim() == 0 and not is_written and name not in ("stack", "cat")
        is_index = number > 0 and name in ("__getitem__", "__setitem__")
        if gpu_index is not None or not (is_scalar or is_index):
            found.add(gpu_index)
    if len(found) > 1:
        devices = " and ".join(sorted(map(device_name, found)))
        raise RuntimeError(
            f"Expected all tensors to be on the same device, but {name} got {devices}"
        )


def synchronizes(name, args, kwargs, gpu_indices, target):
    """Whether the operation would make the host wait for the GPU."""
    if name in READS_VALUES:
        return True
    if name == "__getitem__":  # The size of a masked selection depends on the mask's values.
        return any(index.dtype == torch.bool for index in tensors_in(args[1:]))
    if name in TENSOR_CONSTRUCTORS and not isinstance(args[-1], Tensor):
        return not (isinstance(args[-1], list) and len(args[-1]) == 0)  # Then nothing is copied.
    if name == "copy_":
        source, target = gpu_indices[1], gpu_indices[0]
    elif name in MOVES:
        source = gpu_indices[0]
    else:
        return False
    crosses = (source is None) != (target is None)
    return crosses and not kwargs.get("non_blocking") and not any(arg is True for arg in args)


def enforce_devices(gpus):
    mode = StrictDevices(gpus)
    mode.__enter__()

    @intercept(threading.Thread, "_bootstrap_inner")
    def start_thread_in_mode(original, thread):
        # The checker's mode is entered inside `original`, and this mode must be on top of it.
        thread.run = run_in_mode(mode, thread.run)
        original(thread)

    def generator(device="cuda"):
        return mode.generators[gpus.index_of(device)]

    def seed_all(seed):
        for each in mode.generators:
            each.manual_seed(seed)

    mock_function(
        torch.cuda, "set_sync_debug_mode", lambda setting: setattr(mode, "sync_debug_mode", setting)
    )
    mock_function(torch.cuda, "get_sync_debug_mode", lambda: mode.sync_debug_mode)
    torch._C._cuda_synchronize = lambda: mode.report_sync("synchronize")
    mock_function(torch.cuda, "synchronize", lambda device=None: torch._C._cuda_synchronize())
    torch.cuda.default_generators = tuple(mode.generators)
    torch.cuda.manual_seed = lambda seed: generator().manual_seed(seed)
    torch.cuda.manual_seed_all = lambda seed: seed_all(seed)
    torch.cuda.get_rng_state = lambda device="cuda": generator(device).get_state()
    torch.cuda.random.get_rng_state = torch.cuda.get_rng_state
    torch.cuda.set_rng_state = lambda state, device="cuda": generator(device).set_state(state)
    return mode


def run_in_mode(mode, function):
    def call():
        with mode:
            function()

    return call
