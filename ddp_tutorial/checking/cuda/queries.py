"""Mocks the functions of torch.cuda and torch.accelerator.

Calls from inside torch are still told that there is no GPU. That keeps torch on its CPU code paths,
where autocast, GradScaler and pinned memory disable themselves.
"""

import os
import sys
import time
import uuid
import warnings
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace
from typing import Any

import torch

from ddp_tutorial.checking.cuda.gpus import SimulatedGpus
from ddp_tutorial.checking.patching import Function, intercept, set_attributes

TORCH_FOLDER = os.path.dirname(torch.__file__) + os.sep
GPU_NAME = "stand-in GPU"
MEMORY = 80 * 2**30
MEMORY_QUERIES = (
    *("memory_allocated", "max_memory_allocated", "memory_reserved", "max_memory_reserved"),
    *("memory_cached", "max_memory_cached", "utilization", "memory_usage"),
)
NO_OP_FUNCTIONS = (
    *("init", "synchronize", "empty_cache", "ipc_collect", "set_stream", "set_rng_state_all"),
    *("reset_peak_memory_stats", "reset_max_memory_allocated", "reset_max_memory_cached"),
    *("reset_accumulated_memory_stats", "set_per_process_memory_fraction", "set_sync_debug_mode"),
)


class Stream:
    """A stream that never waits, because CPU operations are synchronous."""

    def __init__(self, *args: object, **kwargs: object) -> None:
        pass

    def __enter__(self) -> "Stream":
        return self

    def wait(self, *args: object) -> None:
        pass

    __exit__ = synchronize = wait_stream = wait_event = wait

    def query(self) -> bool:
        return True

    def record_event(self, event: object = None) -> "Event":
        return Event()


class Event(Stream):
    timestamp = 0.0

    def record(self, stream: object = None) -> None:
        self.timestamp = time.perf_counter()

    def elapsed_time(self, end: "Event") -> float:
        return 1000 * (end.timestamp - self.timestamp)


def mock_function(
    owner: object, name: str, for_script: Function, for_torch: Function | None = None
) -> None:
    """Replace `owner.name` with `for_script`. Calls from torch get `for_torch` or the original.

    Each name gets its own function object, because torch._dynamo tells functions apart by identity.
    """
    if not hasattr(owner, name):
        return
    original = getattr(owner, name)

    def dispatch_on_caller(*args: Any, **kwargs: Any) -> Any:
        if sys._getframe(1).f_code.co_filename.startswith(TORCH_FOLDER):
            return (for_torch or original)(*args, **kwargs)
        return for_script(*args, **kwargs)

    setattr(owner, name, dispatch_on_caller)


def always(value: object) -> Function:
    return lambda *args, **kwargs: value


def mock_cuda_api(gpus: SimulatedGpus) -> None:
    warnings.filterwarnings("ignore", message=r".*(CUDA is not available|no accelerator is found)")
    mock_device_functions(gpus)
    mock_memory_functions()
    mock_rng_functions(gpus)
    set_attributes(torch.cuda, Stream=Stream, Event=Event)
    mock_function(torch.backends.mps, "is_available", always(False), always(False))
    mock_function(torch.backends.cudnn, "is_available", always(True))
    for owner in (torch.cuda, torch.accelerator):
        mock_function(owner, "current_stream", Stream)
        mock_function(owner, "default_stream", Stream)
        mock_function(owner, "stream", nullcontext)
        for name in NO_OP_FUNCTIONS:
            mock_function(owner, name, always(None))
    for name in ("range_push", "range_pop", "mark"):
        setattr(torch.cuda.nvtx, name, always(None))
    for name in ("start", "stop"):
        setattr(torch.cuda.profiler, name, always(None))


def mock_device_functions(gpus: SimulatedGpus) -> None:
    def properties(device: object = None) -> SimpleNamespace:
        name = gpus.name_of(gpus.index_of("cuda" if device is None else device) or 0)
        identity = uuid.uuid5(uuid.NAMESPACE_OID, f"{os.environ.get('GROUP_RANK')} {name}")
        hardware = {"major": 8, "minor": 0, "multi_processor_count": 108, "total_memory": MEMORY}
        slot = {"pci_domain_id": 0, "pci_bus_id": identity.int % 256, "pci_device_id": 0}
        return SimpleNamespace(name=GPU_NAME, uuid=identity, **hardware, **slot)

    @contextmanager
    def on_device(device: object) -> Iterator[None]:
        before = gpus.current
        gpus.select(device)
        try:
            yield
        finally:
            gpus.current = before

    def set_device(device: object) -> None:
        gpus.select(device)

    for owner in (torch.cuda, torch.accelerator):
        mock_function(owner, "is_available", lambda: bool(gpus.visible()), always(False))
        mock_function(owner, "device_count", lambda: len(gpus.visible()), always(0))
        for name in ("set_device", "set_device_index", "set_device_idx"):
            mock_function(owner, name, set_device)
        for name in ("current_device", "current_device_index", "current_device_idx"):
            mock_function(owner, name, lambda: gpus.current)
    mock_function(
        torch.accelerator, "current_accelerator", always(torch.device("cuda")), always(None)
    )
    mock_function(torch.accelerator, "device_index", on_device)
    mock_function(torch.cuda, "get_device_properties", properties)
    mock_function(torch.cuda, "get_device_name", always(GPU_NAME))
    mock_function(torch.cuda, "get_device_capability", always((8, 0)))
    mock_function(torch.cuda, "is_bf16_supported", always(True))
    mock_function(torch.cuda, "is_current_stream_capturing", always(False))
    mock_function(torch.cuda, "can_device_access_peer", always(True))
    mock_function(torch.cuda.nccl, "version", always((2, 28, 0)))
    mock_function(torch.cuda, "device", on_device)


def mock_memory_functions() -> None:
    for owner in (torch.cuda, torch.accelerator):
        for name in MEMORY_QUERIES:
            mock_function(owner, name, always(0))
        mock_function(owner, "memory_stats", always(defaultdict(int)))
        mock_function(owner, "memory_summary", always(""))
        mock_function(owner, "mem_get_info", always((MEMORY, MEMORY)))


def mock_rng_functions(gpus: SimulatedGpus) -> None:
    """Track the CUDA seed. Random numbers really come from the CPU's RNG.

    The rules use the seed to tell whether ranks would have drawn different numbers on real GPUs.
    """
    for name in ("manual_seed", "manual_seed_all"):

        @intercept(torch.cuda, name)  # torch.manual_seed() calls manual_seed_all().
        def note_seed(original: Function, seed: int) -> None:
            gpus.seed = int(seed)

    def state(device: object = None) -> torch.Tensor:
        return torch.tensor(list(str(gpus.seed or 0).encode()), dtype=torch.uint8)

    def set_state(new_state: torch.Tensor, device: object = None) -> None:
        digits = bytes(new_state.tolist())
        gpus.seed = int(digits) if digits.isdigit() else int.from_bytes(digits, "little")

    mock_function(torch.cuda, "get_rng_state", state)
    mock_function(torch.cuda, "get_rng_state_all", lambda: [state() for _ in gpus.visible()])
    mock_function(torch.cuda, "set_rng_state", set_state)
    mock_function(torch.cuda, "initial_seed", lambda: gpus.seed or 0)
