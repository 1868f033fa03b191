"""`ddp-tutorial doctor`: check whether this machine can run the course, and suggest fixes."""

import errno
import importlib.metadata
import ipaddress
import os
import platform
import re
import shutil
import socket
import sys
import time
from collections.abc import Iterator
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path
from threading import Thread

from ddp_tutorial.machine import usable_cores, usable_memory

GIB = 2**30
SHARED_MEMORY = Path("/dev/shm")
USE_WSL = "Run `wsl --install` to get WSL 2, and install the course there."
NO_P2P = "The GPUs may be unable to reach each other directly: set NCCL_P2P_DISABLE=1."
CPU_INSTEAD = "Or use the CPU: set CUDA_VISIBLE_DEVICES to an empty string."
NCCL_FIXES = {  # The keys are patterns to find in NCCL's error message.
    "shared memory|/dev/shm": "Enlarge /dev/shm, as with `docker run --shm-size=2g`.",
    "Duplicate GPU|same GPU": "Give each rank a whole GPU, and not a MIG slice of one.",
    "out of memory": "Free the GPUs: nvidia-smi shows which processes use them.",
    "driver version is insufficient": "Update the NVIDIA driver.",
    "peer access|invalid device ordinal|had not finished|timeout": NO_P2P,
}


@dataclass(frozen=True)
class Finding:
    topic: str
    message: str
    fix: str = ""
    fatal: bool = False

    def __str__(self) -> str:
        if self.fatal:
            mark = "FAIL"
        elif self.fix:
            mark = "note"
        else:
            mark = "ok"
        text = f"{mark:<5}{self.topic:<12}{self.message}"
        if self.fix:
            text += f"\n{'':17}Fix: {self.fix}"
        return text


def versions() -> Iterator[Finding]:
    yield Finding("python", f"{platform.python_version()} on {platform.platform(terse=True)}")
    if sys.platform == "win32":
        message = "Windows lacks fork() and the signals that lessons 04 to 12 need"
        yield Finding("system", message, USE_WSL, fatal=True)
    for name in ("torch", "torchvision", "webdataset", "jupyterlab"):
        try:
            version = importlib.metadata.version(name)
        except importlib.metadata.PackageNotFoundError:
            yield Finding(name, "not installed", f"pip install {name}", fatal=name == "torch")
            continue
        if name == "torch" and tuple(map(int, version.split(".")[:2])) < (2, 11):
            yield Finding(name, f"{version} is too old", "pip install 'torch>=2.11'", fatal=True)
        else:
            yield Finding(name, version)


def resources() -> Iterator[Finding]:
    cores, memory = usable_cores(), usable_memory() / GIB
    few_cores_fix = "The lessons will run, but two ranks will not be faster than one. Ask for 2."
    yield Finding("cores", f"{cores} usable", few_cores_fix if cores < 2 else "")
    low_memory_fix = "The lessons need about 4 GiB. Ask for more, and shut down other kernels."
    yield Finding("memory", f"{memory:.1f} GiB usable", low_memory_fix if memory < 3.8 else "")
    if sys.platform == "linux":
        free = shutil.disk_usage(SHARED_MEMORY).free / GIB if SHARED_MEMORY.is_dir() else 0
        small_shm_fix = (
            "DataLoader workers and NCCL need more. Use `docker run --shm-size=2g`, "
            "or on Kubernetes mount an emptyDir with `medium: Memory` there."
        )
        yield Finding("/dev/shm", f"{free:.2f} GiB free", small_shm_fix if free < 0.5 else "")


def gpus() -> Iterator[Finding]:
    from ddp_tutorial.course.gpus import probe_all_gpus

    probed = probe_all_gpus()
    working = [gpu["name"] for gpu in probed if "error" not in gpu]
    if not probed:
        yield why_no_gpu()
    if working:
        yield Finding("GPUs", ", ".join(working))
    for cause, fix in dict.fromkeys(gpu["error"] for gpu in probed if "error" in gpu):
        yield Finding("GPUs", f"{cause}; the lessons will not use it", fix)
    if len(probed) >= 2 and not any("error" in gpu for gpu in probed[:2]):
        yield two_ranks_over_nccl()


def why_no_gpu() -> Finding:
    import torch

    if not shutil.which("nvidia-smi"):
        return Finding("GPUs", "none: ranks will use the CPU, which is all that the lessons need")
    if not torch.backends.cuda.is_built():
        fix = "To use a GPU: pip install --force-reinstall torch torchvision"
        return Finding("GPUs", "an NVIDIA driver is installed, but this torch is a CPU build", fix)
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        message = f"torch sees none, and CUDA_VISIBLE_DEVICES is {visible!r}"
        return Finding("GPUs", message, "To use a GPU, unset it, or ask your scheduler for one.")
    fix = "Check that nvidia-smi lists one. A container needs `docker run --gpus all`."
    return Finding("GPUs", "an NVIDIA driver is installed, but torch sees no GPU", fix)


