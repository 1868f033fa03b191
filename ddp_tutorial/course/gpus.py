"""Find out which GPUs work. Child processes probe them, so the notebook holds no GPU memory."""

import os

import torch

from ddp_tutorial.devices import device_info, probe_gpu
from ddp_tutorial.launching.launcher import launch


def probe_local_gpu() -> dict:
    info = device_info("auto", int(os.environ["LOCAL_RANK"]))
    if "error" in info:
        return info
    return probe_gpu(info) | {"name": torch.cuda.get_device_name(info["index"])}


def probe_all_gpus() -> list[dict]:
    """Return a dict for each visible GPU, with its "name" or an "error" of (cause, fix)."""
    count = torch.cuda.device_count()
    if count == 0:
        return []
    return launch(probe_local_gpu, nprocs=count, timeout=120, quiet=True)


def usable_gpus() -> int:
    """Return the number of GPUs on which an operation succeeds.

    If a GPU does not work, print the cause and the fix, and remove it from CUDA_VISIBLE_DEVICES.
    Otherwise plain PyTorch code, such as the scripts that a lesson starts, would try to use it.
    """
    gpus = probe_all_gpus()
    working = [index for index, gpu in enumerate(gpus) if "error" not in gpu]
    if len(working) == len(gpus):
        return len(gpus)
    for cause, fix in dict.fromkeys(gpu["error"] for gpu in gpus if "error" in gpu):
        print(f"This lesson skips a GPU, because {cause}.\nTo use it: {fix}")
    all_indices = ",".join(map(str, range(len(gpus))))
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", all_indices).split(",")
    os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(visible[index] for index in working)
    return len(working)
