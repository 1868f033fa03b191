"""Rendering a job as a Kubeflow PyTorchJob, or as its successor, a TrainJob."""

from typing import Any

from ddp_tutorial.cluster import configmap, pods
from ddp_tutorial.cluster.commented_yaml import Commented
from ddp_tutorial.cluster.description import STOCK_IMAGE, Description

# A runtime that the user names keeps its grace period, which we cannot see. This timeout is longer
# than any usual one, so that torchrun does not kill the ranks before Kubernetes would.
TRAINJOB_SHUTDOWN_SECONDS = 600


def pod_metadata(job: Description) -> dict[str, Any]:
    labels = {"sidecar.istio.io/inject": "false"} | job.label
    return {"labels": Commented(labels, "Istio's sidecar proxy breaks the ranks' connections.")}


def pytorchjob(job: Description) -> str:
    files = configmap.collect_files(job)
    options = (
        "--node-rank=$(RANK)",
        "--master-addr=$(MASTER_ADDR)",
        "--master-port=$(MASTER_PORT)",
    )
    command = Commented(
        pods.with_checks(job, pods.torchrun(job, *options)),
        "The operator's RANK is the pod's index. Its WORLD_SIZE varies between versions.",
    )
    amounts = pods.resources(job)
    ports = [{"name": "pytorchjob-port", "containerPort": job.port}] if job.port else None

    def replicas(count: int) -> dict[str, Any] | None:
        pod = pods.pod_spec(job, files, command, amounts, ports=ports)
        template = {"metadata": pod_metadata(job), "spec": pod}
        spec = {"replicas": count, "restartPolicy": "OnFailure", "template": template}
        return spec if count else None

    spec = {
        "runPolicy": {
            "backoffLimit": Commented(
                job.restarts * job.nodes + 1, "The limit on restarts, summed over all pods."
            ),
            "cleanPodPolicy": Commented("Running", "Free the GPUs when the job fails."),
        },
        "pytorchReplicaSpecs": {"Master": replicas(1), "Worker": replicas(job.nodes - 1)},
    }
    head = {"apiVersion": "kubeflow.org/v1", "kind": "PyTorchJob", "metadata": pods.metadata(job)}
    return pods.manifest(job, files, "pytorchjob", "pytorchjob", head | {"spec": spec})


def trainjob(job: Description) -> str:
    files = configmap.collect_files(job)
    kind, _, runtime = (job.runtime or "torch-distributed").rpartition("/")
    grace = Commented(
        pods.GRACE_SECONDS, "The time in which to save. On Trainer 2.2, delete this line."
    )
    timeout = TRAINJOB_SHUTDOWN_SECONDS if job.runtime else pods.GRACE_SECONDS
    # A TrainJob cannot set its container's workingDir.
    command = pods.with_checks(job, pods.torchrun(job), has_working_dir=False)
    trainer = {
        # A runtime that the user names supplies its own image.
        "image": job.image or (None if job.runtime else STOCK_IMAGE),
        "numNodes": job.nodes,
        "numProcPerNode": job.procs_per_node,
        "command": Commented(command, "torchrun's other options come from PET_* variables."),
        "env": pods.environment(job, files, pods.shutdown_timeout(timeout)),
        "resourcesPerNode": pods.resources(job),
    }
    pod = {
        "terminationGracePeriodSeconds": None if job.runtime else grace,
        "containers": [{"name": "node", "volumeMounts": pods.mounts(job, files)}],
        **pods.shared_pod_fields(job, files),
    }
    node = {
        "name": "node",
        "template": {"spec": {"template": {"metadata": pod_metadata(job), "spec": pod}}},
    }
    patch = {
        "manager": "example.org/ddp-tutorial",
        "trainingRuntimeSpec": {"template": {"spec": {"replicatedJobs": [node]}}},
    }
    advice = f"Needs Kubeflow Trainer {'2.2' if job.runtime else '2.3'} or later."
    spec = {
        "runtimeRef": {"name": runtime, "kind": kind or None},
        "trainer": trainer,
        "runtimePatches": Commented([patch], advice),
    }
    resource = {
        "apiVersion": "trainer.kubeflow.org/v1alpha1",
        "kind": "TrainJob",
        "metadata": pods.metadata(job),
        "spec": spec,
    }
    return pods.manifest(job, files, "trainjob", "trainjob", resource)
