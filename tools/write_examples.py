"""Write the example jobs under scripts/. Run it from the root of the checkout."""

from pathlib import Path

from ddp_tutorial.cli import parse_command
from ddp_tutorial.cluster.command import job_file

TWO_NODES = "--config scripts/job.yaml"
DDP = "scripts/templates/train_ddp.py"
RESUMABLE = "scripts/templates/train_resumable.py"
ALL_REDUCE = "scripts/kubernetes/all_reduce.py"
EXAMPLES = {
    "slurm/train_ddp.sbatch": f"slurm {TWO_NODES} {DDP}",
    "slurm/train_resumable.sbatch": f"slurm {TWO_NODES} {RESUMABLE}",
    "kubernetes/train_ddp.yaml": f"k8s-job {TWO_NODES} --volume results {DDP}",
    "kubernetes/train_resumable.yaml": f"k8s-job {TWO_NODES} --volume results {RESUMABLE}",
    "slurm/01_single_gpu.sbatch": "slurm --gpus-per-node 1 --time 10m scripts/01_single_gpu.py",
    "slurm/04_multi_gpu.sbatch": "slurm --gpus-per-node 2 --time 10m scripts/04_multi_gpu.py",
    "slurm/05_multi_node.sbatch": f"slurm {TWO_NODES} scripts/05_multi_node.py",
    "slurm/06_fault_tolerance.sbatch": f"slurm {TWO_NODES} scripts/06_fault_tolerance.py",
    "kubernetes/k8s-pods.yaml": f"k8s-pods {TWO_NODES} --no-volume {ALL_REDUCE}",
    "kubernetes/k8s-job.yaml": f"k8s-job {TWO_NODES} --no-volume {ALL_REDUCE}",
    "kubernetes/pytorchjob.yaml": f"pytorchjob {TWO_NODES} --no-volume {ALL_REDUCE}",
    "kubernetes/trainjob.yaml": f"trainjob {TWO_NODES} --no-volume {ALL_REDUCE}",
}


def examples() -> dict[Path, str]:
    return {
        Path("scripts", name): job_file(parse_command(["job", *arguments.split()]))
        for name, arguments in EXAMPLES.items()
    }


if __name__ == "__main__":
    for path, text in examples().items():
        path.write_text(text, encoding="utf-8")
