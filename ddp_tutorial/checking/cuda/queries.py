"""Mocks the functions of torch.cuda and torch.accelerator.

Calls from inside torch are still told that there is no GPU. That keeps torch on its CPU code paths,
where autocast, GradScaler and pinned memory disable themselves.
"""

import os
import socket
import sys
import uuid
import warnings
from collections import defaultdict
from contextlib import nullcontext
from functools import cache
from types import SimpleNamespace
from typing import Any

import torch

from ddp_tutorial.checking.cuda.gpus import SimulatedGpus
from ddp_tutorial.checking.cuda.streams import Event, Stream
from ddp_tutorial.instrumenting.patching import Function, intercept, set_attributes

TORCH_FOLDER = os.path.dirname(torch.__file__) + os.sep
# A function may be reached through several modules, such as torch.cuda and torch.cuda.memory.
API_MODULES = (
    *("torch.cuda", "torch.cuda.memory", "torch.cuda.random"),
    *("torch.accelerator", "torch.accelerator.memory", "torch.accelerator.random"),
)
GPU_NAME = "stand-in GPU"
# None is zero, because scripts divide by them.
MEMORY, RESERVED, ALLOCATED = 80 * 2**30, 2 * 2**20, 2**20
HARDWARE = {
    "major": 8,
    "minor": 0,
    "total_memory": MEMORY,
    "multi_processor_count": 108,
    "max_threads_per_multi_processor": 2048,
    "warp_size": 32,
    "L2_cache_size": 40 * 2**20,
    "shared_memory_per_block": 48 * 2**10,
    "is_integrated": 0,
    "is_multi_gpu_board": 0,
    "gcnArchName": GPU_NAME,
}
CONSTANT_RESULTS: dict[str, object] = {
    **dict.fromkeys(("memory_allocated", "max_memory_allocated"), ALLOCATED),
    **dict.fromkeys(("memory_reserved", "max_memory_reserved", "device_memory_used"), RESERVED),
    **dict.fromkeys(("memory_cached", "max_memory_cached"), RESERVED),
    **dict.fromkeys(("mem_get_info", "get_memory_info"), (MEMORY - RESERVED, MEMORY)),
    **dict.fromkeys(("utilization", "memory_usage", "temperature", "power_draw", "clock_rate"), 1),
    **dict.fromkeys(("memory_summary", "list_gpu_processes"), ""),
    **dict.fromkeys(("is_bf16_supported", "is_tf32_supported", "can_device_access_peer"), True),
    "is_current_stream_capturing": False,
    "get_device_name": GPU_NAME,
    "get_arch_list": ["sm_80"],
    "get_allocator_backend": "native",
    "get_per_process_memory_fraction": 1.0,
    "get_sync_debug_mode": 0,
    "memory_snapshot": [],
    "_snapshot": {"segments": [], "device_traces": []},
}
NO_OP_FUNCTIONS = (
    *("init", "synchronize", "empty_cache", "ipc_collect", "set_stream", "set_rng_state_all"),
    *("reset_peak_memory_stats", "reset_max_memory_allocated", "reset_max_memory_cached"),
    *("reset_accumulated_memory_stats", "set_per_process_memory_fraction", "set_sync_debug_mode"),
    *("_record_memory_history", "_dump_snapshot", "_set_allocator_settings", "empty_host_cache"),
    "check_error",
)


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


def mock_everywhere(name: str, for_script: Function, for_torch: Function | None = None) -> None:
    for module in API_MODULES:
        mock_function(sys.modules.get(module), name, for_script, for_torch)


def always(value: object) -> Function:
    return lambda *args, **kwargs: value


def mock_cuda_api(gpus: SimulatedGpus) -> None:
    warnings.filterwarnings("ignore", message=r".*(CUDA is not available|no accelerator is found)")
    for name, result in (CONSTANT_RESULTS | dict.fromkeys(NO_OP_FUNCTIONS)).items():
        mock_everywhere(name, always(result))
    mock_everywhere("memory_stats", memory_stats)
    mock_device_selection(gpus)
    mock_hardware(gpus)
    mock_streams(gpus)
    mock_rng_functions(gpus)
    mock_profilers()


def memory_stats(*args: object, **kwargs: object) -> dict[str, int]:
    stats = defaultdict(int, num_alloc_retries=0, num_ooms=0)
    for kind in ("allocated", "active", "requested", "reserved"):
        for metric in ("current", "peak", "allocated"):
            stats[f"{kind}_bytes.all.{metric}"] = RESERVED if kind == "reserved" else ALLOCATED
    return stats


def mock_device_selection(gpus: SimulatedGpus) -> None:
    mock_everywhere("is_available", lambda: bool(gpus.visible()), always(False))
    mock_everywhere("device_count", lambda: len(gpus.visible()), always(0))
    mock_everywhere("current_accelerator", always(torch.device("cuda")), always(None))
    for name in ("set_device", "set_device_index", "set_device_idx"):
        mock_everywhere(name, gpus.set_device)
    for name in ("current_device", "current_device_index", "current_device_idx"):
        mock_everywhere(name, lambda: gpus.current)
    device_module = torch.get_device_module
    mock_function(
        torch,
        "get_device_module",
        lambda device=None: device_module("cuda" if device is None else device),
    )

    def init(context: Any, device: object) -> None:
        context.idx = gpus.index_or_current(device)

    def enter(context: Any) -> None:
        context.prev_idx = gpus.current
        gpus.select(context.idx)

    def leave(context: Any, *error: object) -> None:
        gpus.current = gpus.latest = context.prev_idx

    # These must remain classes, because torch uses them with isinstance().
    for context in (torch.cuda.device, torch.accelerator.device_index):
        set_attributes(context, __init__=init, __enter__=enter, __exit__=leave)


