"""What a Slurm job on GPUs gets by default, and how our options give way to the user's."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from ddp_tutorial.cluster.gpus import GPU_CHECK
from support.jobs import directives, render, srun_arguments_and_env

SCRIPT = "train.py"


@pytest.fixture(autouse=True)
def script(own_folder):
    Path(SCRIPT).touch()


@pytest.mark.parametrize(
    "flags, args, cores, is_chosen",
    [
        ("--gpus-per-node 4", "", 16, True),
        ("--gpus-per-node 4 --procs-per-node 1", "", 16, True),
        ("--gpus-per-node 4", "--workers 7", 32, True),
        ("--gpus-per-node 2", "--workers 1 --num_workers=5 --lr 1", 12, True),
        ("--gpus-per-node 4", "--workers 0", 8, True),
        ("--gpus-per-node 2", "--workers auto --max-workers 9", 8, True),
        ("--sbatch=--gres=nvme:9,gpu:a100:2 --procs-per-node 2", "", 8, True),
        ("--sbatch=--gres=gpu:a100", "", 4, True),
        ("--sbatch=-G4 --nodes 2 --procs-per-node 2", "", 8, True),
        ("--gpus-per-node 4 --cpu 6", "--workers 7", 6, False),
        ("--gpus-per-node 4 --sbatch=--cpus-per-task=6", "", 6, False),
        ("--procs-per-node 2 --sbatch=--gres=gpumem:10", "", 2, False),
    ],
)
def test_gpus_get_cores_to_feed_them(cli, flags, args, cores, is_chosen):
    _, text, errors = cli("job", "slurm", *flags.split(), SCRIPT, "--", *args.split())
    assert f"--cpus-per-task={cores}" in directives(text)
    assert (f"asks for {cores} cores" in errors) if is_chosen else not errors
    assert "OMP_NUM_THREADS=1\n" in text  # The spare cores are for the workers.


@pytest.mark.parametrize(
    "theirs, dropped",
    [
        ("--cpus-per-gpu=4", "--cpus-per-task=6"),
        ("--tres-per-task=cpu=4", "--cpus-per-task=6"),
        ("--mem-per-cpu=1G", "--mem=8G"),
        ("--mem-per-gpu=1G", "--mem=8G"),
        ("--gres=gpu:a100:2", "--gpus-per-node=2"),
        ("--gres=nvme:1,gpu:2", "--gpus-per-node=2"),
        ("--gpus-per-task=2", "--gpus-per-node=2"),
        ("--tres-per-task=gres/gpu=2", "--gpus-per-node=2"),
        ("-G 8", "--gpus-per-node=2"),
        ("--no-requeue", "--requeue"),
        ("--gpus=4", None),
        ("--gres=nvme:1", None),
        ("--mem-bind=local", None),
    ],
)
def test_our_options_give_way(cli, theirs, dropped):
    flags = ("--nodes=2", "--gpus-per-node=2", "--cpu=6", "--memory=8G", "--requeue=yes", SCRIPT)
    ours = set(directives(render("slurm", *flags)))
    _, text, errors = cli("job", "slurm", f"--sbatch={theirs}", *flags)
    assert set(directives(text)) == ours - {dropped} | {theirs}
    assert (f"takes the place of {dropped}" in errors) if dropped else not errors
    assert ("SLURM_CPUS_PER_TASK" in text) == (dropped != "--cpus-per-task=6")


def test_the_flight_recorder_dumps_into_the_job_folder_unless_the_user_says_otherwise():
    def recorder(*flags):
        _, variables = srun_arguments_and_env(render("slurm", *flags, SCRIPT))
        names = ("TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_DUMP_ON_TIMEOUT", "TORCH_FR_DUMP_TEMP_FILE")
        return [variables.get(name) for name in names]

    prefix = f"{Path.cwd()}/nccl_trace_1_rank_"
    assert recorder() == [None, None, None]
    assert recorder("--gpus-per-node=1") == ["2000", "1", prefix]
    own = ["--env=TORCH_FR_BUFFER_SIZE=9", "--setup=export TORCH_NCCL_DUMP_ON_TIMEOUT=0"]
    assert recorder("--gpus-per-node=1", *own) == ["9", "0", prefix]
    own = [
        "--env=TORCH_NCCL_TRACE_BUFFER_SIZE=9",
        "--setup=export TORCH_NCCL_DEBUG_INFO_TEMP_FILE=a",
    ]
    assert recorder("--gpus-per-node=1", *own) == [None, "1", "a"]


@pytest.mark.parametrize("is_available, count, found", [(True, 2, 2), (True, 1, 1), (False, 2, 0)])
def test_the_command_starts_only_if_torch_can_use_the_gpus(is_available, count, found):
    """With a driver that is too old, torch counts the GPUs but cannot use them."""
    Path("torch.py").write_text(
        "from types import SimpleNamespace\n__version__ = '2.0'\n"
        f"cuda = SimpleNamespace(is_available=lambda: {is_available}, device_count=lambda: {count})"
    )
    command = [sys.executable, "-c", GPU_CHECK, "2", "echo", "-c", "a  b"]
    env = os.environ | {"NODE_NAME": "", "PYTHONPATH": "."}
    done = subprocess.run(command, capture_output=True, text=True, env=env)
    if found == 2:
        assert (done.returncode, done.stdout) == (0, "-c a  b\n")
    else:
        assert (done.returncode, done.stdout) == (1, "")
        assert done.stderr.startswith(f"{socket.gethostname()}: torch 2.0 sees {found} of 2 GPUs")


def test_the_check_runs_inside_the_container():
    text = render("slurm", "--container=t.sif", "--gpus-per-node=2", SCRIPT)
    words, _ = srun_arguments_and_env(text)
    start = words.index("t.sif") + 1
    assert words[start : start + 5] == ["python3", "-c", GPU_CHECK.strip(), "2", "torchrun"]
    assert "check_gpus" not in render("slurm", SCRIPT)
