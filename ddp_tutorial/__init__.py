"""Helpers for a hands-on course on PyTorch DistributedDataParallel.

Each name is imported on first use. A training script therefore never imports the notebook tools,
and the command line starts without waiting for torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ddp_tutorial.checking.checker import check_script
    from ddp_tutorial.data.images.sources import load_images
    from ddp_tutorial.data.shards.stream import stream_shards
    from ddp_tutorial.data.shards.writing import write_shards
    from ddp_tutorial.errors import UsageError
    from ddp_tutorial.launching.launcher import launch
    from ddp_tutorial.launching.reports import HangError, RankError
    from ddp_tutorial.models import make_model
    from ddp_tutorial.profiling.profiler import profile_script
    from ddp_tutorial.training.evaluation import evaluate
    from ddp_tutorial.training.fitting import fit
    from ddp_tutorial.training.loop import train_epoch
    from ddp_tutorial.world import World, process_group

_MODULES = {
    "HangError": "launching.reports",
    "RankError": "launching.reports",
    "UsageError": "errors",
    "World": "world",
    "check_script": "checking.checker",
    "evaluate": "training.evaluation",
    "fit": "training.fitting",
    "launch": "launching.launcher",
    "load_images": "data.images.sources",
    "make_model": "models",
    "process_group": "world",
    "profile_script": "profiling.profiler",
    "stream_shards": "data.shards.stream",
    "train_epoch": "training.loop",
    "write_shards": "data.shards.writing",
}
__all__ = [
    "HangError",
    "RankError",
    "UsageError",
    "World",
    "check_script",
    "evaluate",
    "fit",
    "launch",
    "load_images",
    "make_model",
    "process_group",
    "profile_script",
    "stream_shards",
    "train_epoch",
    "write_shards",
]


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = import_module(f"{__name__}.{_MODULES[name]}")
    if name in ("launch", "check_script", "profile_script"):
        import_module(f"{__name__}.launching.processes").warm_up()
    return getattr(module, name)


def __dir__() -> list[str]:
    return __all__
