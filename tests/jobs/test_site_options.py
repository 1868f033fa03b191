"""Site-specific settings: pass-through options, namespaces, secrets, and flags with no effect."""

import os
import re
from pathlib import Path

import pytest
import yaml

from ddp_tutorial.cluster.command import FORMS
from ddp_tutorial.cluster.rehearsal import containers_in, objects_in, parts_with
from ddp_tutorial.cluster.settings import KUBERNETES, SETTINGS
from support import ROOT
from support.jobs import SITE_SETTINGS, directives, render, srun_arguments_and_env

SCRIPT = "train_resumable.py"


@pytest.fixture(autouse=True)
def script(own_folder):
    """A script that counts as resumable. A real one would take longer to parse than to test."""
    Path(SCRIPT).write_text("from signal import SIGUSR1\n")


@pytest.mark.parametrize(
    "typed, written",
    [
        ("--qos=high", "--qos=high"),
        ("--exclusive", "--exclusive"),
        ("-q high", "-q high"),
        ("--reservation  class", "--reservation class"),
        ("#SBATCH --qos=high", "--qos=high"),
        ('--constraint="a100|h100"', "--constraint=a100|h100"),
        ('--comment=it\'s "#1" \\', '--comment="it\'s \\"#1\\" \\\\"'),
        ("--comment='a --b'", '--comment="a --b"'),
    ],
)
def test_sbatch_options_are_accepted_as_cluster_guides_print_them(typed, written):
    assert directives(render("slurm", f"--sbatch={typed}", SCRIPT))[-1] == written
    assert directives(render("slurm", "--sbatch", typed, SCRIPT))[-1] == written


def test_sbatch_lines_in_setup_move_to_where_sbatch_reads_them():
    setup = "module load cuda\n  #SBATCH --qos=high -C 'a b' --exclusive # why\nmodule list"
    text = render("slurm", "--setup", setup, SCRIPT)
    assert directives(text)[-3:] == ["--qos=high", '-C "a b"', "--exclusive"]
    assert "\nmodule load cuda\nmodule list\n" in text


def test_flags_extend_the_config_file_and_the_last_value_of_an_option_wins():
    Path("site.yaml").write_text("sbatch: [--qos=low, --reservation=class, -o logs/%j.out]")
    requested = directives(render("slurm", "--config", "site.yaml", "--sbatch=-q high", SCRIPT))
    assert {"-q high", "--reservation=class", "-o logs/%j.out"} <= set(requested)
    assert not [line for line in requested if line.startswith(("--qos", "--output"))]