def backends() -> Iterator[Finding]:
    import torch.distributed as dist

    if dist.is_available() and dist.is_gloo_available():
        yield Finding("backends", "gloo, nccl" if dist.is_nccl_available() else "gloo")
    else:
        fix = "Install torch from PyPI or conda-forge."
        yield Finding("backends", "this build of torch has no gloo", fix, fatal=True)


def host_name() -> Iterator[Finding]:
    name = socket.gethostname()
    answer: Future[str] = Future()

    def resolve() -> None:
        try:
            *_, socket_address = socket.getaddrinfo(name, None)[0]
            answer.set_result(str(socket_address[0]))
        except (OSError, UnicodeError):
            answer.set_result("")

    lookup = Thread(target=resolve, daemon=True)  # getaddrinfo() has no timeout.
    lookup.start()
    lookup.join(timeout=5)
    address = answer.result() if answer.done() else ""
    if not address:
        fix = f"Give torchrun --local-addr=127.0.0.1, or add `127.0.0.1 {name}` to /etc/hosts."
        yield Finding("host name", f"{name} does not resolve; the lessons do not need it to", fix)
    elif ipaddress.ip_address(address.partition("%")[0]).is_loopback:
        fix = "Only for jobs on several machines: set GLOO_SOCKET_IFNAME and --local-addr."
        yield Finding("host name", f"{name} is {address}, which other machines cannot reach", fix)
    else:
        yield Finding("host name", f"{name} is {address}")


def sum_over_ranks(device: str) -> tuple[float, str]:
    import torch
    import torch.distributed as dist

    from ddp_tutorial.world import process_group

    with process_group(device=device, timeout=60) as world:
        number = torch.tensor([world.rank + 1.0], device=world.device)
        dist.all_reduce(number)
        return number.item(), dist.get_backend()


def all_reduce_on(device: str, fix_if_wrong: str) -> Finding:
    from ddp_tutorial.launching.launcher import launch

    start = time.monotonic()
    (first, backend), (second, _) = launch(sum_over_ranks, device, timeout=90)
    if first != 3 or second != 3:
        message = f"2 ranks computed 1 + 2 = {first} and {second} over {backend}"
        return Finding("all-reduce", message, fix_if_wrong, fatal=True)
    seconds = time.monotonic() - start
    return Finding("all-reduce", f"2 ranks computed 1 + 2 = 3 over {backend}, in {seconds:.1f} s")


def two_ranks() -> Iterator[Finding]:
    yield all_reduce_on("cpu", "Reinstall torch.")


def two_ranks_over_nccl() -> Finding:
    from ddp_tutorial.launching.reports import LaunchError

    try:
        return all_reduce_on("cuda", NO_P2P)
    except LaunchError as error:
        reason = summarise(error)
    known = (fix for pattern, fix in NCCL_FIXES.items() if re.search(pattern, reason))
    fix = next(known, "Run again with NCCL_DEBUG=WARN, and read the first warning.")
    return Finding("all-reduce", f"NCCL failed: {reason}", f"{fix} {CPU_INSTEAD}", fatal=True)


def summarise(error: Exception) -> str:
    """Summarise an error in one line. NCCL puts the cause at the end, after "Last error:"."""
    text = getattr(error, "summary", "") or str(error).partition("\n\n")[0]
    reason = text.rpartition("Last error:")[2].strip() or text
    return " ".join(reason.split()) or type(error).__name__


def loopback_error() -> OSError | None:
    """Try a TCP connection over loopback. Return the error, or None if it works."""
    try:
        with socket.create_server(("127.0.0.1", 0)) as server:
            socket.create_connection(server.getsockname(), timeout=5).close()
    except OSError as error:
        return error
    return None


def fix_for(error: Exception) -> str:
    """Suggest a fix for an exception raised by one of the checks."""
    if sys.platform == "win32":
        return USE_WSL
    if isinstance(error, ImportError):
        return "A package is missing or broken. Install ddp-tutorial in a new environment."
    if not (blocked := loopback_error()):
        return "Search for this error in docs/troubleshooting.md."
    if blocked.errno in (errno.ENETUNREACH, errno.EADDRNOTAVAIL):
        return "The loopback interface is down. Run `ip link set lo up`."
    return f"A plain connection to 127.0.0.1 fails too ({blocked}). Allow it in the firewall."


def examine_machine() -> bool:
    """Run the checks of `ddp-tutorial doctor`. Return True if the lessons can run.

    It probes each GPU, and runs an all-reduce over gloo and, given two GPUs, over NCCL.
    """
    healthy = True
    for examine in (versions, resources, backends, host_name, two_ranks, gpus):
        try:
            findings = list(examine())
        except Exception as error:
            topic = examine.__name__.replace("_", " ")
            findings = [Finding(topic, summarise(error), fix_for(error), fatal=True)]
        for finding in findings:
            print(finding, flush=True)
            if finding.fatal:
                healthy = False
    print("This machine can run the course." if healthy else "Fix what failed, then try again.")
    return healthy
