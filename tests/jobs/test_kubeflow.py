"""Kubeflow manifests, tested against its API models and variables. No controller runs here."""

import json
import os
import re
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from ddp_tutorial.cluster.description import STOCK_IMAGE
from ddp_tutorial.cluster.rehearsal import (
    container_command,
    containers_in,
    objects_in,
    parts_with,
    unpack_files,
)
from ddp_tutorial.course.lessons import read_cells
from ddp_tutorial.launching.shell import free_port, run
from support import ROOT, SCRIPTS, torchrun
from support.jobs import SITE_SETTINGS, assert_echoed, echo_job, render

EVERY_KEY = ("--config", ROOT / "tests/formats/v1/job.yaml", SCRIPTS / "05_multi_node.py")


def from_lesson_10(name):
    """A manifest that the lesson writes by hand."""
    cells = read_cells(ROOT / "notebooks/10_kubeflow.ipynb")
    (source,) = [cell["source"] for cell in cells if cell["source"].startswith(f"{name} = ")]
    namespace = {"STOCK_IMAGE": STOCK_IMAGE}
    exec(source, namespace)
    return namespace[name]


def generated(form):
    return render(form, *EVERY_KEY)


def with_site_settings(form):
    files = ("--file", SCRIPTS / "templates", "-m", "templates.train_ddp")
    return render(form, "--config", SITE_SETTINGS, "--nodes", 2, "--volume", "results", *files)


@pytest.mark.parametrize("manifest", [generated, with_site_settings, from_lesson_10])
def test_pytorchjob_matches_the_published_api_model(manifest):
    from kubeflow.training import ApiClient, models
    from kubernetes.client import models as core

    (job,) = objects_in(manifest("pytorchjob"), "PyTorchJob")
    vars(models).update({name: getattr(core, name) for name in dir(core) if name[:2] == "V1"})
    client = ApiClient()
    parsed = client.deserialize(SimpleNamespace(data=json.dumps(job)), "KubeflowOrgV1PyTorchJob")
    assert client.sanitize_for_serialization(parsed) == job  # An unknown field would be dropped.
    (single_node,) = objects_in(
        render("pytorchjob", "--no-volume", SCRIPTS / "kubernetes/all_reduce.py"), "PyTorchJob"
    )
    assert list(single_node["spec"]["pytorchReplicaSpecs"]) == ["Master"]


@pytest.mark.parametrize("manifest", [generated, with_site_settings, from_lesson_10])
def test_trainjob_matches_the_published_api_model(manifest):
    from kubeflow_trainer_api.models import TrainerV1alpha1TrainJob

    (job,) = objects_in(manifest("trainjob"), "TrainJob")
    assert TrainerV1alpha1TrainJob.from_dict(job).to_dict() == job


def test_a_trainjob_has_time_to_save_and_leaves_the_users_runtime_its_own():
    flags = ("--no-volume", SCRIPTS / "kubernetes/all_reduce.py")
    text = render("trainjob", *flags)
    (pod,) = parts_with("containers", text)
    assert pod["terminationGracePeriodSeconds"] == 60
    assert {"name": "TORCH_ELASTIC_SHUTDOWN_TIMEOUT", "value": "60"} in containers_in(text)[0][
        "env"
    ]
    assert "terminationGracePeriodSeconds" not in render("trainjob", "--runtime", "ours", *flags)


def operator_variables(operator, pod, port):
    legacy = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "RANK": pod, "WORLD_SIZE": 2}
    pet = {"PET_MASTER_ADDR": "127.0.0.1", "PET_MASTER_PORT": port, "PET_NODE_RANK": pod}
    pet |= {"PET_NNODES": 2, "PET_NPROC_PER_NODE": 2}
    # Version 1.7 sets one of these, depending on nprocPerNode. The command must ignore both.
    misleading = {"PET_NPROC_PER_NODE": "auto", "WORLD_SIZE": 4}
    return {"1.6": legacy, "1.7+": legacy | pet | misleading, "trainer 2": pet}[operator]


def run_two_pods(manifest, operator):
    if operator == "trainer 2":
        containers = [objects_in(manifest, "TrainJob")[0]["spec"]["trainer"]] * 2
    else:
        replicas = objects_in(manifest, "PyTorchJob")[0]["spec"]["pytorchReplicaSpecs"].values()
        containers = [spec["template"]["spec"]["containers"][0] for spec in replicas]
    replace = {"/files/": f"{unpack_files(manifest, Path('files'))}/", "cd /data": "cd ."}
    port = free_port()
    # As in an image, the start-up check finds torchrun on PATH.
    image = {"PATH": os.pathsep.join([str(Path(sys.executable).parent), os.defpath])}
    commands = [
        container_command(container, image | operator_variables(operator, pod, port), replace)
        for pod, container in enumerate(containers)
    ]
    return run(*commands)


@pytest.mark.parametrize(
    "form, operator",
    [("pytorchjob", "1.7+"), pytest.param("trainjob", "trainer 2", marks=pytest.mark.slow)],
)
def test_two_pods_start_four_ranks_whose_arguments_are_unchanged(form, operator):
    manifest = echo_job(form, "--nodes", 2, "--procs-per-node", 2, "--volume", "results")
    assert_echoed(run_two_pods(manifest, operator), ranks=4)


@pytest.mark.slow
def test_two_pods_all_reduce_under_operator_1_6():
    manifest = render(
        "pytorchjob", "--no-volume", "--nodes", 2, SCRIPTS / "kubernetes/all_reduce.py"
    )
    output = run_two_pods(manifest, "1.6")
    assert sorted(re.findall(r"Rank (\d) on .* counts 2 ranks", output)) == ["0", "1"]


@pytest.mark.slow
def test_doctor_under_torchrun_prints_one_table():
    output = torchrun(2, "-m", "ddp_tutorial", "doctor")
    assert re.findall(r"(?m)^(\d) +\S+ +\d +\S+ +lo0? \(127.0.0.1\)", output) == ["0", "1"]
    assert len(re.findall(r"latency [\d.]+ ms, bandwidth [\d.]+ GB/s", output)) == 1
