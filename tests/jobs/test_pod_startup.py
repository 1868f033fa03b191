"""What every Kubernetes form does before the script starts: the volume, and the GPUs."""

import sys
from pathlib import Path

import pytest

from ddp_tutorial.cluster.description import STOCK_IMAGE
from ddp_tutorial.cluster.gpus import GPU_CHECK
from ddp_tutorial.cluster.rehearsal import containers_in, parts_with
from ddp_tutorial.cluster.settings import KUBERNETES
from support import ROOT
from support.jobs import render, shell


@pytest.fixture(autouse=True)
def script(own_folder):
    Path("train.py").write_text("import lightning  # It saves, though no line here says so.\n")


@pytest.mark.parametrize("form", KUBERNETES)
def test_a_job_with_no_volume_is_refused_unless_it_says_so(form, cli):
    code, out, errors = cli("job", form, "train.py")
    assert (code, out, errors.count("\n")) == (2, "", 1)
    assert "--volume NAME" in errors and "--no-volume" in errors
    Path("job.yaml").write_text("no_volume: true")
    assert render(form, "--config", "job.yaml", "train.py") == render(
        form, "--no-volume", "train.py"
    )
    assert "claimName: v" in render(form, "--config", "job.yaml", "--volume", "v", "train.py")
    Path("job.yaml").write_text("volume: v")
    assert "claimName" not in render(form, "--config", "job.yaml", "--no-volume", "train.py")
    assert cli("job", form, "--volume", "v", "--no-volume", "train.py")[0] == 2
    assert cli("job", form, "-m", "ddp_tutorial", "--", "doctor")[0] == 0


@pytest.mark.skipif(sys.platform == "win32", reason="needs sh")
@pytest.mark.parametrize("form", KUBERNETES)
def test_the_script_starts_on_the_volume(form):
    text = render(form, "--volume", "results:/mnt/results", "train.py")
    (container,) = containers_in(text)
    (pod,) = parts_with("containers", text)
    assert {"name": "data", "mountPath": "/mnt/results"} in pod["containers"][0]["volumeMounts"]
    volume = Path("volume").resolve()
    volume.mkdir()
    checks = [word.replace("/mnt/results", str(volume)) for word in container["command"][:4]]
    start = volume if container.get("workingDir") == "/mnt/results" else "."
    assert shell(*checks, "pwd", "-P", cwd=start) == f"{volume}\n"


@pytest.mark.parametrize(
    "args, is_kept",
    [
        ("--out runs/a", True),
        ("--out=/data/a", True),
        ("--output_dir s3://bucket/a", True),
        ("--init /opt/weights.pt", True),
        ("--out /home/me/runs", False),
        ("--out /database", False),
        ("--output_dir=/data/../tmp", False),
        ("--save-dir ../a", False),
    ],
)
def test_an_output_folder_outside_the_volume_is_refused(args, is_kept, cli):
    code, _, errors = cli("job", "trainjob", "--volume", "v", "train.py", "--", *args.split())
    assert (code, "is outside the volume" in errors) == (0 if is_kept else 2, not is_kept)


@pytest.mark.parametrize("form", KUBERNETES)
def test_a_job_on_gpus_gets_cores_a_check_and_the_flight_recorder(form, cli):
    _, text, errors = cli("job", form, "--nodes=2", "--gpus-per-node=2", "--volume=v", "train.py")
    assert errors.count("8 cores per node") == 1
    gpus = 1 if form == "k8s-pods" else 2
    assert containers_in(text)
    for container in containers_in(text):
        amounts = container.get("resources") or container["resourcesPerNode"]
        assert amounts["requests"] == {"cpu": str(4 * gpus)} and "cpu" not in amounts["limits"]
        command = container["command"]
        assert command[command.index(GPU_CHECK) + 1] == str(gpus)
        env = {
            entry["name"]: entry.get("value") or entry["valueFrom"] for entry in container["env"]
        }
        assert env["NODE_NAME"] == {"fieldRef": {"fieldPath": "spec.nodeName"}}
        assert env["TORCH_FR_DUMP_TEMP_FILE"] == "/data/nccl_trace_train_rank_"


def test_the_dockerfile_builds_on_the_stock_image():
    assert f"\nARG BASE={STOCK_IMAGE}\n" in (ROOT / "Dockerfile").read_text()
