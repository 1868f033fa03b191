"""Generated manifests on a real Kubernetes. `run.sh` starts it."""

import json
import os
import re
import subprocess
from pathlib import Path

import pytest
import torch
import yaml

from ddp_tutorial import UsageError, launch
from ddp_tutorial.cluster.rehearsal import containers_in, objects_in, parts_with
from support import SCRIPTS, eventually, load, script_main
from support.jobs import (
    SITE_SETTINGS,
    assert_echoed,
    echo_job,
    execute_lesson,
    render,
    shell,
    slow_script_06,
    write_files,
)

VOLUME = Path(os.environ["VOLUME_FOLDER"])
IMAGE = os.environ["DDP_TUTORIAL_IMAGE"]
IMAGE_AND_VOLUME = ("--image", IMAGE, "--volume", "results")


def kubectl(*words, **options):
    return shell("kubectl", *words, **options)


def pods(name):
    return json.loads(kubectl("get", "pods", "-l", f"ddp-job={name}", "-o", "json"))["items"]


def logs(name):
    return kubectl("logs", "-l", f"ddp-job={name}", "--tail=-1", "--max-log-requests=20")


def wait_for_success(name, count):
    def phases():
        return [pod["status"]["phase"] for pod in pods(name)]

    try:
        eventually(lambda: phases().count("Succeeded") == count, 240, pause=1)
    except AssertionError:
        pytest.fail(kubectl("describe", "pods") + logs(name))


def remove_as_the_header_says(manifest):
    shell(*manifest.splitlines()[2].removeprefix("# Remove: ").split())


def test_script_06_completes_in_an_image_that_lacks_this_package():
    probe = ("--restart=Never", "--command", "--", "python", "-c", "import ddp_tutorial")
    kubectl("run", "probe", f"--image={IMAGE}", *probe)
    flags = ("--name", "numbered", "--nodes", 2, "--procs-per-node", 2, *IMAGE_AND_VOLUME)
    script = SCRIPTS / "06_fault_tolerance.py"
    manifest = shell("ddp-tutorial", "job", "k8s-job", *flags, script, "--", 2, "--out", "numbered")
    kubectl("apply", "-f-", input=manifest)
    wait_for_success("numbered", 2)
    kubectl("wait", "--for=condition=Complete", "job/numbered", "--timeout=60s")

    kubectl("wait", "pod/probe", "--for=jsonpath={.status.phase}=Failed", "--timeout=60s")
    assert "No module named 'ddp_tutorial'" in kubectl("logs", "probe")
    assert "Data: synthetic" in logs("numbered")
    launch(script_main(script.name), 2, "--data", "synthetic", "--out", "local", nprocs=4)
    cluster, local = load(VOLUME / "numbered/snapshot.pt"), load("local/snapshot.pt")
    torch.testing.assert_close(cluster["model"], local["model"], atol=1e-4, rtol=0)


def test_bare_pods_match_a_local_run_and_can_be_removed():
    flags = ("--name", "bare", "--nodes", 2, "--memory", "4G", *IMAGE_AND_VOLUME)
    script = SCRIPTS / "05_multi_node.py"
    manifest = render("k8s-pods", *flags, script, "--", 2, "--out", "bare")
    kubectl("apply", "-f-", input=manifest)
    wait_for_success("bare", 2)
    assert "Host: bare-1 | Rank: 1 |" in logs("bare")
    launch(script_main(script.name), 2, "--data", "synthetic", "--out", "local")
    cluster, local = load(VOLUME / "bare/checkpoint.pt"), load("local/checkpoint.pt")
    torch.testing.assert_close(cluster, local, atol=1e-4, rtol=0)
    remove_as_the_header_says(manifest)
    eventually(lambda: not kubectl("get", "pods,services,configmaps", "-l", "ddp-job=bare"))