def test_the_srun_command_with_a_container():
    flags = ["--container=~/my $(images)/t.sif", "--srun=--label", "--srun=--comment=`a` b"]
    flags += ["--torchrun=--max-restarts=3", "--torchrun", "--tee 3", "-m", "project.train"]
    words, variables = srun_arguments_and_env(render("slurm", *flags, "--", "-m", "x"))
    image = f"{os.environ['HOME']}/my $(images)/t.sif"
    assert words[2:9] == [
        "--label",
        "--comment=`a` b",
        "apptainer",
        "exec",
        "--nv",
        image,
        "torchrun",
    ]
    assert words[-8:] == ["--max-restarts=3", "--tee", "3", "-m", "--", "project.train", "-m", "x"]
    assert variables["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] == "1"


@pytest.mark.parametrize(
    "flags, seconds",
    [
        ([], "120"),
        (["--time=4m"], "60"),
        (["--sbatch=--signal=B:USR1@900"], "900"),
        (["--env=TORCH_ELASTIC_SHUTDOWN_TIMEOUT=5"], "5"),
    ],
)
def test_torchrun_waits_as_long_as_slurm_does(flags, seconds):
    _, variables = srun_arguments_and_env(render("slurm", *flags, SCRIPT))
    assert variables["TORCH_ELASTIC_SHUTDOWN_TIMEOUT"] == seconds


@pytest.mark.parametrize("form", ["k8s-job", "pytorchjob"])
def test_torchrun_waits_as_long_as_the_kubelet_does(form):
    (pod,) = parts_with("containers", render(form, "--no-volume", SCRIPT))
    variables = {entry["name"]: entry["value"] for entry in pod["containers"][0]["env"]}
    assert int(variables["TORCH_ELASTIC_SHUTDOWN_TIMEOUT"]) == pod["terminationGracePeriodSeconds"]


@pytest.mark.parametrize("form", KUBERNETES)
def test_site_settings_reach_every_object_and_pod(form):
    text = render(form, "--config", SITE_SETTINGS, "--no-volume", SCRIPT)
    for item in yaml.safe_load_all(text):
        assert item["metadata"]["namespace"] == "team-a"
        assert item["metadata"]["labels"]["kueue.x-k8s.io/queue-name"] == "gpus"
    assert "-l ddp-job=train-resumable -n team-a\n" in text
    pods = parts_with("containers", text)
    assert pods and all(pod["imagePullSecrets"] == [{"name": "registry"}] for pod in pods)
    assert all(pod["securityContext"] == {"fsGroup": 1000660000} for pod in pods)
    for container in containers_in(text):
        secret = {"secretKeyRef": {"name": "tokens", "key": "hub.txt"}}
        assert {"name": "HF_TOKEN", "valueFrom": secret} in container["env"]
        amounts = container.get("resources") or container["resourcesPerNode"]
        assert amounts["limits"]["rdma/ib"] == "1"
        assert amounts["limits"]["cpu"] == amounts["requests"]["cpu"]
        assert ("--max-restarts=3" in container["command"]) == (form != "k8s-pods")


@pytest.mark.parametrize("form", FORMS)
def test_each_key_is_a_flag_that_changes_the_file_or_gets_a_warning(form, cli):
    described = yaml.load((ROOT / "tests/formats/v1/job.yaml").read_text(), yaml.BaseLoader)
    described |= yaml.load(SITE_SETTINGS.read_text(), yaml.BaseLoader)
    described |= {"file": ["notes.txt"], "requeue": "no", "procs_per_node": "2", "nodes": "3"}
    Path("notes.txt").touch()
    no_volume = ["--no-volume"] if form in KUBERNETES else []
    plain = cli("job", form, "--gpus-per-node=1", *no_volume, SCRIPT)[1]
    for key in SETTINGS.keys() - {"module", "in_image", "no_volume"}:
        value = described[key]
        if isinstance(value, dict):
            entries = [f"{name}={text}" for name, text in value.items()]
        else:
            entries = value if isinstance(value, list) else [value]
        gpus = {"gpus_per_node": [], "procs_per_node": ["--gpus-per-node=2"]}
        rest = [
            *gpus.get(key, ["--gpus-per-node=1"]),
            *([] if key == "volume" else no_volume),
            SCRIPT,
        ]
        flag = f"--{key.replace('_', '-')}"
        code, text, errors = cli("job", form, *(f"{flag}={entry}" for entry in entries), *rest)
        assert code == 0 and (text == plain) == (f"warning: {flag} has no effect" in errors), key
        Path("one.yaml").write_text(yaml.safe_dump({key: value}))
        _, from_file, errors = cli("job", form, "--config", "one.yaml", *rest)
        assert from_file == text and "no effect" not in errors, key


@pytest.mark.parametrize(
    "flags, message",
    [
        ("slurm --restarts 2 --requeue no", "not requeued"),
        ("slurm --sbatch=--gres=gpu:4", "only one rank per node"),
    ],
)
def test_doubtful_flags_get_a_warning(cli, flags, message):
    code, _, errors = cli("job", *flags.split(), SCRIPT)
    assert code == 0 and re.search(f"(?m)^warning: .*{message}", errors)


def test_a_trainjob_can_save_to_its_volume_and_use_the_runtime_image(cli):
    flags = ("--volume", "results", "--runtime", "TrainingRuntime/ours")
    _, text, errors = cli("job", "trainjob", *flags, SCRIPT, "--", "--out=/data/a")
    spec = objects_in(text, "TrainJob")[0]["spec"]
    assert spec["runtimeRef"] == {"name": "ours", "kind": "TrainingRuntime"}
    assert "image" not in spec["trainer"] and not errors


@pytest.mark.parametrize("restarts", [0, 1, 5])
def test_a_pytorchjob_allows_its_restarts_and_then_frees_its_gpus(restarts):
    text = render("pytorchjob", "--nodes", 2, "--restarts", restarts, "--no-volume", SCRIPT)
    policy = objects_in(text, "PyTorchJob")[0]["spec"]["runPolicy"]
    # The operator fails a job once the restarts of all its pods together reach the limit.
    assert 2 * restarts < policy["backoffLimit"] <= 2 * (restarts + 1)
    assert policy["cleanPodPolicy"] == "Running"


@pytest.mark.parametrize(
    "form, flags, message",
    [
        ("slurm", ["--sbatch=qos=high"], "start with -"),
        ("slurm", ["--sbatch=--qos=a\n#SBATCH --nodes=9"], "each on one line"),
        ("slurm", ["--sbatch=--qos=high --exclusive"], "one option in each"),
        ("slurm", ["--sbatch=-N4"], "Use --nodes"),
        ("slurm", ["--setup=#SBATCH --ntasks-per-node 4"], "Use --nodes"),
        ("slurm", ["--setup=#SBATCH --comment='a"], "Cannot read"),
        ("slurm", ["--sbatch=-m arbitrary"], "Use --nodes"),
        ("slurm", ["--gpus-per-node=4", "--sbatch=--gres=gpu:2"], "ask for 2 GPU(s)"),
        ("slurm", ["--sbatch=--export=T=hunter2 --exclusive"], "one option in each"),
        ("slurm", ["--setup=#SBATCH --export='T=hunter2"], "Cannot read"),
        ("slurm", ["--env=T: hunter2=="], "unlike entry 1"),
        ("slurm", ["--srun=-n 8"], "Use --nodes"),
        ("slurm", ["--torchrun=--nproc_per_node=8"], "--procs-per-node"),
        ("slurm", ["--gpu-type=a100"], "Add --gpus-per-node"),
        ("slurm", ["--gpu-type=a100:2"], "with no count"),
        ("slurm", ["--container=--fakeroot"], "a path such as"),
        ("slurm", ["--time=10:5"], "for hours and minutes"),
        ("slurm", [f"--cpu={'9' * 400}"], "a number of cores"),
        ("slurm", [f"--memory={'9' * 400}G"], "with a unit"),
        ("slurm", ["-m", "train"], "Both"),
        ("k8s-job", ["--namespace=Team A"], "lower-case"),
        ("k8s-job", ["--label=ddp-job=x"], "use --name"),
        ("k8s-job", ["--label=team"], "no ="),
        ("k8s-job", ["--secret-env=TOKEN=hunter2"], "TOKEN=SECRET:KEY"),
        ("k8s-job", ["--secret-env=A=s:k", "--env=A=hunter2"], "in both"),
        ("k8s-job", ["--resource=nvidia.com/gpu=1"], "--gpus-per-node"),
        ("k8s-job", ["--resource=rdma/ib=one"], "amounts such as"),
        ("k8s-job", ["--fs-group=staff"], "a whole number"),
    ],
)
def test_errors_are_one_line_and_never_show_a_secret(cli, form, flags, message):
    code, out, errors = cli("job", form, *flags, SCRIPT)
    assert (code, out, errors.count("\n")) == (2, "", 1) and message in errors
    assert "hunter2" not in errors
