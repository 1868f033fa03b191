"""Helpers shared by the tests of job files."""

import json
import re
import runpy
import subprocess
from pathlib import Path

import nbformat

from ddp_tutorial.cli import parse_command
from ddp_tutorial.cluster.command import job_file
from ddp_tutorial.course.run import execute
from support import ROOT

SITE_SETTINGS = ROOT / "tests/jobs/site.yaml"
# Arguments that a shell, YAML, sbatch, Kubernetes or torchrun might rewrite.
TRICKY_ARGS = [
    *("--", "--log", "a", "--max", "3", "--run", "b", "", " two  words ", "no", "y", "1e3", "0o7"),
    *("it's", '"q"', "$(touch pwned)", "`touch pwned`", "$HOME", "$(HOSTNAME)", "$$", "$$$(RANK)"),
    *(
        "${local_rank}",
        "a\nb\n",
        "c\r\nd",
        "\n#SBATCH --nodes=9",
        "\n---\n",
        "\\n\\",
        "~",
        "*",
        "%j",
    ),
    *("a: b # c", "é\u2028😀", "{x,y}", "\ttab", "null"),
]
VARIABLES = {f"V{n}": text for n, text in enumerate(TRICKY_ARGS)}
VARIABLE_FLAGS = [f"--env={name}={text}" for name, text in VARIABLES.items()]
ECHO = """
import json, os, sys
variables = {k: v for k, v in os.environ.items() if k[0] == "V" and k[1:].isdigit()}
sys.stdout.write("ECHO " + json.dumps([sys.argv[1:], variables]) + "\\n")
sys.stdout.write(f"Rank {os.environ['RANK']} of {os.environ['WORLD_SIZE']}\\n")
"""
# Slows training down until a file named hurry appears, so that a test can act during the run.
SLOW_DOWN = """

import os, time
from torch.optim.optimizer import register_optimizer_step_post_hook
register_optimizer_step_post_hook(lambda *_: os.path.exists("hurry") or time.sleep(0.3))

if __name__ == "__main__":"""
MOCK_SLURM = """
scontrol() { echo head; }
srun() { printf '%s\\0' "$@" >words; env -0 >variables; }
SLURM_JOB_ID=1 SLURM_CPUS_PER_TASK=1
"""


def render(*words):
    return job_file(parse_command(["job", *map(str, words)]))


def directives(text):
    """The directives that sbatch would read. It stops at the first command."""
    head = re.match(r"(#.*\n)*", text)[0]
    assert head.count("#SBATCH") == text.count("#SBATCH")
    return re.findall(r"(?m)^#SBATCH (.*)", head)


def srun_arguments_and_env(text):
    shell("bash", input=MOCK_SLURM + text)
    variables = dict(
        entry.split("=", 1) for entry in Path("variables").read_text().split("\0")[:-1]
    )
    return Path("words").read_text().split("\0")[:-1], variables


def write_files(folder, contents):
    for name, content in contents.items():
        path = Path(folder, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())


def echo_job(form, *flags):
    script = Path("mon écho $$.py")
    script.write_text(ECHO)
    return render(form, *flags, *VARIABLE_FLAGS, script, "--", *TRICKY_ARGS)


def assert_echoed(output, ranks):
    echoes = [json.loads(text) for text in re.findall("ECHO (.*)", output)]
    assert echoes == [[TRICKY_ARGS, VARIABLES]] * ranks, output
    expected = [(str(rank), str(ranks)) for rank in range(ranks)]
    assert sorted(re.findall(r"Rank (\d) of (\d)", output)) == expected, output
    assert not Path("pwned").exists()


def slow_script_06():
    source = (ROOT / "scripts/06_fault_tolerance.py").read_text()
    assert '\nif __name__ == "__main__":' in source
    Path("slow.py").write_text(source.replace('\nif __name__ == "__main__":', SLOW_DOWN))
    return "slow.py"


def shell(*words, **options):
    done = subprocess.run(list(map(str, words)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr + done.stdout
    return done.stdout


def execute_lesson(name, **answers):
    """Execute a lesson with these exercises filled in, and return its printed output."""
    notebook = nbformat.read(ROOT / "notebooks" / name, as_version=4)
    for exercise, answer in answers.items():
        (stub,) = [cell for cell in notebook.cells if f"{exercise} = None" in cell.source]
        stub.source = f"{exercise} = {answer!r}"
    assert (problem := execute(notebook, Path.cwd())) is None, problem
    return "".join(o.get("text", "") for cell in notebook.cells for o in cell.get("outputs", []))


def gpu_solution():
    return runpy.run_path(ROOT / "notebooks/solutions/gpu_job_file.py")["gpu_job_file"]


# Other correct answers to lesson 08's `gpu_job_file`.
STATIC_JOB_FILE = r"""#!/usr/bin/env bash
# Short options, spaces, and an IP address instead of a host name.
#SBATCH -J mine -N 2 -n2  # One task on each.
#SBATCH --gres gpu:2
#SBATCH -c 8

#SBATCH -t 00:20:00
nodes=($(scontrol show hostnames))
export ADDRESS=$(srun --nodes=1 --ntasks=1 -w "${nodes[0]}" hostname --ip-address)
srun -l bash -c 'python -m torch.distributed.run --nnodes $SLURM_NNODES --node_rank $SLURM_NODEID \
    --nproc_per_node $SLURM_GPUS_ON_NODE --master_addr $ADDRESS ./train_ddp.py --epochs=3'
"""
TASK_JOB_FILE = r"""#!/bin/bash
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=2
#SBATCH --gres=gpu:2
#SBATCH --cpus-per-task=4
#SBATCH --time=20:00
export MASTER_ADDR=$(hostname) MASTER_PORT=29517 WORLD_SIZE=$SLURM_NTASKS
srun bash -c 'RANK=$SLURM_PROCID LOCAL_RANK=$SLURM_LOCALID exec python -u train_ddp.py --epochs 3'
"""