def as_a_trainjobs_pod(manifest, name):
    """The ConfigMap, and the pod that Kubeflow's controller would create for one node."""
    (trainer,) = containers_in(manifest)
    (spec,) = parts_with("containers", manifest)
    spec["containers"][0] |= {key: trainer[key] for key in ("image", "command", "env")}
    metadata = {"name": name, "labels": {"ddp-job": name}}
    spec["restartPolicy"] = "Never"
    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}
    return yaml.safe_dump_all([pod, *objects_in(manifest, "ConfigMap")])


def test_a_templates_model_is_on_the_volume_after_the_pods_are_gone():
    def manifest(form, nodes, template):
        flags = ("--name", f"keeps-{form}", "--nodes", nodes, *IMAGE_AND_VOLUME)
        return render(form, *flags, SCRIPTS / "templates" / template, "--", "--epochs", 1)

    kubectl("apply", "-f-", input=manifest("k8s-job", 2, "train_ddp.py"))
    trainjob = manifest("trainjob", 1, "train_resumable.py")
    kubectl("apply", "-f-", input=as_a_trainjobs_pod(trainjob, "keeps-trainjob"))
    wait_for_success("keeps-k8s-job", 2)
    wait_for_success("keeps-trainjob", 1)
    selector = "ddp-job in (keeps-k8s-job, keeps-trainjob)"
    kubectl("delete", "job,pod,service,configmap", "-l", selector)
    eventually(lambda: not kubectl("get", "pods", "-l", selector))
    for run in ("train_ddp", "train_resumable"):
        weights = load(VOLUME / "runs" / run / "model.pt")
        assert weights and all(tensor.isfinite().all() for tensor in weights.values())


def logs_of_failure(name):
    eventually(lambda: [pod["status"]["phase"] for pod in pods(name)] == ["Failed"], 120, pause=1)
    return logs(name)


def test_a_pod_that_cannot_write_to_its_volume_fails_before_it_trains():
    Path("trains.py").write_text("print('Training')")
    text = render("k8s-pods", "--name", "denied", "--fs-group", 42, *IMAGE_AND_VOLUME, "trains.py")
    # As in our own image. The kubelet does not apply fsGroup to this ReadWriteMany volume.
    objects = list(yaml.safe_load_all(text))
    objects[1]["spec"]["securityContext"]["runAsUser"] = 10001
    kubectl("apply", "-f-", input=yaml.safe_dump_all(objects))
    output = logs_of_failure("denied")
    assert "User 10001 cannot write to /data" in output and "Training" not in output


def test_a_job_that_loses_a_pod_ends_with_the_same_weights():
    options = (5, 5, "--global_batch_size", 64, "--data", "synthetic")
    flags = ("--name", "loses", "--nodes", 2, *IMAGE_AND_VOLUME)
    kubectl(
        "apply",
        "-f-",
        input=render("k8s-job", *flags, slow_script_06(), "--", *options, "--out", "loses"),
    )
    log = VOLUME / "loses/log.jsonl"
    eventually(lambda: log.exists() and log.read_text(), 180)
    kubectl("delete", "pod", "-l", "ddp-job=loses,batch.kubernetes.io/job-completion-index=1")
    (VOLUME / "hurry").touch()
    kubectl("wait", "--for=condition=Complete", "job/loses", "--timeout=240s")
    (VOLUME / "hurry").unlink()
    assert "Resuming from loses/snapshot.pt" in logs("loses")
    launch(script_main("06_fault_tolerance.py"), *options, "--out", "uninterrupted")
    resumed, uninterrupted = load(VOLUME / "loses/snapshot.pt"), load("uninterrupted/snapshot.pt")
    torch.testing.assert_close(resumed["model"], uninterrupted["model"], atol=0, rtol=0)


