"""The cores and memory that this process may use, given its affinity mask and cgroup limits."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

# OpenMP's idle threads spin by default. When other learners use the same cores, that makes a small
# model train tens of times more slowly.
PASSIVE_OPENMP = {"OMP_WAIT_POLICY": "PASSIVE"}
CGROUPS = Path("/sys/fs/cgroup")
MEMBERSHIP = Path("/proc/self/cgroup")


def cgroup_folders(controller: str) -> Iterator[Path]:
    """Yield this process's cgroup (v1 or v2) and its ancestors. Any of them can set a limit."""
    with suppress(OSError):
        for line in MEMBERSHIP.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                group = Path(path.lstrip("/"))
                yield from (CGROUPS / controllers / part for part in (group, *group.parents))


def usable_cores() -> int:
    """Count the cores that the affinity mask (Slurm) and the CPU quota (containers) allow."""
    if hasattr(os, "sched_getaffinity"):
        limits = [len(os.sched_getaffinity(0))]
    else:
        limits = [os.cpu_count() or 1]
    for folder in cgroup_folders("cpu"):
        for files in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with suppress(OSError, ValueError):  # The file is missing, or the quota is "max".
                fields = " ".join((folder / name).read_text() for name in files).split()
                quota, period = map(int, fields)
                if quota > 0:
                    limits.append(math.ceil(quota / period))
    return min(limits)


def usable_memory() -> int:
    """Return the machine's memory in bytes, or the cgroup's limit if that is lower."""
    import psutil

    limits = [psutil.virtual_memory().total]
    for folder in cgroup_folders("memory"):
        for name in ("memory.max", "memory.limit_in_bytes"):
            with suppress(OSError, ValueError):
                limits.append(int((folder / name).read_text()))
    return min(limits)
