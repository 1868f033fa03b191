"""The files that reach the pods: projects, modules, and scripts that are already in the image."""

import os
import re
import shutil
import sys
from pathlib import Path

import pytest

from ddp_tutorial.cluster.rehearsal import container_command, containers_in, unpack_files
from ddp_tutorial.cluster.settings import KUBERNETES
from ddp_tutorial.launching.shell import run
from support.jobs import render, write_files

PROJECT = {
    "train.py": "import helper\nfrom models.net import SIZE\nprint('size', SIZE + helper.ONE)\n",
    "helper.py": "ONE = 1\n",
    "models/__init__.py": "",
    "models/net.py": "from . import layers\nSIZE = layers.WIDTH\n",
    "models/layers.py": "WIDTH = 41\n",
}


def pod_files(*words):
    """Map each path that the pods would see under /files to its content."""
    shutil.rmtree("../files", ignore_errors=True)
    folder = unpack_files(render("k8s-job", "--no-volume", *words), Path("../files"))
    files = [path for path in folder.rglob("*") if path.is_file()]
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


@pytest.fixture(autouse=True)
def project(own_folder, monkeypatch):
    write_files("project", PROJECT)
    monkeypatch.chdir("project")


@pytest.mark.parametrize("program", [["train.py"], ["-m", "train", "--file", "train.py"]])
def test_a_project_runs_from_the_config_map_alone(program, cli, monkeypatch):
    _, text, errors = cli(
        "job", "k8s-pods", "--no-volume", "--file", "helper.py", "--file", "models/", *program
    )
    monkeypatch.chdir("..")
    shutil.rmtree("project")
    replace = {"/files": unpack_files(text, Path("files")).absolute()}
    assert "size 42" in run(container_command(containers_in(text)[0], {}, replace))
    assert not errors


def test_files_arrive_byte_for_byte(capsys):
    unusual = {
        "assets/a b.txt": b"\xef\xbb\xbfwindows\r\n",
        "assets/a_b.txt": b"  $(HOME)\n---\n\n",
        "assets/é/weights.bin": bytes(range(256)),
        "assets/latin.txt": "é".encode("latin-1"),
        "assets/empty": b"",
    }
    write_files(".", unusual | {"assets/.env": "KEY=1", "assets/__pycache__/a.pyc": "x"})
    assert pod_files("--file", "assets", "-m", "elsewhere") == unusual
    assert "hidden files are left out unless --file names them: .env" in capsys.readouterr().err


@pytest.mark.parametrize(
    "words, paths",
    [
        ("--file . train.py", list(PROJECT)),
        ("--file models --file models/net.py -m models.net", list(PROJECT)[2:]),
        ("--file models/net.py train.py", ["train.py", "models/net.py"]),
        (
            "--file models/layers.py --file helper.py models/net.py",
            ["net.py", "layers.py", "helper.py"],
        ),
        ("--file src/library uses.py", ["uses.py", "library/core.py"]),
    ],
)
def test_paths_in_the_pod(words, paths):
    if "uses.py" in words:
        write_files(".", {"uses.py": "import library.core", "src/library/core.py": ""})
    assert sorted(pod_files(*words.split())) == sorted(paths)


@pytest.mark.parametrize(
    "words, missing",
    [
        ("train.py", ["helper.py", "models"]),
        ("--file helper.py --file models/__init__.py --file models/net.py train.py", ["models"]),
        ("-m models.net", ["models"]),
        ("-m models.net --in-image --image ours", []),
        ("helper.py", []),
    ],
)
def test_a_local_import_that_is_not_sent_gets_a_warning(cli, words, missing):
    write_files(".", {"helper.py": "import wandb, json\n", "wandb/run.log": ""})
    code, _, errors = cli("job", "k8s-job", "--no-volume", *words.split())
    assert code == 0 and all(line.startswith("warning: ") for line in errors.splitlines())
    assert re.findall("Add --file (.*)", errors) == missing
    assert not cli("job", "slurm", "train.py")[2]


@pytest.mark.parametrize(
    "words, missing",
    [
        ("--file . train.py", "timm, wandb"),
        ("--file . -m train", "timm, wandb"),
        ("--image pytorch/pytorch:2.11.0-cuda12.8-cudnn9-runtime train.py", "timm, wandb"),
        ("--image ours train.py", None),
        ("models/layers.py", None),
    ],
)
def test_a_package_that_the_stock_image_lacks_gets_a_warning(cli, words, missing):
    imports = "import json, numpy, torch.nn, wandb\nfrom timm.models import resnet\n"
    write_files(".", {"helper.py": imports})
    code, _, errors = cli("job", "k8s-job", "--no-volume", *words.split())
    reported = re.findall("warning: the stock image has no (.*), which", errors)
    assert code == 0 and reported == ([missing] if missing else [])