PROJECT = {
    "train.py": """
import os, sys, torch, torch.distributed as dist
from pathlib import Path
from models.net import batch

dist.init_process_group("gloo")
shared = batch().share_memory_()
usage = os.statvfs("/dev/shm")
mebibytes = torch.tensor((usage.f_blocks - usage.f_bfree) * usage.f_frsize // 2**20)
dist.all_reduce(mebibytes, dist.ReduceOp.MIN)
table = (Path(__file__).parent / "assets/a table.bin").read_bytes()
print("FOUND", os.environ["TOKEN"], table.hex(), 4242 in os.getgroups(), int(mebibytes), flush=True)
os._exit(0)
""",
    "models/__init__.py": "",
    "models/net.py": "import torch, sizes\nbatch = lambda: torch.ones(sizes.BYTES // 4)\n",
    "sizes.py": "BYTES = 100 * 2**20\n",
    "assets/a table.bin": b"\0\xff",
}


def test_a_project_with_a_secret_in_a_namespace_with_a_quota():
    namespace = ("--namespace", "team-a")
    kubectl("create", "namespace", namespace[1])
    kubectl("create", "quota", "cores", "--hard=requests.cpu=2,limits.cpu=2", *namespace)
    kubectl("create", "secret", "generic", "tokens", "--from-literal=hub=$(s3cret)", *namespace)
    kubectl("wait", "quota/cores", "--for=jsonpath={.status.used}", *namespace)
    kubectl("wait", "serviceaccount/default", "--for=create", *namespace)
    with pytest.raises(AssertionError, match="must specify limits.cpu"):
        kubectl("run", "greedy", f"--image={IMAGE}", *namespace)

    write_files(".", PROJECT)
    flags = "--nodes 2 --cpu 0.9 --secret-env TOKEN=tokens:hub --fs-group 4242 --label team=vision"
    flags += " --no-volume"
    text = render(
        "k8s-job", *flags.split(), "--image", IMAGE, *namespace, "--file=.", "-m", "train"
    )
    assert "s3cret" not in text
    kubectl("apply", "-f-", input=text)
    selector = ("-l", "team=vision", *namespace)
    phases = ("get", "pods", *selector, "-o", "jsonpath={.items[*].status.phase}")
    eventually(lambda: kubectl(*phases).split().count("Succeeded") == 2, 240, pause=1)
    assert kubectl("logs", *selector).count("FOUND $(s3cret) 00ff True 100\n") == 2
    remove_as_the_header_says(text)
    eventually(lambda: not kubectl("get", "pods,jobs,services,configmaps", *selector), pause=1)


def test_an_eviction_does_not_count_as_a_failure():
    (VOLUME / "waits.py").write_text(
        "import os, time\n"
        "if not os.path.exists('began'):\n"
        "    open('began', 'w').close()\n"
        "    time.sleep(600)\n"
    )
    # The script is on the volume, so this also tests a job with no ConfigMap.
    flags = ("--name", "evicted", "--restarts", 0, *IMAGE_AND_VOLUME)
    kubectl("apply", "-f-", input=render("k8s-job", *flags, "/data/waits.py"))
    eventually((VOLUME / "began").exists, 120)
    (name,) = [pod["metadata"]["name"] for pod in pods("evicted")]
    eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}}
    address = f"/api/v1/namespaces/default/pods/{name}/eviction"
    kubectl("create", "--raw", address, "-f-", input=json.dumps(eviction))
    kubectl("wait", "--for=condition=Complete", "job/evicted", "--timeout=120s")


@pytest.mark.parametrize("form", ["k8s-pods", "k8s-job"])
def test_tricky_arguments_arrive_unchanged(form):
    name = f"echo-{form}".ljust(45, "x")  # The longest name that `job` allows.
    kubectl("apply", "-f-", input=echo_job(form, "--name", name, *IMAGE_AND_VOLUME))
    wait_for_success(name, 1)
    assert_echoed(logs(name), ranks=1)


