"""The grader of lesson 08's job file. tests/cluster also submits right files to a real Slurm."""

import shutil
from pathlib import Path

import pytest

from ddp_tutorial.course.exercises import check, job_file
from support import SCRIPTS, is_alive
from support.jobs import STATIC_JOB_FILE as STATIC
from support.jobs import TASK_JOB_FILE as TASKS
from support.jobs import gpu_solution, render

C10D = gpu_solution()
SRUN = 'srun --kill-on-bad-exit=1 --cpus-per-task="$SLURM_CPUS_PER_TASK"'
HEAD = '$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)'
SET_UP = """set -euo pipefail
module load cuda
source ~/venv/bin/activate
. /opt/conda/etc/profile.d/conda.sh
conda activate ddp
export PATH=/usr/bin:$PATH
cd "$SLURM_SUBMIT_DIR"
srun nvidia-smi
python --version"""
CHECK_GPUS = """import torch, torch.distributed as dist
print(torch.__version__, torch.version.cuda, dist.is_nccl_available())
assert torch.cuda.is_available() and torch.cuda.device_count() == 2"""
NODE_BY_NODE = C10D.partition("srun")[0] + (
    """for node in $(scontrol show hostnames); do
    srun -N1 -n1 -w $node torchrun --nnodes=2 --nproc-per-node=gpu --rdzv-backend=c10d \\
        --rdzv-endpoint=$head_node train_ddp.py --epochs 3 & steps+=($!)
done
for step in "${steps[@]}"; do wait $step; done
"""
)


def edited(text, old, new):
    assert old in text
    return text.replace(old, new)


