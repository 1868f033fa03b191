"""Choose between GPUs and the CPU, so that every rank makes the same choice.

Each rank describes itself in a small dict, its "device info". The ranks exchange these as JSON
before the process group exists. The keys are:

    requested   "auto", "cpu" or "cuda"
    host        the host name
    index       the CUDA device index that the rank would use, or None
    gpu         a string that identifies that physical GPU, or None
    error       (cause, fix), present only if the GPU does not work
"""

import socket
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch

from ddp_tutorial.errors import UsageError

CU126_IMAGE = "pytorch/pytorch:2.14.1-cuda12.6-cudnn9-runtime"
CU126_BUILD = (
    "pip install --force-reinstall torch torchvision "
    "--index-url https://download.pytorch.org/whl/cu126"
)


def device_info(requested: str, local_rank: int) -> dict:
    """Describe the device that this rank would use, without creating a CUDA context on it."""
    if requested not in ("auto", "cpu", "cuda"):
        raise UsageError(f"Unknown device {requested!r}. Use auto, cpu or cuda.")
    info = {"requested": requested, "host": socket.gethostname(), "index": None, "gpu": None}
    if requested == "cpu" or torch.cuda.device_count() == 0:
        return info
    try:
        torch.cuda.init()  # Unlike is_available(), this raises an error that gives the reason.
    except RuntimeError as error:
        return info | {"error": explain_cuda_error(error)}
    index = local_rank % torch.cuda.device_count()
    gpu: Any = torch.cuda.get_device_properties(index)
    # The index does not identify a GPU, because a scheduler may show each rank its own GPU as
    # cuda:0. The PCI address is included because some AMD GPUs have no UUID.
    gpu_id = f"{gpu.uuid} {gpu.pci_domain_id}:{gpu.pci_bus_id}:{gpu.pci_device_id}"
    return info | {"index": index, "gpu": gpu_id}


def probe_gpu(info: dict) -> dict:
    """Run one operation on the GPU, because torch also lists GPUs that it cannot use."""
    try:
        torch.cuda.set_device(info["index"])
        torch.ones(1, device=torch.device("cuda", info["index"])).item()
    except RuntimeError as error:
        return info | {"error": explain_cuda_error(error)}
    return info


def explain_cuda_error(error: RuntimeError) -> tuple[str, str]:
    """Return the cause of the error and its fix."""
    reason = str(error).partition("\n")[0]
    build = f"this torch (CUDA {torch.version.cuda})"
    if "driver on your system is too old" in reason:
        fix = f"Update the driver, or if it is 525 or later: {CU126_BUILD}"
        return f"the NVIDIA driver is too old for {build}", fix
    if "no kernel image" in reason and torch.version.cuda:
        gpu = torch.cuda.get_device_properties()
        if (gpu.major, gpu.minor) < (7, 5):
            fix = f"Use the image {CU126_IMAGE}, or: {CU126_BUILD}"
            return f"the {gpu.name} is too old for {build}", fix
        return f"{build} has no kernels for the {gpu.name}", "Install a build for a newer CUDA."
    return f"the GPU cannot be used ({reason})", "Check with nvidia-smi that it works and is free."


def why_not_cuda(infos: list[dict]) -> str | None:
    """Explain why the ranks cannot each have a working GPU. Return None if they can."""
    for info in infos:
        if "error" in info:
            cause, fix = info["error"]
            return f"On {info['host']}, {cause}. {fix}"
    ranks_per_host = Counter(info["host"] for info in infos)
    for host, num_ranks in ranks_per_host.items():
        num_gpus = len({info["gpu"] for info in infos if info["host"] == host} - {None})
        if num_gpus == 0:
            return f"PyTorch sees no GPU on {host}. Use a node that has one, or --device cpu."
        if num_gpus < num_ranks:
            noun = "GPU" if num_gpus == 1 else "GPUs"
            return (
                f"{num_ranks} ranks on {host} but {num_gpus} {noun}. "
                f"Use --nproc-per-node={num_gpus}, or --device cpu."
            )
    return None


def choose_device(infos: list[dict], rank: int) -> torch.device:
    """Given the same `infos`, all ranks choose the same device type or raise the same error."""
    requested = {info["requested"] for info in infos}
    if "cpu" in requested and "cuda" in requested:
        raise UsageError("Some ranks ask for cpu and some for cuda. Give all the same --device.")
    reason = why_not_cuda(infos)
    if reason is None:
        return torch.device("cuda", infos[rank]["index"])
    if "cuda" in requested:
        raise UsageError(reason)
    if rank == 0 and any(info["gpu"] or "error" in info for info in infos):
        print(f"All ranks use the CPU: {reason}", flush=True)
    return torch.device("cpu")


def agree_on_device(
    info: dict, rank: int, all_gather: Callable[[dict], list[dict]]
) -> torch.device:
    """Choose this rank's device. `all_gather` takes this rank's info and returns every rank's."""
    infos = all_gather(info)
    # A probe creates a CUDA context, which holds GPU memory until the process exits. So a rank
    # probes its GPU only once it knows that no other rank will use the same one.
    if why_not_cuda(infos) is None:
        infos = all_gather(probe_gpu(info))
    return choose_device(infos, rank)