def test_the_server_accepts_the_examples_and_every_setting():
    everything = "--nodes 2 --gpus-per-node 2 --cpu 1.5 --memory 1.5G --port 2000 --volume v:/mnt/v"
    flags = (*everything.split(), "--node-selector", "a.b/c=no", "--tolerations", "nvidia.com/gpu")
    flags += ("--config", SITE_SETTINGS, "--namespace", "default", "--file", SITE_SETTINGS)
    forms = ("k8s-pods", "k8s-job", "pytorchjob")
    *texts, kubeflow = (render(form, *flags, SCRIPTS / "04_multi_gpu.py") for form in forms)
    texts += [path.read_text() for path in SCRIPTS.glob("kubernetes/k8s-*.yaml")]
    texts += [path.read_text() for path in SCRIPTS.glob("kubernetes/train_*.yaml")]
    # Without Kubeflow's controller, the server can still validate the pods that it would create.
    for replicas in next(yaml.safe_load_all(kubeflow))["spec"]["pytorchReplicaSpecs"].values():
        head = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "p"}}
        texts.append(json.dumps(head | {"spec": replicas["template"]["spec"]}))
    assert len(texts) == 8
    for text in texts:
        assert "server dry run" in kubectl("apply", "--dry-run=server", "-f-", input=text)


def test_the_size_limit_is_close_to_the_servers():
    def manifest(lines):
        Path("big.py").write_text('x = "<é>"\n' * lines)
        return render("k8s-job", "--no-volume", "big.py")

    kubectl("apply", "--dry-run=server", "-f-", input=manifest(10_800))
    with pytest.raises(UsageError, match="too large"):
        manifest(11_000)
    write_files("many", {f"module_{n}.py": bytes([255]) * 200 for n in range(800)})
    many = render("k8s-job", "--no-volume", "--file", "many", "-m", "many")
    kubectl("apply", "--dry-run=server", "-f-", input=many)
    larger = manifest(10_800) + '    x = "<é>"\n' * 200
    result = subprocess.run(
        ["kubectl", "apply", "--dry-run=server", "-f-"],
        input=larger,
        text=True,
        capture_output=True,
    )
    assert "Too long" in result.stderr


def test_lesson_09_submits_its_jobs_and_removes_only_its_own_objects(monkeypatch):
    kubectl("run", "bystander", f"--image={IMAGE}")
    everything = ("get", "pods,jobs,services,configmaps,pvc", "-o", "name")
    before = kubectl(*everything)
    monkeypatch.setenv("DDP_TUTORIAL_KUBERNETES", "1")
    output = execute_lesson("09_kubernetes.ipynb")
    assert "Not submitted" not in output and "Resuming from" in output
    eventually(lambda: kubectl(*everything) == before, pause=1)
    assert kubectl("get", "pod/bystander", "-o", "jsonpath={.status.phase}") == "Running"
    assert_the_original_manifests_request_a_gpu(*Path("runs").glob("lesson09-*"))


def assert_the_original_manifests_request_a_gpu(folder):
    """The lesson removed the GPU requests before submitting. Test the manifests as shown too."""
    assert "server dry run" in kubectl("apply", "--dry-run=server", "-f", folder / "by-hand.yaml")
    pod = kubectl("apply", "-f", folder / "one-pod.yaml", "-o", "name").strip()
    eventually(lambda: "Insufficient nvidia.com/gpu" in kubectl("describe", pod), pause=0.5)
    one_gpu = json.dumps({"status": {"capacity": {"nvidia.com/gpu": "1"}}})
    kubectl("patch", "node/node", "--subresource=status", "-p", one_gpu)
    wait_for_success(pod.removeprefix("pod/"), 1)

    # That GPU exists only in the node's status, so a generated job must notice that it is missing.
    flags = ("--name", "no-gpu", "--gpus-per-node", 1, "--cpu", 0.5, *IMAGE_AND_VOLUME)
    kubectl("apply", "-f-", input=render("k8s-pods", *flags, SCRIPTS / "kubernetes/all_reduce.py"))
    assert re.search(r"(?m)^node: torch \S+ sees 0 of 1 GPUs", logs_of_failure("no-gpu"))
