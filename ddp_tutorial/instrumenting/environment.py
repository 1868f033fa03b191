"""The environment variables of an instrumented script."""

import os
from pathlib import Path

from ddp_tutorial.instrumenting.scratch import SCRATCH_VARIABLE, Scratch
from ddp_tutorial.instrumenting.trackers import TRACKERS_OFF

SITECUSTOMIZE_FOLDER = Path(__file__).with_name("site")
HOOKS_VARIABLE = "DDP_TUTORIAL_HOOKS"


def protective_variables(scratch: Scratch, hooks_module: str) -> dict[str, object]:
    """Variables that keep libraries' own writes in the scratch folder.

    Each Python that the script starts calls `hooks_module.instrument_new_interpreter(folder)`.
    """
    return {
        **TRACKERS_OFF,
        "MLFLOW_TRACKING_URI": (scratch.temp / "mlruns").as_uri(),
        "GIT_OPTIONAL_LOCKS": 0,  # Otherwise `git status` rewrites the index.
        "HF_HUB_DISABLE_XET": 1,  # Xet downloads in Rust, which would bypass the overlay.
        "MPLBACKEND": "agg",
        "PYTHONPATH": os.pathsep.join(
            filter(None, [str(SITECUSTOMIZE_FOLDER), os.environ.get("PYTHONPATH")])
        ),
        "PYTHONUNBUFFERED": 1,
        "PYTHONDONTWRITEBYTECODE": 1,
        "TMPDIR": scratch.temp,
        "TORCHINDUCTOR_CACHE_DIR": scratch.temp / "inductor",
        "TRITON_CACHE_DIR": scratch.temp / "triton",
        SCRATCH_VARIABLE: scratch.root,
        HOOKS_VARIABLE: hooks_module,
    }


def torchrun_variables(rank: int, nodes: int, nproc_per_node: int, port: int) -> dict[str, object]:
    """What torchrun would give this rank, in a job whose first node is this machine."""
    node, local_rank = divmod(rank, nproc_per_node)
    return {
        **dict.fromkeys(("RANK", "ROLE_RANK"), rank),
        **dict.fromkeys(("WORLD_SIZE", "ROLE_WORLD_SIZE"), nodes * nproc_per_node),
        "LOCAL_RANK": local_rank,
        "LOCAL_WORLD_SIZE": nproc_per_node,
        "GROUP_RANK": node,
        "GROUP_WORLD_SIZE": nodes,
        "ROLE_NAME": "default",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": port,
        "TORCHELASTIC_RESTART_COUNT": 0,
        "TORCHELASTIC_MAX_RESTARTS": 0,
        "TORCHELASTIC_RUN_ID": "ddp-tutorial",
    }
