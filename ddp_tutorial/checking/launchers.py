"""The environment variables and arguments that each launcher would give a process."""

import os
import re

from ddp_tutorial.checking.plan import NODE_RANK, Plan, ScratchDir
from ddp_tutorial.instrumenting.environment import protective_variables, torchrun_variables
from ddp_tutorial.machine import PASSIVE_OPENMP, usable_cores

NODE_VARIABLE = "DDP_TUTORIAL_CHECK_NODE"
PORT = 29500  # Nothing listens on this port, because the ranks rendezvous through a file.
INHERITED_JOB_VARIABLES = re.compile(
    r"(PET|TORCHELASTIC|MASTER|SLURM|OMPI|PMI)_.*|(LOCAL_|GROUP_)?(RANK|WORLD_SIZE)"
    r"|CUDA_VISIBLE_DEVICES"
)
# transformers downloads CUDA kernels from the Hugging Face Hub when it sees a GPU.
HUB_KERNELS_OFF = {"USE_HUB_KERNELS": "NO", "DISABLE_KERNEL_MAPPING": "1"}


def node_address(node: int) -> str:
    """A loopback address that is also the node's hostname, so every lookup leads to loopback."""
    return f"127.0.0.{node + 1}"


def slurm_variables(plan: Plan, rank: int) -> dict[str, object]:
    """The variables of srun with one task per GPU, plus those that batch scripts usually export."""
    node, local_rank = divmod(rank, plan.nproc_per_node)
    gpus = ",".join(map(str, range(plan.gpus_per_node)))
    tasks = f"{plan.nproc_per_node}(x{plan.nodes})" if plan.nodes > 1 else plan.nproc_per_node
    node_lists = "SLURM_NODELIST", "SLURM_JOB_NODELIST", "SLURM_STEP_NODELIST"
    return {
        **dict.fromkeys(("SLURM_NTASKS", "SLURM_NPROCS", "SLURM_STEP_NUM_TASKS"), plan.world_size),
        **dict.fromkeys(("SLURM_NNODES", "SLURM_JOB_NUM_NODES"), plan.nodes),
        **dict.fromkeys(("SLURM_GPUS_ON_NODE", "SLURM_GPUS_PER_NODE"), plan.gpus_per_node),
        **dict.fromkeys(("SLURM_JOB_GPUS", "SLURM_STEP_GPUS", "CUDA_VISIBLE_DEVICES"), gpus),
        **dict.fromkeys(("SLURM_TASKS_PER_NODE", "SLURM_STEP_TASKS_PER_NODE"), tasks),
        **dict.fromkeys(("SLURM_JOB_ID", "SLURM_JOBID"), 0),  # No real job has this number.
        **dict.fromkeys(node_lists, ",".join(map(node_address, range(plan.nodes)))),
        "SLURM_PROCID": rank,
        "SLURM_LOCALID": local_rank,
        "SLURM_NODEID": node,
        "SLURM_NTASKS_PER_NODE": plan.nproc_per_node,
        "SLURM_CPUS_PER_TASK": 1,
        "SLURM_JOB_NAME": "check",
        "SLURM_SUBMIT_DIR": os.getcwd(),
        "SLURM_LAUNCH_NODE_IPADDR": node_address(0),
        "SLURMD_NODENAME": node_address(node),
        "MASTER_ADDR": node_address(0),
        "MASTER_PORT": PORT,
        "WORLD_SIZE": plan.world_size,
    }


def write_scontrol(plan: Plan, scratch: ScratchDir) -> None:
    """Write a mock `scontrol`. Scripts run `scontrol show hostnames` to find the first node."""
    program = scratch.bin / "scontrol"
    names = " ".join(map(node_address, range(plan.nodes)))
    program.write_text(f"#!/bin/sh\nprintf '%s\\n' {names}\n")
    program.chmod(0o755)


def environment_for(plan: Plan, scratch: ScratchDir, process_index: int) -> dict[str, str]:
    variables: dict[str, object] = {
        **PASSIVE_OPENMP,
        **{
            name: value
            for name, value in os.environ.items()
            if not INHERITED_JOB_VARIABLES.fullmatch(name)
        },
        **protective_variables(scratch, "ddp_tutorial.checking.recording.install"),
        **HUB_KERNELS_OFF,
        "OMP_NUM_THREADS": max(1, usable_cores() // plan.world_size),
        "PATH": os.pathsep.join([str(scratch.bin), os.environ.get("PATH", os.defpath)]),
        NODE_VARIABLE: plan.node_of(process_index),
    }
    if plan.launcher == "torchrun":
        variables |= torchrun_variables(process_index, plan.nodes, plan.nproc_per_node, PORT)
    elif plan.launcher == "slurm":
        variables |= slurm_variables(plan, process_index)
    return {name: str(value) for name, value in variables.items()}


def arguments_for(plan: Plan, process_index: int) -> list[str]:
    args = [arg.replace(NODE_RANK, str(plan.node_of(process_index))) for arg in plan.args]
    if plan.launcher != "torchrun":
        return args
    return [arg.replace("${local_rank}", str(process_index % plan.nproc_per_node)) for arg in args]
