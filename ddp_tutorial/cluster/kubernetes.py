"""Rendering a job as plain Kubernetes objects: one Pod per rank, or an Indexed Job."""

from typing import Any

from ddp_tutorial.cluster import configmap, pods
from ddp_tutorial.cluster.commented_yaml import Commented
from ddp_tutorial.cluster.description import Description

DEFAULT_PORT = 29500
IGNORE_EVICTIONS = {
    "action": "Ignore",
    "onPodConditions": [{"type": "DisruptionTarget", "status": "True"}],
}


def headless_service(job: Description) -> dict[str, Any]:
    spec = {
        "clusterIP": Commented(
            "None", f"Headless: it only gives pods DNS names, such as {first_pod(job)}."
        ),
        "publishNotReadyAddresses": True,
        "selector": pods.job_label(job),
    }
    return {"apiVersion": "v1", "kind": "Service", "metadata": pods.metadata(job), "spec": spec}


def first_pod(job: Description) -> str:
    return f"{job.name}-0.{job.name}"


def k8s_pods(job: Description) -> str:
    world_size = job.nodes * job.procs_per_node
    files = configmap.collect_files(job)
    python = ["python", "-u", "-m"] if job.program.is_module else ["python", "-u"]
    command = [*python, *map(pods.escape, [pods.target(job), *job.args])]
    command = pods.with_checks(job, command, pods_per_node=job.procs_per_node)
    amounts = pods.resources(job, pods_per_node=job.procs_per_node)

    def pod(rank: int) -> dict[str, Any]:
        rank_variables = {
            "RANK": str(rank),
            "LOCAL_RANK": "0",
            "WORLD_SIZE": str(world_size),
            "MASTER_ADDR": first_pod(job),
            "MASTER_PORT": str(job.port or DEFAULT_PORT),
        }
        env = pods.environment(job, files, rank_variables)
        spec = {
            "hostname": f"{job.name}-{rank}",
            "subdomain": job.name,
            "restartPolicy": "Never",
            **pods.pod_spec(job, files, command, amounts, env=env),
        }
        metadata = pods.metadata(job, f"-{rank}")
        return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}

    objects = [headless_service(job), *map(pod, range(world_size))]
    return pods.manifest(job, files, "k8s-pods", "pod,service", *objects)


def k8s_job(job: Description) -> str:
    files = configmap.collect_files(job)
    command = pods.torchrun(
        job,
        "--node-rank=$(JOB_COMPLETION_INDEX)",
        f"--master-addr={first_pod(job)}",
        f"--master-port={job.port or DEFAULT_PORT}",
    )
    spec = {
        "completionMode": Commented(
            "Indexed", "Give each pod an index, and a host name made from it."
        ),
        "completions": job.nodes,
        "parallelism": job.nodes,
        "backoffLimit": Commented(
            job.restarts * job.nodes, "One crash fails every pod, and each pod counts."
        ),
        "podReplacementPolicy": Commented("Failed", "Let a pod finish saving before replacing it."),
        "podFailurePolicy": Commented(
            {"rules": [IGNORE_EVICTIONS]}, "Do not count an evicted pod as a failure."
        ),
        "template": {
            "metadata": {"labels": pods.labels(job)},
            "spec": {
                "subdomain": job.name,
                "restartPolicy": "Never",
                **pods.pod_spec(job, files, pods.with_checks(job, command), pods.resources(job)),
            },
        },
    }
    indexed = {
        "apiVersion": "batch/v1",
        "kind": "Job",
        "metadata": pods.metadata(job),
        "spec": spec,
    }
    return pods.manifest(job, files, "k8s-job", "job,service", headless_service(job), indexed)
