"""`ddp-tutorial doctor` under torchrun: each rank's host and network, and all-reduce speed."""

import math
import os
import re
import socket
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import psutil
import torch
import torch.distributed as dist

from ddp_tutorial.world import World, from_every_rank, process_group

LARGE_NUMEL = 4 * 2**20  # 16 MiB of floats, about the size of one DDP gradient bucket.


def interface_in_use() -> str:
    """Find the network interface that gloo chose, from this rank's open connections."""
    store_port = int(os.environ.get("MASTER_PORT", 0))
    addresses = {
        connection.laddr.ip.removeprefix("::ffff:")
        for connection in psutil.Process().net_connections("tcp")
        if connection.raddr and store_port not in (connection.laddr.port, connection.raddr.port)
    }
    names = {}
    for name, entries in psutil.net_if_addrs().items():
        for entry in entries:
            names[entry.address] = name
    in_use = [f"{names.get(address, '?')} ({address})" for address in sorted(addresses)]
    return ", ".join(in_use) or "none"


@contextmanager
def nccl_log() -> Iterator[Path]:
    """Send NCCL's log to a file. It stays empty if the user has turned that log on themselves."""
    with tempfile.NamedTemporaryFile(prefix="nccl-") as file:
        log = Path(file.name)
        level = os.environ.get("NCCL_DEBUG", "").upper()
        if level in ("INFO", "TRACE") or "NCCL_DEBUG_FILE" in os.environ:
            yield log
            return
        variables = {
            "NCCL_DEBUG": "INFO",
            "NCCL_DEBUG_SUBSYS": "INIT",
            "NCCL_DEBUG_FILE": file.name,
        }
        try:
            with patch.dict(os.environ, variables):
                yield log
        finally:
            lines = log.read_text(errors="replace").splitlines(keepends=True)
            sys.stderr.writelines(line for line in lines if "NCCL WARN" in line)


def nccl_network(log: str) -> str:
    """Read NCCL's transport from its log. InfiniBand traffic does not use TCP connections."""
    if not (network := re.search(r"NCCL INFO Using network (.+)", log)):
        return "see NCCL's log"
    offered = re.search(rf"NET/{re.escape(network[1])} : Using(.*)", log)
    adapters = re.findall(r"\[\d+\]([\w.-]+):", offered[1]) if offered else []
    return f"{network[1]} ({', '.join(adapters)})" if adapters else network[1]


def all_reduce_seconds(world: World, floats: int, repeats: int) -> float:
    """Return the slowest rank's median time, or NaN if any rank got a wrong sum."""
    expected_sum = world.size * (world.size + 1) / 2
    times = []
    sums_are_correct = True
    for _ in range(1 + repeats):
        tensor = torch.full((floats,), world.rank + 1.0, device=world.device)
        dist.barrier()
        start = time.perf_counter()
        dist.all_reduce(tensor)
        tensor[0].item()  # Synchronize with the GPU before reading the clock.
        times.append(time.perf_counter() - start)
        if (tensor != expected_sum).any():
            sums_are_correct = False
    # The first all-reduce is a warm-up.
    median = statistics.median(times[1:]) if sums_are_correct else math.nan
    medians = from_every_rank(lambda: median)
    return math.nan if any(map(math.isnan, medians)) else max(medians)


def examine_job() -> bool:
    """Print a table of the ranks and time an all-reduce. Return whether its sums were correct."""
    with nccl_log() as log, process_group(timeout=120) as world:
        latency = all_reduce_seconds(world, 1, repeats=20)
        large_seconds = all_reduce_seconds(world, LARGE_NUMEL, repeats=5)
        location = (world.rank, socket.gethostname(), world.local_rank, world.device)
        if dist.get_backend() == "nccl":
            interface = nccl_network(log.read_text(errors="replace"))
        else:
            interface = interface_in_use()
        rows = from_every_rank(lambda: (*map(str, location), interface, torch.__version__))
        table = [("rank", "host", "local rank", "device", "interface", "torch"), *rows]
        widths = [max(map(len, column)) for column in zip(*table)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in table]
        healthy = not math.isnan(latency) and not math.isnan(large_seconds)
        if healthy:
            lines.append(
                f"All-reduce over {dist.get_backend()}: latency {latency * 1e3:.2f} ms, "
                f"bandwidth {4 * LARGE_NUMEL / large_seconds / 1e9:.2f} GB/s of tensor at 16 MiB."
            )
        else:
            lines.append("FAIL An all-reduce gave a wrong sum. Fix: try NCCL_P2P_DISABLE=1.")
        torch_versions = {row[-1] for row in rows}
        if len(torch_versions) > 1:
            lines.append("note The nodes' versions of torch differ. Fix: install the same on all.")
        if world.rank == 0:
            print("\n".join(lines), flush=True)
        return healthy