RIGHT = {
    "the solution": C10D,
    "static": STATIC,
    "one task per rank": TASKS,
    "one srun per node": NODE_BY_NODE,
    "a site's set-up": edited(C10D, "set -e", SET_UP),
    "a site's options": edited(C10D, "--time=20", "--time=0-0:20 -p gpu --mem 16G --requeue"),
    "a type of GPU": edited(C10D, "--gpus-per-node=2", "--gres=gpu:a100:2"),
    "GPUs for the job": edited(C10D, "--gpus-per-node=2", "-G 4"),
    "a GPU for each task": edited(TASKS, "--gres=gpu:2", "--gpus-per-task=1"),
    "cores for each GPU": edited(TASKS, "--cpus-per-task=4", "--cpus-per-gpu=4"),
    "tasks left to Slurm": edited(C10D, "#SBATCH --ntasks-per-node=1\n", ""),
    "torchrun by its path": edited(C10D, "torchrun", "/opt/venv/bin/torchrun"),
    "a PET variable": edited(C10D, "torchrun --nnodes=2", "env PET_NNODES=2 torchrun"),
    "a port from python": edited(C10D, "$((20000", "$(python -c 'print(23456)') # "),
    "a check of the GPUs": edited(C10D, "set -e", f"set -e\nsrun python -c '{CHECK_GPUS}'"),
    "the script's other flags": edited(C10D, "--epochs 3", "--epochs 3 --batch-size 8 --lr=0.1"),
    "flags for a GPU": edited(
        C10D, "--epochs 3", "--epochs 3 --device cuda --precision bf16 --workers 4 --log-every 9"
    ),
    "an abbreviated flag": edited(C10D, "--epochs 3", "--epoch 3"),
    "an echo under set -e": C10D + "echo done\n",
}
# (a right file, text in it, its replacement, text that the feedback must contain)
WRONG = [
    (C10D, "#!/bin/bash", "\n#!/bin/bash", "no blank line"),
    (C10D, "\n", "\r\n", "line endings"),
    (C10D, "#SBATCH --gpus", "module load cuda\n#SBATCH --gpus", "before the first command"),
    (C10D, "#SBATCH --nodes", "# SBATCH --nodes", "ignores '# SBATCH --nodes=2'"),
    (C10D, "--gpus-per-node", "--gpu-per-node", "Did you mean --gpus-per-node?"),
    (C10D, "--nodes=2", "--nodes = 2", "needs one number"),
    (C10D, "--nodes=2", "--nodes=$NODES", "needs one number"),
    (C10D, "--nodes=2", "nodes=2", "not an option"),
    (C10D, "--nodes=2", "--nodes=2 -J 'open", "No closing quotation"),
    (C10D, "--nodes=2", "--nodes=4", "4 node(s)"),
    (C10D, "--ntasks-per-node=1", "--ntasks=1", "no more nodes than --ntasks"),
    (C10D, "#SBATCH --gpus-per-node=2\n", "", "requests no GPU"),
    (C10D, "--gpus-per-node=2", "--gpus=2", "for the whole job"),
    (C10D, "--gpus-per-node=2", "--gres=gpu:4", "4 GPU(s)"),
    (C10D, "--cpus-per-task=8", "--cpus-per-task=4", "share 4 core(s)"),
    (C10D, "#SBATCH --time=20\n", "", "no --time"),
    (C10D, "--time=20", "--time=00:20", "0.3333 minutes"),
    (C10D, "--time=20", "--time=20m", "no unit"),
    (C10D, "--time=20", "--time=20 --mem=16Gi", "reject that --mem"),
    (C10D, "--ntasks-per-node=1", "--ntasks-per-node=2", "4 copies of torchrun"),
    (C10D, SRUN, "", "one node only"),
    (C10D, '_TASK" \\', '_TASK"', "no command to run"),
    (C10D, "torchrun", "torchrn", "cannot start 'torchrn'"),
    (C10D, "head_node=", "head_node = ", "command not found"),
    (C10D, "set -e", "if true; then", "syntax error"),
    (C10D, "--nnodes=2 ", "", "a model of its own"),
    (C10D, "--nnodes=2", "--nnodes=2 --standalone", "a model of its own"),
    (C10D, "--nnodes=2", "--nnodes=4", "--nnodes=4"),
    (C10D, "--nproc-per-node=2", "--nproc-per-node=4", "--nproc-per-node=4"),
    (C10D, " --nproc-per-node=2", "", "--nproc-per-node=1"),
    (C10D, "--nproc-per-node=2", "--procs-per-node=2", "unrecognized arguments"),
    (C10D, "torchrun", "env CUDA_VISIBLE_DEVICES=0 torchrun", "sees 1 GPU(s)"),
    (C10D, "--rdzv-backend=c10d", "", "node ranks 0 and 1"),
    (C10D, "--rdzv-backend=c10d", "--node-rank=$SLURM_NODEID", "gets [0, 0]"),
    (C10D, '--rdzv-endpoint="$head_node:$port"', "--master-addr=$head_node", "ignores --master"),
    (C10D, HEAD, "localhost", "which is itself"),
    (C10D, HEAD, "$SLURM_JOB_NODELIST", "list of all"),
    (C10D, " | sed -n 1p", "", "list of all"),
    (C10D, HEAD, "node1", "not one of this job's nodes"),
    (C10D, '"$head_node:$port"', "'$head_node:$port'", "single quotes"),
    (C10D, " % 10000", "", "1024 to 65535"),
    (C10D, "train_ddp.py", "train.py", "'train.py'"),
    (C10D, "set -e", "cd /", "folder from which"),
    (C10D, " --epochs 3", "", "does not get --epochs 3"),
    (C10D, "--epochs 3", "--epochs 3 --max-restarts=1", "go before the script"),
    (C10D, "--epochs 3", "--epochs 3 --device cpu", "GPUs would be idle"),
    (C10D, "--epochs 3", "--epochs 3 &", "COMPLETED"),
    (C10D, "--epochs 3", "--epochs 3\nfalse", "a later command fails"),
    (NODE_BY_NODE, " & steps+=($!)", "", "one after the other"),
    (STATIC, "--epochs=3'", "--epochs=3'\necho done", "COMPLETED"),
    (STATIC, "export ADDRESS", "ADDRESS", "would fail"),
    (STATIC, "${nodes[0]}", "${nodes[1]}", "on the other node"),
    (STATIC, "addr $ADDRESS", "addr $(hostname)", "different rendezvous endpoints"),
    (TASKS, "--ntasks-per-node=2", "--ntasks=4", "as [3, 1]"),
    (TASKS, "--ntasks-per-node=2", "--ntasks-per-node=4", "4 tasks on a node"),
    (TASKS, "srun", "srun -n2", "2 processes start"),
    (TASKS, " WORLD_SIZE=$SLURM_NTASKS", "", "rank 0 of 1"),
    (TASKS, "$SLURM_NTASKS", "$SLURM_NNODES", "WORLD_SIZE is '2'"),
    (TASKS, " MASTER_PORT=29517", "", "no MASTER_PORT"),
    (TASKS, "'", '"', "its own SLURM_PROCID"),
    (TASKS, "LOCAL_RANK=$SLURM_LOCALID", "", "the same GPU"),
    (TASKS, "srun", "mpirun", "srun only"),
]


