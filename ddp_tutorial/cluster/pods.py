"""The parts that every Kubernetes form of a job shares."""

import base64
import math
import re
import sys
from pathlib import Path
from typing import Any

from ddp_tutorial.cluster import configmap
from ddp_tutorial.cluster.commented_yaml import Commented, yaml_lines
from ddp_tutorial.cluster.configmap import PodFile
from ddp_tutorial.cluster.description import STOCK_IMAGE, Description
from ddp_tutorial.cluster.gpus import GPU_CHECK, choose_cores, flight_recorder
from ddp_tutorial.cluster.helper_zip import build_helper_zip, defining_module, is_in_helper
from ddp_tutorial.cluster.messages import note, warn
from ddp_tutorial.cluster.settings import JOB_FORMAT
from ddp_tutorial.cluster.volume import check_volume, write_check
from ddp_tutorial.errors import UsageError

MAX_NAME_LENGTH = 45  # A pod's name may have 63 characters, and a TrainJob adds a suffix.
GRACE_SECONDS = 60
GRACE_PERIOD = Commented(GRACE_SECONDS, "The time between SIGTERM and SIGKILL, in which to save.")
HELPER_ZIP = "ddp_tutorial.zip"
# What PyTorch's own Dockerfile installs, as far as a training script might import it.
STOCK_PACKAGES = {
    *("torch", "torchvision", "torchaudio", "triton", "numpy", "PIL", "yaml", "psutil"),
    *("filelock", "fsspec", "jinja2", "networkx", "sympy", "packaging", "typing_extensions"),
    *("requests", "setuptools", "IPython"),
}


def escape(text: str) -> str:
    """Double each $, because Kubernetes expands $(NAME) and $$ in commands and variables."""
    return text.replace("$", "$$")


def target(job: Description) -> str:
    """The script's path in the pod, or the module's name."""
    if job.program.is_local_script:
        return f"/files/{configmap.script_name(job.program)}"
    return job.program.target


def metadata(job: Description, suffix: str = "") -> dict[str, Any]:
    return {"name": job.name + suffix, "namespace": job.namespace, "labels": labels(job)}


def job_label(job: Description) -> dict[str, str]:
    return {"ddp-job": job.name}


def labels(job: Description) -> dict[str, str]:
    return job_label(job) | job.label


def torchrun(job: Description, *options: str) -> list[str]:
    sizes = [f"--nnodes={job.nodes}", f"--nproc-per-node={job.procs_per_node}"]
    return ["torchrun", *sizes, *options, *map(escape, job.torchrun_arguments(target(job)))]


def with_checks(
    job: Description, command: list[str], pods_per_node: int = 1, has_working_dir: bool = True
) -> list[str]:
    """Put the start-up checks before a command. Each ends in `exec`, so signals still reach it."""
    if gpus := job.gpus_per_node // pods_per_node:
        command = ["python3", "-c", GPU_CHECK, str(gpus), *command]
    lines = write_check(job)
    if job.volume and not has_working_dir:
        lines.insert(0, f"cd {job.volume.folder} || exit")
    if lines:
        command = ["sh", "-c", "\n".join([*lines, 'exec "$@"\n']), "sh", *command]
    return command


def shutdown_timeout(seconds: int = GRACE_SECONDS) -> dict[str, str]:
    """Extend the 30 seconds after which torchrun kills ranks that it has signalled."""
    return {"TORCH_ELASTIC_SHUTDOWN_TIMEOUT": str(seconds)}


def python_path(job: Description, files: list[PodFile]) -> str:
    """The pods' PYTHONPATH. The helper is last, so that the user's own copy of it would win."""
    entries = []
    if job.file and not job.program.is_local_script:  # Python adds a script's own folder itself.
        entries.append("/files")
    if job.env.get("PYTHONPATH"):
        entries.append(job.env["PYTHONPATH"])
    if configmap.needs_helper(job, files):
        entries.append(f"/files/{HELPER_ZIP}")
    return ":".join(entries)