def mock_hardware(gpus: SimulatedGpus) -> None:
    def properties(device: object = None) -> SimpleNamespace:
        node = f"{socket.gethostname()} {os.environ.get('GROUP_RANK')}"
        name = gpus.name_of(gpus.index_or_current(device))
        identity = uuid.uuid5(uuid.NAMESPACE_OID, f"{node} {name}")
        slot = {"pci_domain_id": 0, "pci_bus_id": identity.int % 256, "pci_device_id": 0}
        return SimpleNamespace(name=GPU_NAME, uuid=identity, **HARDWARE, **slot)

    mock_function(torch.cuda, "get_device_properties", properties)
    mock_function(torch.cuda, "get_device_capability", always((8, 0)))
    mock_function(torch.cuda.nccl, "version", always((2, 28, 0)))
    mock_function(torch.backends.mps, "is_available", always(False), always(False))
    mock_function(torch.backends.cudnn, "is_available", always(True))
    mock_function(torch.backends.cudnn, "version", always(91000))


def mock_streams(gpus: SimulatedGpus) -> None:
    Stream.gpus = gpus
    stream_of_gpu = cache(Stream)

    def default_stream(device: object = None) -> Stream:
        return stream_of_gpu(gpus.index_or_current(device))

    for owner in (torch, torch.cuda, torch.cuda.streams):
        set_attributes(owner, Stream=Stream, Event=Event)
    mock_everywhere("current_stream", default_stream)
    mock_everywhere("default_stream", default_stream)
    mock_everywhere("stream", lambda stream: stream or nullcontext())

    def init(context: Any, stream: Stream | None) -> None:
        context.stream = stream or nullcontext()

    set_attributes(
        torch.cuda.StreamContext,
        __init__=init,
        __enter__=lambda context: context.stream.__enter__(),
        __exit__=lambda context, *error: context.stream.__exit__(*error),
    )
    # Graphed callables compute the same results as the callables themselves.
    mock_everywhere("make_graphed_callables", lambda callables, *args, **kwargs: callables)


def mock_profilers() -> None:
    for name in ("range_push", "range_pop", "range_start", "range_end", "mark"):
        set_attributes(torch.cuda.nvtx, **{name: always(0)})
    set_attributes(torch.cuda.profiler, start=always(None), stop=always(None))
    mock_function(torch.autograd.profiler, "emit_nvtx", always(nullcontext()))
    calls = ("cudaProfilerStart", "cudaProfilerStop", "cudaHostRegister", "cudaHostUnregister")
    runtime = SimpleNamespace(**{name: always(0) for name in calls})
    mock_function(torch.cuda, "cudart", always(runtime))

    @intercept(torch.profiler.profile, "__init__")
    def profile(original: Function, profiler: Any, **kwargs: Any) -> None:
        """A profiler needs at least one activity that this machine has."""
        original(profiler, **{**kwargs, "activities": [torch.profiler.ProfilerActivity.CPU]})


def mock_rng_functions(gpus: SimulatedGpus) -> None:
    """Track the CUDA seed. Random numbers really come from the CPU's RNG.

    The rules use the seed to tell whether ranks would have drawn different numbers on real GPUs.
    """

    def manual_seed(seed: int) -> None:
        gpus.seed = int(seed)

    def random_seed() -> int:
        gpus.seed = int.from_bytes(os.urandom(7), "little")
        return gpus.seed

    def initial_seed(device: object = None) -> int:
        return gpus.seed or 0

    def state(device: object = None) -> torch.Tensor:
        return torch.tensor(list(str(initial_seed()).encode()), dtype=torch.uint8)

    def set_state(new_state: torch.Tensor, device: object = None) -> None:
        digits = bytes(new_state.tolist())
        gpus.seed = int(digits) if digits.isdigit() else int.from_bytes(digits, "little")

    for name in ("manual_seed", "manual_seed_all"):  # torch.manual_seed() calls manual_seed_all().
        mock_everywhere(name, manual_seed, manual_seed)
    for name in ("seed", "seed_all"):
        mock_everywhere(name, random_seed)
    mock_everywhere("initial_seed", initial_seed)
    mock_everywhere("get_rng_state", state, state)  # fork_rng() calls these from inside torch.
    mock_everywhere("set_rng_state", set_state, set_state)
    mock_everywhere("get_rng_state_all", lambda: [state() for _ in gpus.visible()])
    generator = SimpleNamespace(
        manual_seed=manual_seed,
        seed=random_seed,
        initial_seed=initial_seed,
        get_state=state,
        set_state=set_state,
    )
    set_attributes(torch.cuda, default_generators=(generator,) * gpus.gpus_on_node)

    @intercept(torch.random, "fork_rng")
    def fork_rng(original: Function, devices: Any = None, *args: Any, **kwargs: Any) -> Any:
        """The default is every GPU, but torch itself sees none."""
        return original(range(len(gpus.visible())) if devices is None else devices, *args, **kwargs)
