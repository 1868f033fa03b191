"""Job files for a reader who has downloaded a script into an empty folder."""

import argparse
import io
import os
import re
import shlex
import shutil
import tempfile
from contextlib import redirect_stderr
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from ddp_tutorial.cluster.command import add_job_arguments, job_file, parse_with_script_args

VOLUME = "results"
# Each form's scheduler, and the end of its file's name.
FORMS = {
    "slurm": ("Slurm", ".sbatch"),
    "k8s-job": ("Kubernetes", ".yaml"),
    "trainjob": ("Kubeflow Trainer", "-trainjob.yaml"),
    "pytorchjob": ("Kubeflow's PyTorchJob", "-pytorchjob.yaml"),
}
SINGLE_PROCESS = "train_single.py"
REQUIRED_ARGUMENTS = {
    "finetune_lm.py": "--model HuggingFaceTB/SmolLM2-135M-Instruct --data chats.jsonl"
}
SCRIPT_IN_COURSE = re.compile(r"\bscripts/(?:\w+/)?(\w+\.py)\b")


class JobFile(NamedTuple):
    scheduler: str
    rel_path: PurePosixPath
    command: str  # The command that writes it.
    text: str


def template_job_files(template: Path) -> list[JobFile]:
    """Run `ddp-tutorial job` for each scheduler, in a folder that holds only the template."""
    parser = argparse.ArgumentParser()
    add_job_arguments(parser)
    jobs, previous_folder = [], Path.cwd()
    # The command's notes would read as warnings about the book.
    with tempfile.TemporaryDirectory() as folder, redirect_stderr(io.StringIO()):
        shutil.copy(template, folder)
        os.chdir(folder)
        try:
            for form, (scheduler, ending) in FORMS.items():
                words = job_arguments(form, template.name)
                text = job_file(parse_with_script_args(parser, words))
                rel_path = PurePosixPath("jobs", template.stem + ending)
                command = f"ddp-tutorial job {shlex.join(words)} > {rel_path.name}"
                jobs.append(JobFile(scheduler, rel_path, command, text))
        finally:
            os.chdir(previous_folder)
    return jobs


def job_arguments(form: str, script: str) -> list[str]:
    size = "--gpus-per-node 1" if script == SINGLE_PROCESS else "--nodes 2 --gpus-per-node 2"
    extra = "--time 1:30:00" if form == "slurm" else f"--volume {VOLUME}"
    words = [form, *size.split(), "--memory", "16G", *extra.split(), script]
    if script in REQUIRED_ARGUMENTS:
        words += ["--", *REQUIRED_ARGUMENTS[script].split()]
    return words


def beside_its_script(batch_script: str) -> str:
    """Make one of the course's batch scripts run its script from the working directory."""
    return SCRIPT_IN_COURSE.sub(r"\1", batch_script)
