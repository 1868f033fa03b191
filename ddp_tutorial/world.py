"""Set up the process group, and tell each process its rank and device."""

import atexit
import json
import os
import socket
import sys
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from importlib import import_module
from typing import Any, NoReturn, TypeVar

import torch
import torch.distributed as dist

from ddp_tutorial.devices import agree_on_device, device_info
from ddp_tutorial.errors import UsageError

T = TypeVar("T")
HELD_GROUP: list[object] = []
RAISED_BY_ALL = "raised_by_all_ranks"
LOOPBACK_INTERFACE = "lo0" if sys.platform == "darwin" else "lo"


@dataclass(frozen=True)
class World:
    """This process's rank, local rank and device, and the world size."""

    rank: int
    size: int
    local_rank: int
    device: torch.device

    def print(self, text: object) -> None:
        """Print one line, labelled with the rank."""
        # print() writes the text and the newline separately, so the ranks' lines could interleave.
        sys.stdout.write(f"[rank {self.rank}] {text}\n")
        sys.stdout.flush()

    def __str__(self) -> str:
        backend = dist.get_backend() if dist.is_initialized() else "none"
        return (
            f"Host: {socket.gethostname()} | Rank: {self.rank} | Local rank: {self.local_rank} | "
            f"World size: {self.size} | Backend: {backend} | Device: {self.device}"
        )


def single_process(device: str = "auto") -> World:
    """Return a `World` of size 1 with no process group. Raise UsageError if WORLD_SIZE > 1."""
    if env_int("WORLD_SIZE", 1) > 1:
        raise UsageError(
            "This script trains in one process; more ranks would only repeat the same work. "
            "Run it with python, or use 04_multi_gpu.py."
        )
    chosen = agree_on_device(device_info(device, 0), 0, all_gather=lambda info: [info])
    return World(rank=0, size=1, local_rank=0, device=chosen)


@contextmanager
def process_group(
    *, device: str = "auto", backend: str | None = None, timeout: float = 600
) -> Iterator[World]:
    """Initialize the default process group, yield a `World`, and destroy the group on exit.

    The rank and world size come from torchrun's environment variables. Without them the world has
    one rank. A rank that waits `timeout` seconds for its peers raises an error.

    The ranks compare their GPUs first, so they all choose the same device type:

    - If every rank has a working GPU of its own, they use CUDA and NCCL. Each rank tests its GPU
      with one operation, once it knows that no other rank will use that GPU.
    - Otherwise `device="auto"` uses the CPU and gloo. If there are GPUs, rank 0 prints why they
      are not used (too few, an old driver, an unsupported model) and how to fix it.
      `device="cuda"` raises UsageError with the same message.

    After an exception, the process can enter a new group. An NCCL group is aborted rather than
    destroyed, unless all ranks raise together, as they do when `fit` stops on a signal. The ranks
    reconnect after torchrun restarts them; docs/troubleshooting.md covers late and replaced nodes.

    With gloo and several ranks on Linux, the process stays under the SCHED_BATCH scheduling policy.
    """
    if dist.is_initialized():
        raise UsageError("A process group is already initialized. Use only one at a time.")
    # DDP imports this module. If a group exists at that point, the module keeps a reference to it.
    # The group's threads then outlive destroy_process_group() and can abort the process at exit.
    import_module("torch.distributed.nn")
    time_limit = timedelta(seconds=timeout)
    local_rank = env_int("LOCAL_RANK", 0)
    info = device_info(device, local_rank)
    store, rank, size = rendezvous(time_limit)
    chosen = agree_on_device(info, rank, partial(all_gather_via_store, store, rank, size))
    backend = backend or ("nccl" if chosen.type == "cuda" else "gloo")
    if backend == "nccl" and chosen.type != "cuda":
        raise UsageError("NCCL needs a GPU for each rank. Leave the backend out, or use gloo.")
    if chosen.type == "cuda":
        torch.cuda.set_device(chosen)
    if backend == "gloo":
        prepare_gloo(size, one_node=env_int("LOCAL_WORLD_SIZE", 1) == size)
    device_id = chosen if backend == "nccl" else None
    dist.init_process_group(
        backend, store=store, rank=rank, world_size=size, timeout=time_limit, device_id=device_id
    )
    if backend == "gloo":
        hold_group_until_exit()
    try:
        dist.barrier()  # A rank that exited now would break a peer that is still connecting.
        yield World(rank, size, local_rank, chosen)
    except BaseException as error:
        if backend == "nccl" and not hasattr(error, RAISED_BY_ALL):
            # destroy_process_group() would wait for peers that may never call it.
            with suppress(RuntimeError):  # Do not hide the original error.
                dist.distributed_c10d._abort_process_group()
        else:
            dist.destroy_process_group()
        raise
    dist.destroy_process_group()


def raise_on_all_ranks(error: BaseException) -> NoReturn:
    """Raise an error that all ranks are raising, so the group is destroyed and not aborted."""
    setattr(error, RAISED_BY_ALL, True)
    raise error