def environment(
    job: Description, files: list[PodFile], defaults: dict[str, str]
) -> list[dict[str, Any]]:
    variables = defaults | job.variables
    if job.gpus_per_node and job.volume:
        prefix = f"{job.volume.folder}/nccl_trace_{job.name}_rank_"
        variables |= {item.name: item.value for item in flight_recorder(job, prefix)}
    if path := python_path(job, files):
        variables["PYTHONPATH"] = path
    entries: list[dict[str, Any]] = []
    for name, value in variables.items():
        if name not in job.secret_env:
            entries.append({"name": name, "value": escape(value)})
    for name, (secret, key) in job.secret_env.items():
        entries.append({"name": name, "valueFrom": {"secretKeyRef": {"name": secret, "key": key}}})
    if job.gpus_per_node and "NODE_NAME" not in variables | job.secret_env:  # For GPU_CHECK.
        node_name = {"fieldRef": {"fieldPath": "spec.nodeName"}}
        entries.append({"name": "NODE_NAME", "valueFrom": node_name})
    return entries


def resources(job: Description, pods_per_node: int = 1) -> dict[str, Any]:
    cpu = memory = None
    if cores := job.cpu or (choose_cores(job) if job.gpus_per_node else None):
        millicores = math.ceil(round(cores * 1000) / pods_per_node)
        cpu = str(millicores // 1000) if millicores % 1000 == 0 else f"{millicores}m"
    if job.memory:
        mebibytes = math.ceil(job.memory / pods_per_node)
        memory = f"{mebibytes // 1024}Gi" if mebibytes % 1024 == 0 else f"{mebibytes}Mi"
    gpus = job.gpus_per_node // pods_per_node
    # A namespace's quota may count requests or limits, and rejects a pod that lacks either.
    requests = {"cpu": cpu, "memory": memory}
    limits = requests | {"nvidia.com/gpu": str(gpus) if gpus else None} | job.resource
    if not job.cpu:  # Reserve the default number of cores, but do not throttle the pod to it.
        limits["cpu"] = None
    return {"requests": requests, "limits": limits}


def mounts(job: Description, files: list[PodFile]) -> list[dict[str, str]]:
    folders = {"files": "/files"} if files else {}
    folders["shm"] = "/dev/shm"
    if job.volume:
        folders["data"] = job.volume.folder
    return [{"name": name, "mountPath": folder} for name, folder in folders.items()]


def files_volume(job: Description, files: list[PodFile]) -> dict[str, Any]:
    user_files = {"configMap": {"name": job.name, "items": configmap.volume_items(files)}}
    if not configmap.needs_helper(job, files):
        return {"name": "files", **user_files}
    helper = {"configMap": {"name": helper_config_map_name(job)}}
    projected = Commented({"sources": [user_files, helper]}, "Two ConfigMaps in one folder.")
    return {"name": "files", "projected": projected}


def shared_pod_fields(job: Description, files: list[PodFile]) -> dict[str, Any]:
    """The fields of a pod's spec that a TrainJob may set too: volumes, scheduling and access."""
    volumes = [files_volume(job, files)] if files else []
    shm = Commented(
        {"medium": "Memory"}, "DataLoader workers and NCCL need more than the default 64 MB."
    )
    volumes.append({"name": "shm", "emptyDir": shm})
    if job.volume:
        volumes.append({"name": "data", "persistentVolumeClaim": {"claimName": job.volume.claim}})
    return {
        "imagePullSecrets": [{"name": name} for name in dict.fromkeys(job.image_pull_secret)],
        "securityContext": {"fsGroup": job.fs_group},
        "nodeSelector": job.node_selector,
        "tolerations": [{"key": key, "operator": "Exists"} for key in job.tolerations],
        "volumes": volumes,
    }


def pod_spec(
    job: Description, files: list[PodFile], command: Any, amounts: dict[str, Any], **container: Any
) -> dict[str, Any]:
    defaults = {
        "name": "pytorch",
        "image": job.image or STOCK_IMAGE,
        "command": command,
        "workingDir": job.volume.folder if job.volume else None,
        "env": environment(job, files, shutdown_timeout()),
        "resources": amounts,
        "volumeMounts": mounts(job, files),
    }
    return {
        "terminationGracePeriodSeconds": GRACE_PERIOD,
        "containers": [defaults | container],
        **shared_pod_fields(job, files),
    }


def config_map(job: Description, files: list[PodFile]) -> dict[str, Any]:
    texts, binaries = configmap.config_map_data(files)
    subject = "The script" if len(files) == 1 and job.program.is_local_script else "The files"
    return {
        "apiVersion": "v1",
        "kind": "ConfigMap",
        "metadata": metadata(job),
        "data": Commented(texts, f"{subject}, which the pods see under /files."),
        "binaryData": binaries,
    }


def helper_config_map_name(job: Description) -> str:
    return f"{job.name}.helper"  # A job's name has no dot, so this is never another job's name.


def helper_config_map(job: Description) -> dict[str, Any]:
    """The size limit is per object, so a second ConfigMap leaves the first to the user's files."""
    data = {HELPER_ZIP: base64.b64encode(build_helper_zip()).decode()}
    return {
        "apiVersion": "v1",
        "kind": "ConfigMap",
        "metadata": metadata(job) | {"name": helper_config_map_name(job)},
        "binaryData": Commented(data, "The part of ddp_tutorial that training scripts import."),
    }


def report_helper(job: Description) -> None:
    note(
        f"the pods import ddp_tutorial from /files/{HELPER_ZIP}. It does not include the "
        "sample images, so the default data is synthetic."
    )
    if "PYTHONPATH" in job.secret_env:
        warn(f"PYTHONPATH comes from a Secret, so add /files/{HELPER_ZIP} to it yourself.")


def packages_not_in_stock_image(job: Description, files: list[PodFile]) -> list[str]:
    imports = set(map(defining_module, configmap.all_imports(job, files)))
    if job.program.is_module:  # It may be on the volume, which is the working directory.
        imports.discard(f"{job.program.target}.__main__")
    packages = {name.partition(".")[0] for name in imports}
    if any(name.startswith("ddp_tutorial.data.shards") for name in imports):
        packages.add("webdataset")
    own_paths = [*job.program.local_code, *(Path(file.pod_path) for file in files)]
    own = {part.partition(".")[0] for path in own_paths for part in path.parts}
    return sorted(packages - own - STOCK_PACKAGES - sys.stdlib_module_names - {"ddp_tutorial"})


def report_missing_packages(job: Description, files: list[PodFile]) -> None:
    """Say so if the job imports something that the stock image does not have."""
    if configmap.has_own_image(job):
        return
    fix = "Build the Dockerfile, and pass the result as --image."
    if not all(map(is_in_helper, configmap.package_imports(job, files))):
        note(f"the job needs all of ddp_tutorial, which the stock image does not have. {fix}")
    if missing := packages_not_in_stock_image(job, files):
        warn(
            f"the stock image has no {', '.join(missing)}, which the job imports. Build an image "
            "that has what it needs, starting from the course's Dockerfile, and pass it as --image."
        )
    elif not files and not job.program.local_code and not job.volume:
        note(f"no files are sent, so {job.program.target} must be in the stock image. See --image.")


def manifest(
    job: Description, files: list[PodFile], form: str, kinds: str, *objects: dict[str, Any]
) -> str:
    """Join the objects and their ConfigMaps into one file. `kinds` is for `kubectl delete`."""
    if not re.fullmatch(r"[a-z]([-a-z0-9]*[a-z0-9])?", job.name) or len(job.name) > MAX_NAME_LENGTH:
        raise UsageError(
            f"Kubernetes would reject the name {job.name!r}. Use up to {MAX_NAME_LENGTH} "
            "lower-case letters, digits and -, starting with a letter and not ending in -."
        )
    check_volume(job)
    configmap.report_differences(job, files)
    report_missing_packages(job, files)
    namespace = f" -n {job.namespace}" if job.namespace else ""
    header = [
        f"# Written by `ddp-tutorial job {form}`, format {JOB_FORMAT}.",
        "# Start:  kubectl apply -f THIS_FILE",
        f"# Remove: kubectl delete {kinds},configmap -l ddp-job={job.name}{namespace}",
    ]
    if not job.volume:
        header.append("# There is no volume, so what the script saves is lost with its pod.")
    if files:
        objects = (*objects, config_map(job, files))
    if configmap.needs_helper(job, files):
        report_helper(job)
        objects = (*objects, helper_config_map(job))
    documents = ["\n".join(yaml_lines(item)) for item in objects]
    return "\n".join(header) + "\n" + "\n---\n".join(documents) + "\n"