def test_an_argument_with_the_local_path_of_a_sent_file_gets_a_warning(cli):
    write_files(".", {"configs/a.yaml": "lr: 1"})
    words = "--no-volume --file configs helper.py -- --c=configs/a.yaml"
    errors = cli("job", "k8s-job", *words.split())[2]
    assert "the pods see configs/a.yaml as /files/configs/a.yaml" in errors


@pytest.mark.parametrize("form", KUBERNETES)
@pytest.mark.parametrize("words", [["/opt/app/go.py"], ["--in-image", "train.py"]])
def test_a_script_in_the_image_needs_no_config_map(form, words):
    text = render(form, "--image", "team/app:1", "--no-volume", *words)
    assert containers_in(text)[0]["command"][-1] == words[-1]
    assert "ConfigMap" not in text and "configMap" not in text and "/files" not in text


def test_slurm_runs_a_script_in_a_container_or_a_module_from_the_config_file():
    assert render("slurm", "--container", "a.sif", "/opt/go.py").endswith("-- /opt/go.py\n")
    Path("job.yaml").write_text("module: models.net")
    assert render("slurm", "--config", "job.yaml").endswith("-m -- models.net\n")
    assert render("slurm", "--config", "job.yaml", "train.py").endswith("    -- train.py\n")


@pytest.mark.parametrize(
    "words, message",
    [
        ("", "nothing to run"),
        ("/opt/app/go.py", "--in-image"),
        ("--image ours trian.py", "Cannot read the script"),
        ("--in-image --volume v go.py", "full path"),
        ("-m train.py", "no .py"),
        ("--file modles train.py", "modles is not a file or a folder"),
        ("--file pipe train.py", "pipe is not a file or a folder"),
        ("--file loop train.py", "not a file or a folder"),
        ("--file huge.bin train.py", "The largest is huge.bin"),
        ("--file many train.py", "over 1000 entries"),
        ("--file helper.py --file ../helper.py train.py", "would both be /files/helper.py"),
    ],
)
@pytest.mark.skipif(sys.platform == "win32", reason="needs pipes and symbolic links")
def test_an_invalid_program_or_file_is_rejected(cli, words, message):
    os.mkfifo("pipe")
    write_files(".", {f"many/{n}": "" for n in range(1001 if "many" in words else 1)})
    write_files(".", {"loop/a": "", "../helper.py": "", "huge.bin": ""})
    Path("loop/again").symlink_to(".")
    os.truncate("huge.bin", 2**34)
    code, out, errors = cli("job", "k8s-job", *words.split())
    assert (code, out, errors.count("\n")) == (2, "", 1) and message in errors


@pytest.mark.parametrize(
    "first, second, clash",
    [("a/data", "b/data", True), ("b/data", "a/data", True), ("a/data", "b/data2", False)],
)
def test_a_file_and_a_folder_cannot_share_a_path_in_the_pod(cli, first, second, clash):
    write_files(".", {"project/go.py": "", "a/data": "", "b/data/x": "", "b/data2/x": ""})
    os.chdir("project")
    files = ["--file", f"../{first}", "--file", f"../{second}"]
    code, _, errors = cli("job", "k8s-job", "--no-volume", *files, "go.py")
    assert (code, "would both be /files/data" in errors) == (2 if clash else 0, clash)


@pytest.mark.parametrize(
    "helper, resumes",
    [
        ("from ddp_tutorial import fit as train", True),
        ("import ddp_tutorial as d\nd.fit()", True),
        ("import signal\nsignal.signal(signal.SIGUSR1, print)", True),
        ("from signal import SIGUSR1", True),
        ("# Nothing here handles SIGUSR1.", False),
        ('"""from ddp_tutorial import fit, and SIGUSR1."""', False),
        ("from ddp_tutorial import evaluate\nscaler.fit()", False),
    ],
)
@pytest.mark.parametrize("program", [["train.py"], ["-m", "train"]])
def test_requeueing_is_guessed_from_the_projects_code(helper, resumes, program):
    Path("helper.py").write_text(helper)
    assert ("scontrol requeue" in render("slurm", *program)) == resumes
