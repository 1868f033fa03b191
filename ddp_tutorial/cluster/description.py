"""The description of a job: its program and its resources, independent of the scheduler."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ddp_tutorial.cluster import values
from ddp_tutorial.cluster.messages import note
from ddp_tutorial.cluster.options import Option, option_words
from ddp_tutorial.cluster.program import Program, read_script
from ddp_tutorial.cluster.settings import INVALID_CHARACTER
from ddp_tutorial.errors import UsageError

STOCK_IMAGE = "pytorch/pytorch:2.14.1-cuda13.0-cudnn9-runtime"


@dataclass(frozen=True)
class Description:
    program: Program
    args: list[str]
    name: str
    procs_per_node: int
    nodes: int = 1
    gpus_per_node: int = 0
    cpu: float | None = None
    memory: int | None = None  # MiB
    port: int | None = None
    env: dict[str, str] = field(default_factory=dict)
    restarts: int = 5
    torchrun: list[Option] = field(default_factory=list)
    # Slurm
    partition: str | None = None
    account: str | None = None
    time: int | None = None  # Seconds
    gpu_type: str | None = None
    sbatch: list[Option] = field(default_factory=list)
    srun: list[Option] = field(default_factory=list)
    container: str | None = None
    setup: list[str] = field(default_factory=list)
    requeue: bool | None = None
    # Kubernetes
    image: str | None = None
    image_pull_secret: list[str] = field(default_factory=list)
    namespace: str | None = None
    label: dict[str, str] = field(default_factory=dict)
    secret_env: dict[str, values.SecretKey] = field(default_factory=dict)
    resource: dict[str, str] = field(default_factory=dict)
    file: list[str] = field(default_factory=list)
    volume: values.Volume | None = None
    no_volume: bool = False
    fs_group: int | None = None
    node_selector: dict[str, str] = field(default_factory=dict)
    tolerations: list[str] = field(default_factory=list)
    runtime: str | None = None

    @property
    def variables(self) -> dict[str, str]:
        """The environment variables that every form sets."""
        threads = max(1, int(self.cpu or 0) // self.procs_per_node)
        return {"OMP_NUM_THREADS": str(threads), **self.env}

    @property
    def is_requeued(self) -> bool:
        # A script that cannot resume would start from scratch after every requeue.
        return self.program.saves_on_signal if self.requeue is None else self.requeue

    def torchrun_arguments(self, target: str) -> list[str]:
        """Return the end of the torchrun command: the user's options, the script and its arguments.

        Without `--`, torchrun would read a script flag such as --log as one of its own options.
        It also substitutes $$ and $local_rank in arguments, so those are escaped.
        """
        words = option_words(self.torchrun)
        words += ["-m", "--"] if self.program.is_module else ["--"]
        for text in (target, *self.args):
            is_rewritten = re.search(r"\$(\$|\{?local_rank)", text)
            words.append(text.replace("$", "$$") if is_rewritten else text)
        return words


def describe(script: str | None, args: list[str], settings: dict[str, Any]) -> Description:
    """Check the settings against each other, and fill in the defaults that depend on others."""
    for number, text in enumerate([script or "", *args]):
        if INVALID_CHARACTER.search(text):
            which = f"The script's argument {number}" if number else "The script's path"
            raise UsageError(f"{which} cannot be written to a job file. Use valid UTF-8.")
    program = find_program(script, settings)
    settings = {key: value for key, value in settings.items() if key not in ("module", "in_image")}
    gpus = settings.get("gpus_per_node", 0)
    ranks = settings.setdefault("procs_per_node", gpus or 1)
    if gpus > 0 and ranks > gpus:
        noun = "GPU" if gpus == 1 else "GPUs"
        raise UsageError(
            f"{ranks} ranks on each node but {gpus} {noun}. "
            f"Use --procs-per-node {gpus}, or --gpus-per-node {ranks}."
        )
    for option in settings.get("torchrun", []):
        if option.is_one_of("--nnodes", "--nproc-per-node", "--standalone", "-m", "--module"):
            raise UsageError(
                f"torchrun's {option.name} would not match the rest of the job. "
                "Use --nodes, --procs-per-node and -m instead."
            )
    if duplicates := settings.get("env", {}).keys() & settings.get("secret_env", {}).keys():
        raise UsageError(f"{min(duplicates)} is in both env and secret_env. Remove one.")
    stem = re.sub(r"[^a-z0-9]+", "-", program.title.lower()).lstrip("0123456789-")
    settings.setdefault("name", stem[:45].rstrip("-") or "train")
    return Description(program, args, **settings)


def find_program(script: str | None, settings: dict[str, Any]) -> Program:
    in_image = settings.get("in_image")
    if script is None:
        if "module" not in settings:
            raise UsageError("There is nothing to run. Give a SCRIPT, or -m MODULE.")
        return Program(settings["module"], is_module=True, in_image=bool(in_image))
    has_own_image = settings.keys() & {"image", "container", "runtime"}
    if in_image is None and has_own_image and script.startswith("/") and not Path(script).exists():
        note(f"{script} is not on this machine, so it is assumed to be in the image.")
        in_image = True
    if not in_image:
        read_script(Path(script))
    return Program(script, in_image=bool(in_image))
