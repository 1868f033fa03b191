"""Copy torch's global settings from the caller to a rank, without initializing CUDA."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from operator import attrgetter
from typing import Any

import torch
import torch.utils.deterministic
from torch.backends import cuda, mha

Setting = tuple[Callable[[], Any], Callable[[Any], object]]  # A getter and a setter.

ATTRIBUTES = (
    "backends.cuda.matmul.allow_tf32",
    "backends.cuda.matmul.allow_fp16_accumulation",
    "backends.cuda.matmul.allow_fp16_reduced_precision_reduction",
    "backends.cuda.matmul.allow_bf16_reduced_precision_reduction",
    "backends.cudnn.allow_tf32",
    "backends.cudnn.benchmark",
    "backends.cudnn.benchmark_limit",
    "backends.cudnn.deterministic",
    "backends.cudnn.enabled",
    "backends.mkldnn.deterministic",
    "backends.mkldnn.enabled",
    "backends.opt_einsum.enabled",
    "backends.quantized.engine",
    "utils.deterministic.fill_uninitialized_memory",
)
# The newer interface to TF32, `fp32_precision`. Each inherits from those before it.
PRECISIONS = [
    ("generic", "all"),
    *((backend, op) for backend in ("cuda", "mkldnn") for op in ("all", "matmul", "conv", "rnn")),
]


def attribute(path: str) -> Setting:
    owner, _, name = path.rpartition(".")
    return lambda: attrgetter(path)(torch), partial(setattr, attrgetter(owner)(torch), name)


def precision(backend: str, op: str) -> Setting:
    # Avoid the public attributes: assigning to mkldnn's changes the generic setting instead.
    return (
        lambda: torch._C._get_fp32_precision_getter(backend, op),
        lambda value: torch._C._set_fp32_precision_setter(backend, op, value),
    )


def default_device() -> torch.device | None:
    # torch.get_default_device() creates a tensor on the device, which would initialize CUDA.
    context = getattr(torch._GLOBAL_DEVICE_CONTEXT, "device_context", None)
    return context.device if context else None


# Set in this order: the older interfaces to TF32 overwrite the newer, so they come first.
SETTINGS: dict[str, Setting] = {
    **{path: attribute(path) for path in ATTRIBUTES},
    "matmul precision": (torch.get_float32_matmul_precision, torch.set_float32_matmul_precision),
    **{f"{backend} {op} precision": precision(backend, op) for backend, op in PRECISIONS},
    "dtype": (torch.get_default_dtype, torch.set_default_dtype),
    "device": (default_device, torch.set_default_device),
    "determinism": (
        lambda: (
            torch.are_deterministic_algorithms_enabled(),
            torch.is_deterministic_algorithms_warn_only_enabled(),
        ),
        lambda pair: torch.use_deterministic_algorithms(pair[0], warn_only=pair[1]),
    ),
    "anomaly mode": (
        lambda: (torch.is_anomaly_enabled(), torch.is_anomaly_check_nan_enabled()),
        lambda pair: torch.autograd.set_detect_anomaly(*pair),
    ),
    "print options": (
        lambda: dict(vars(torch._tensor_str.PRINT_OPTS)),
        lambda options: torch.set_printoptions(**options),
    ),
    "warn always": (torch.is_warn_always_enabled, torch.set_warn_always),
    "flash attention": (cuda.flash_sdp_enabled, cuda.enable_flash_sdp),
    "efficient attention": (cuda.mem_efficient_sdp_enabled, cuda.enable_mem_efficient_sdp),
    "math attention": (cuda.math_sdp_enabled, cuda.enable_math_sdp),
    "cudnn attention": (cuda.cudnn_sdp_enabled, cuda.enable_cudnn_sdp),
    "attention fast path": (mha.get_fastpath_enabled, mha.set_fastpath_enabled),
}


def read_torch_settings() -> dict[str, Any]:
    values = {}
    for name, (read, _) in SETTINGS.items():
        # Once the newer interface to TF32 disagrees with an older one, the older cannot be read.
        with suppress(RuntimeError):
            values[name] = read()
    return values


def apply_torch_settings(values: dict[str, Any]) -> None:
    """Set only the values that differ. Even setting a default can count as mixing TF32 APIs."""
    for name, value in values.items():
        read, write = SETTINGS[name]
        with suppress(RuntimeError):
            if read() == value:
                continue
        write(value)
