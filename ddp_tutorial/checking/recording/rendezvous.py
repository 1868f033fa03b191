"""Forces the ranks to rendezvous through a file, and to communicate with gloo on loopback."""

import inspect
import os
import socket
import sys
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch.distributed import distributed_c10d

from ddp_tutorial.checking.events import ProcessGroupInit
from ddp_tutorial.checking.launchers import PORT, node_address
from ddp_tutorial.checking.recording.recorder import Recorder
from ddp_tutorial.instrumenting.patching import Function, intercept, set_attributes
from ddp_tutorial.world import LOOPBACK_INTERFACE, hold_group_until_exit, prepare_gloo

# In effect there is no timeout. The checker detects hangs itself, and can tell them from a slow
# CPU.
GROUP_TIMEOUT = timedelta(days=1)
GPU_ONLY_ARGUMENTS = ("device_id", "pg_options")


def name_of(group: Any) -> str:
    return str(getattr(group or dist.group.WORLD, "group_name", ""))


def force_local_rendezvous(recorder: Recorder, node: int, on_init: Callable[[], None]) -> None:
    file_store = dist.FileStore

    def shared_store(*args: Any, **kwargs: Any) -> dist.Store:
        store = file_store(str(recorder.scratch.root / "store"), -1)
        store.set_timeout(GROUP_TIMEOUT)
        return store

    # `dist.rendezvous` is a function, which hides the module of the same name.
    rendezvous_module = sys.modules["torch.distributed.rendezvous"]
    set_attributes(rendezvous_module, _create_c10d_store=shared_store, FileStore=shared_store)
    set_attributes(
        dist, TCPStore=shared_store, FileStore=shared_store, is_nccl_available=lambda: True
    )
    set_attributes(socket, gethostname=lambda: node_address(node))

    nccl_backends: dict[str, str] = {}  # By group name: the backend, if it includes NCCL.

    def note_backend(group: Any, backend: str | None) -> None:
        if isinstance(group, dist.ProcessGroup) and "nccl" in (backend or ""):
            nccl_backends[group.group_name] = str(backend)

    @intercept(dist, "get_backend")
    def get_backend(original: Function, group: Any = None) -> Any:
        """Tell the script that it has NCCL. Libraries know better what gloo can do."""
        backend = original(group)
        if recorder.is_user_file(sys._getframe(2).f_code.co_filename):
            return nccl_backends.get(name_of(group), backend)
        return backend

    @intercept(dist, "init_process_group", distributed_c10d)
    def init_process_group(original: Function, *args: Any, **kwargs: Any) -> None:
        arguments = inspect.signature(original).bind(*args, **kwargs).arguments
        rank, world_size = arguments.get("rank", -1), arguments.get("world_size", -1)
        if arguments.get("store") is None:
            # The user's launch script may be what sets these.
            os.environ.setdefault("MASTER_ADDR", node_address(0))
            os.environ.setdefault("MASTER_PORT", str(PORT))
            _, rank, world_size = next(
                dist.rendezvous(arguments.get("init_method") or "env://", rank, world_size)
            )
        on_init()
        recorder.write(ProcessGroupInit(recorder.current_location(), rank, world_size, node))
        os.environ["GLOO_SOCKET_IFNAME"] = LOOPBACK_INTERFACE
        prepare_gloo(world_size, one_node=True)
        store = shared_store()
        # A script may initialize and destroy the process group more than once.
        attempt = store.add(f"joined by {rank}", 1)
        store = dist.PrefixStore(f"attempt {attempt}", store)
        original("gloo", store=store, rank=rank, world_size=world_size, timeout=GROUP_TIMEOUT)
        hold_group_until_exit()
        nccl_backends.clear()
        note_backend(dist.group.WORLD, arguments.get("backend"))
        # Wait for all ranks, because one that exits at once would break a peer that is still
        # connecting.
        store.set(f"connected {rank}", "")
        store.wait([f"connected {peer}" for peer in range(world_size)])

    @intercept(dist, "new_group", distributed_c10d)
    def new_group(original: Function, *args: Any, **kwargs: Any) -> Any:
        arguments = inspect.signature(original).bind(*args, **kwargs).arguments
        kept = {name: value for name, value in arguments.items() if name not in GPU_ONLY_ARGUMENTS}
        group = original(**{**kept, "backend": "gloo", "timeout": GROUP_TIMEOUT})
        note_backend(group, arguments.get("backend") or nccl_backends.get(name_of(None)))
        return group
