"""What every form adds to a job on GPUs: cores to feed them, a check, and the flight recorder."""

import re
from typing import NamedTuple

from ddp_tutorial.cluster.description import Description
from ddp_tutorial.cluster.messages import note

CORES_PER_GPU = 4  # One for the rank, and three for its DataLoader workers.
MIN_CORES_PER_GPU = 2  # NCCL has a busy thread of its own.
WORKERS_FLAG = re.compile(r"--(?:dataloader[-_])?(?:num[-_])?workers[= ]([0-9]{1,4})(?!\S)")

# Run as `python3 -c GPU_CHECK COUNT COMMAND...`. It asks torch and not nvidia-smi, so that it also
# catches a CPU-only torch and a driver that is too old.
GPU_CHECK = """\
import os, socket, sys, torch
found = torch.cuda.device_count() if torch.cuda.is_available() else 0
if found < int(sys.argv[1]):
    node = os.environ.get("NODE_NAME") or socket.gethostname()
    sys.exit(f"{node}: torch {torch.__version__} sees {found} of {sys.argv[1]} GPUs. "
             "Check nvidia-smi on that node, and that this torch is built for its driver.")
os.execvp(sys.argv[2], sys.argv[2:])
"""


class RecorderVariable(NamedTuple):
    name: str
    value: str
    older_name: str | None = None  # torch still reads it, but prefers `name`.


def choose_cores(job: Description) -> int:
    """Return the cores per node for a job that has GPUs and no `cpu`, and say what was chosen."""
    if workers := WORKERS_FLAG.findall(" ".join(job.args)):
        per_rank = 1 + int(workers[-1])
        cores = max(per_rank * job.procs_per_node, MIN_CORES_PER_GPU * job.gpus_per_node)
        reason = f"enough for each rank and its {workers[-1]} DataLoader workers"
    else:
        cores = CORES_PER_GPU * job.gpus_per_node
        reason = f"{CORES_PER_GPU} for each GPU"
    note(f"the job asks for {cores} cores per node, {reason}. To change that, give --cpu.")
    return cores


def flight_recorder(job: Description, prefix: str) -> list[RecorderVariable]:
    """The variables that make each rank write `prefix` + RANK when an NCCL collective times out.

    Those that the job sets itself are left out. torch does not create the prefix's folder.
    """
    variables = [
        RecorderVariable("TORCH_FR_BUFFER_SIZE", "2000", "TORCH_NCCL_TRACE_BUFFER_SIZE"),
        RecorderVariable("TORCH_FR_DUMP_TEMP_FILE", prefix, "TORCH_NCCL_DEBUG_INFO_TEMP_FILE"),
        RecorderVariable("TORCH_NCCL_DUMP_ON_TIMEOUT", "1"),
    ]
    own = job.env.keys() | job.secret_env.keys()
    return [item for item in variables if item.name not in own and item.older_name not in own]