def all_gather_via_store(store: dist.Store, rank: int, size: int, value: dict) -> list[dict]:
    """All-gather a JSON value before the process group exists.

    Rank 0 gathers the values and publishes the list. If every rank read every value, 1,000 ranks
    would make a million reads.
    """
    call = store.add(f"calls/{rank}", 1)
    store.set(f"value/{call}/{rank}", json.dumps(value))
    if rank == 0:
        values = [json.loads(store.get(f"value/{call}/{peer}")) for peer in range(size)]
        store.set(f"gathered/{call}", json.dumps(values))
    return json.loads(store.get(f"gathered/{call}"))


def hold_group_until_exit() -> None:
    """Keep a reference to the process group, so that a DDP model never holds the last one.

    Freeing such a model joins gloo's threads while holding the GIL. If one of those threads needs
    the GIL, the job deadlocks as it ends. Dropping the last reference from Python is safe.
    """
    HELD_GROUP[:] = [dist.group.WORLD]
    atexit.unregister(HELD_GROUP.clear)
    atexit.register(HELD_GROUP.clear)


def env_int(name: str, default: int) -> int:
    text = os.environ.get(name, str(default)).strip()
    if not text.isdecimal():
        raise UsageError(f"{name} is {text!r}. Set it to a whole number, or let torchrun set it.")
    return int(text)


def rendezvous(timeout: timedelta) -> tuple[dist.Store, int, int]:
    """Connect to the store that all ranks share. Return it, the rank and the world size."""
    if "RANK" not in os.environ and env_int("WORLD_SIZE", 1) == 1:
        if sys.platform == "win32":  # Windows builds have no HashStore.
            return dist.TCPStore("127.0.0.1", 0, is_master=True, use_libuv=False), 0, 1
        return dist.HashStore(), 0, 1
    for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"):
        if not os.environ.get(name):
            raise UsageError(f"{name} is not set. Set it, or start this script with torchrun.")
    rank, size = env_int("RANK", 0), env_int("WORLD_SIZE", 1)
    if rank >= size:
        raise UsageError(f"RANK is {rank} but WORLD_SIZE is {size}. Ranks count from 0.")
    store, _, _ = next(dist.rendezvous("env://", timeout=timeout))
    # NCCL sets this key, without a prefix, when a rank fails. If it is left over from before a
    # restart, the new ranks hang at exit or abort after eight minutes.
    store.delete_key("exception_dump")
    return dist.PrefixStore(unique_key_prefix(store, rank, size, timeout), store), rank, size


def unique_key_prefix(store: dist.Store, rank: int, size: int, timeout: timedelta) -> str:
    """Agree on a store key prefix that no earlier attempt has used.

    torchrun reuses its store when it restarts the ranks, so without a prefix a rank could read the
    address of a dead peer. To get the prefix, a rank takes a new request number and waits for the
    reply to that number. Only the current rank 0 can write that reply.
    """
    if rank > 0:
        request = store.add("requests", 1)
        prefix = store.get(f"reply/{request}").decode()
        store.add(f"{prefix}/arrived", 1)
        return prefix
    prefix = uuid.uuid4().hex
    answered = 0
    deadline = time.monotonic() + timeout.total_seconds()
    while (arrived := 1 + store.add(f"{prefix}/arrived", 0)) < size:
        if time.monotonic() > deadline:
            raise UsageError(f"Only {arrived} of {size} ranks joined. See the other nodes' logs.")
        while answered < store.add("requests", 0):
            answered += 1
            store.set(f"reply/{answered}", prefix)
        time.sleep(0.001)
    return prefix


def prepare_gloo(size: int, one_node: bool) -> None:
    if one_node and sys.platform != "win32":
        os.environ.setdefault("GLOO_SOCKET_IFNAME", LOOPBACK_INTERFACE)
    # When ranks fill every core, gloo's threads interrupt each other and an all-reduce stalls for
    # milliseconds. Linux's batch scheduling prevents that; threads started later inherit it.
    if sys.platform == "linux" and size > 1:
        with suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def rank_and_size() -> tuple[int, int]:
    return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)


def from_every_rank(action: Callable[[], T]) -> list[T]:
    """Run `action` on every rank and all-gather the results.

    If it raises UsageError on any rank, all ranks raise that error.
    """
    size = rank_and_size()[1]
    try:
        outcomes: list[Any] = [action()] * size
    except UsageError as error:
        outcomes = [error] * size
    if size > 1:
        dist.all_gather_object(outcomes, outcomes[0])
    for outcome in outcomes:
        if isinstance(outcome, UsageError):
            raise_on_all_ranks(outcome)
    return outcomes


def on_rank_0(action: Callable[[], T]) -> T:
    """Run `action` on rank 0 alone, and give every rank its result or its UsageError."""
    chosen: Callable[[], Any] = action if rank_and_size()[0] == 0 else lambda: None
    return from_every_rank(chosen)[0]
