"""Joining the other ranks, and knowing which one this is."""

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

from ddp_tutorial.devices import agree_on_device, device_offer
from ddp_tutorial.errors import UsageError

T = TypeVar("T")
HELD_GROUP: list[object] = []
RAISED_BY_ALL = "raised_by_all_ranks"
LOOPBACK_INTERFACE = "lo0" if sys.platform == "darwin" else "lo"


@dataclass(frozen=True)
class World:
    """This process's place in the job."""

    rank: int
    size: int
    local_rank: int
    device: torch.device

    def print(self, text: object) -> None:
        # One write a line: torchrun's ranks share a terminal, and print() writes twice.
        sys.stdout.write(f"[rank {self.rank}] {text}\n")
        sys.stdout.flush()

    def __str__(self) -> str:
        backend = dist.get_backend() if dist.is_initialized() else "none"
        return (
            f"Host: {socket.gethostname()} | Rank: {self.rank} | Local rank: {self.local_rank} | "
            f"World size: {self.size} | Backend: {backend} | Device: {self.device}"
        )


def single_process(device: str = "auto") -> World:
    """A world of one, with no process group, for code that cannot share its work."""
    if env_int("WORLD_SIZE", 1) > 1:
        raise UsageError(
            "This script trains in one process; more ranks would each repeat its work. "
            "Run it with python, or use 04_multi_gpu.py."
        )
    return World(0, 1, 0, agree_on_device(device_offer(device, 0), 0, lambda offer: [offer]))


@contextmanager
def process_group(
    *, device: str = "auto", backend: str | None = None, timeout: float = 600
) -> Iterator[World]:
    """Join the job that torchrun's variables describe. Without them, be a job of one rank.

    Ranks use NCCL if each has a working GPU of its own, and otherwise gloo on the CPU. A rank that
    waits `timeout` seconds for its peers raises an error.
    """
    if dist.is_initialized():
        raise UsageError("This process is in a process group already. Enter only one at a time.")
    # DDP imports this. If a group exists by then, the module keeps it, so its threads outlive
    # destroy_process_group() and now and then abort the process as it exits.
    import_module("torch.distributed.nn")
    patience = timedelta(seconds=timeout)
    local_rank = env_int("LOCAL_RANK", 0)
    offer = device_offer(device, local_rank)
    store, rank, size = meet_peers(patience)
    chosen = agree_on_device(offer, rank, partial(exchange_offers, store, rank, size))
    backend = backend or ("nccl" if chosen.type == "cuda" else "gloo")
    if backend == "nccl" and chosen.type != "cuda":
        raise UsageError("NCCL needs a GPU for each rank. Leave the backend out, or use gloo.")
    if chosen.type == "cuda":
        torch.cuda.set_device(chosen)
    if backend == "gloo":
        prepare_gloo(size, one_node=env_int("LOCAL_WORLD_SIZE", 1) == size)
    device_id = chosen if backend == "nccl" else None
    dist.init_process_group(
        backend, store=store, rank=rank, world_size=size, timeout=patience, device_id=device_id
    )
    if backend == "gloo":
        hold_group_until_exit()
    try:
        dist.barrier()  # A rank that left at once would break a peer that is still connecting.
        yield World(rank, size, local_rank, chosen)
    except BaseException as error:
        if backend == "nccl" and not hasattr(error, RAISED_BY_ALL):
            # NCCL's orderly shutdown would wait for peers that may never come.
            with suppress(RuntimeError):  # The error to show is the first one.
                dist.distributed_c10d._abort_process_group()
        else:
            dist.destroy_process_group()
        raise
    dist.destroy_process_group()


def raise_on_all_ranks(error: BaseException) -> NoReturn:
    """Raise what every other rank is raising too, so that the group can end in good order."""
    setattr(error, RAISED_BY_ALL, True)
    raise error


def exchange_offers(store: dist.Store, rank: int, size: int, offer: dict) -> list[dict]:
    """Rank 0 gathers and publishes. If each read every offer, 1,000 ranks would read a million."""
    turn = store.add(f"exchanges/{rank}", 1)
    store.set(f"offer/{turn}/{rank}", json.dumps(offer))
    if rank == 0:
        offers = [json.loads(store.get(f"offer/{turn}/{peer}")) for peer in range(size)]
        store.set(f"offers/{turn}", json.dumps(offers))
    return json.loads(store.get(f"offers/{turn}"))


def hold_group_until_exit() -> None:
    """Keep a DDP model from being the group's last owner.

    Freeing such a model waits for gloo's threads while holding the interpreter lock, which one of
    them may need: a rare hang at the very end of a job. Dropped from Python, the group is safe.
    """
    HELD_GROUP[:] = [dist.group.WORLD]
    atexit.unregister(HELD_GROUP.clear)
    atexit.register(HELD_GROUP.clear)


def env_int(name: str, default: int) -> int:
    text = os.environ.get(name, str(default)).strip()
    if not text.isdecimal():
        raise UsageError(f"{name} is {text!r}. Set it to a whole number, or let torchrun set it.")
    return int(text)


def meet_peers(patience: timedelta) -> tuple[dist.Store, int, int]:
    """The key-value store that all ranks share, this process's rank, and the world size."""
    if "RANK" not in os.environ and env_int("WORLD_SIZE", 1) == 1:
        if sys.platform == "win32":  # It has no HashStore.
            return dist.TCPStore("127.0.0.1", 0, is_master=True, use_libuv=False), 0, 1
        return dist.HashStore(), 0, 1
    for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"):
        if not os.environ.get(name):
            raise UsageError(f"{name} is not set. Set it, or start this script with torchrun.")
    rank, size = env_int("RANK", 0), env_int("WORLD_SIZE", 1)
    if rank >= size:
        raise UsageError(f"RANK is {rank} but WORLD_SIZE is {size}. Ranks count from 0.")
    store, _, _ = next(dist.rendezvous("env://", timeout=patience))
    # NCCL posts this alarm outside any prefix. Left by an earlier attempt, it would make the new
    # ranks hang as they exit, or abort after eight minutes.
    store.delete_key("exception_dump")
    return dist.PrefixStore(fresh_prefix(store, rank, size, patience), store), rank, size


def fresh_prefix(store: dist.Store, rank: int, size: int, patience: timedelta) -> str:
    """Agree on a key prefix that no earlier attempt has used.

    torchrun keeps its store when it restarts a job, so without one a rank could read the address
    of a dead peer. Each rank draws a new ticket, which only the living rank 0 can answer.
    """
    if rank > 0:
        prefix = store.get(f"answer/{store.add('tickets', 1)}").decode()
        store.add(f"{prefix}/arrived", 1)
        return prefix
    prefix, answered = uuid.uuid4().hex, 0
    deadline = time.monotonic() + patience.total_seconds()
    while (arrived := 1 + store.add(f"{prefix}/arrived", 0)) < size:
        if time.monotonic() > deadline:
            raise UsageError(f"Only {arrived} of {size} ranks came. See the other nodes' logs.")
        while answered < store.add("tickets", 0):
            answered += 1
            store.set(f"answer/{answered}", prefix)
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
    """Every rank's result of `action`. If any rank raises a UsageError, all raise it."""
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