# The cases that run without --slow: one for each way of starting ranks, and for each stage of the
# grader.
QUICK = {
    "the solution",
    "static",
    "one task per rank",
    "no blank line",
    "Did you mean --gpus-per-node?",
    "requests no GPU",
    "0.3333 minutes",
    "one node only",
    "syntax error",
    "which is itself",
    "a later command fails",
    "the same GPU",
}


def case(name, *values):
    return pytest.param(*values, id=name, marks=[] if name in QUICK else [pytest.mark.slow])


def test_the_stub_is_not_yet_solved_and_an_answer_must_be_a_string():
    assert check("gpu_job_file", None).status == "not yet"
    assert "one string" in check("gpu_job_file", [C10D]).message


@pytest.mark.parametrize("text", [case(name, text) for name, text in RIGHT.items()])
def test_a_right_file_passes_without_printing_or_leaving_files(text, capsys, monkeypatch):
    # The notebook may itself run inside a Slurm job, whose variables must not reach the file.
    monkeypatch.setenv("SLURM_NTASKS", "1")
    verdict = check("gpu_job_file", text)
    assert verdict.status == "passed", verdict
    assert capsys.readouterr() == ("", "") and not list(Path().iterdir())


@pytest.mark.parametrize("requeue", ["no", pytest.param("yes", marks=pytest.mark.slow)])
def test_the_file_that_ddp_tutorial_job_generates_passes(requeue):
    shutil.copy(SCRIPTS / "templates/train_ddp.py", ".")
    flags = f"--nodes 2 --gpus-per-node 2 --cpu 8 --time 20m --requeue {requeue}"
    text = render("slurm", *flags.split(), "train_ddp.py", "--", "--epochs", 3)
    verdict = check("gpu_job_file", text)
    assert verdict.status == "passed", verdict


@pytest.mark.parametrize("right, old, new, feedback", [case(row[3], *row) for row in WRONG])
def test_a_mistake_is_explained(right, old, new, feedback, monkeypatch):
    # In these files, the nodes start in one srun or not together at all, so waiting cannot help.
    monkeypatch.setattr(job_file, "PEER_TIMEOUT", 0)
    verdict = check("gpu_job_file", edited(right, old, new))
    assert verdict.status == "wrong" and feedback in verdict.message, verdict


@pytest.mark.slow
def test_a_file_that_never_ends_is_stopped_and_leaves_no_process(monkeypatch):
    monkeypatch.setattr(job_file, "TIMEOUT", 3)
    pids = Path("pids").absolute()
    endless = f"srun bash -c 'echo $$ >> {pids}; exec sleep 999' &\nwhile :; do sleep 1; done"
    verdict = check("gpu_job_file", edited(C10D, "set -e", endless))
    assert verdict.status == "wrong" and "still running" in verdict.message
    assert [is_alive(int(pid)) for pid in pids.read_text().split()] == [False, False]
