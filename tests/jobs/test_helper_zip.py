"""A script that imports ddp_tutorial gets the helper as a zip file on its PYTHONPATH."""

import io
import os
import re
import shutil
import zipfile
from pathlib import Path

import pytest

from ddp_tutorial.cluster import helper_zip, pods
from ddp_tutorial.cluster.configmap import MAX_JSON_BYTES, json_size
from ddp_tutorial.cluster.rehearsal import (
    containers_in,
    objects_in,
    parts_with,
    unpack_files,
)
from ddp_tutorial.cluster.settings import KUBERNETES
from ddp_tutorial.launching.shell import run
from support import SCRIPTS, linux, words
from support.environments import environment_with_only
from support.jobs import render, write_files

ZIP = "/files/ddp_tutorial.zip"
# One process runs all three scripts, so that torch is imported only once.
RUN_SCRIPTS = """
import runpy, sys

def run(script):
    sys.argv = [script, "1"]
    runpy.run_path(f"files/{script}", run_name="__main__")

run("05_multi_node.py")
run("06_fault_tolerance.py")
assert not {"webdataset", "braceexpand"} & sys.modules.keys(), "The stock image lacks these."
run("07_webdataset.py")
"""


@pytest.fixture(autouse=True)
def project(own_folder):
    files = {
        "train.py": "from ddp_tutorial import fit\n",
        "numbered.py": (SCRIPTS / "06_fault_tolerance.py").read_text(),
        "indirect.py": "import train\n",
        "uses_library.py": "import library\n",
        "src/library/__init__.py": "import ddp_tutorial.models\n",
        "src/library/broken.py": "def\n",
        "plain.py": "import torch\n",
        "launches.py": "from ddp_tutorial import fit, launch\n",
        "streams.py": "from ddp_tutorial import stream_shards\n",
        "vendored/ddp_tutorial/__init__.py": "",
    }
    write_files(".", files)


@pytest.fixture
def tiny_zip(monkeypatch):
    """For tests that ignore the zip file's content, which PyYAML is slow to write and read."""
    monkeypatch.setattr(pods, "build_helper_zip", lambda: b"zip")


def python_path(manifest):
    variables = {entry["name"]: entry.get("value") for entry in containers_in(manifest)[0]["env"]}
    return variables.get("PYTHONPATH")


@linux
def test_the_numbered_scripts_train_where_the_package_is_not_installed():
    python = environment_with_only(Path("env").absolute(), ["torch", "torchvision", "webdataset"])
    assert "No module named" in run(words(python, "-c", "import ddp_tutorial"), fails=True)

    for script in ("05_multi_node.py", "06_fault_tolerance.py", "07_webdataset.py"):
        manifest = render("k8s-job", "--no-volume", SCRIPTS / script)
        assert python_path(manifest) == ZIP
        unpack_files(manifest, Path("files"))
    path = f"PYTHONPATH=files/ddp_tutorial.zip:{os.environ['PYTHONPATH']}"
    output = run(words("CUDA_VISIBLE_DEVICES=", path, python, "-c", RUN_SCRIPTS))
    assert output.count("Data: synthetic") == 3
    accuracies = re.findall(r"Test accuracy: ([\d.]+)", output)
    assert len(accuracies) == 3 and min(map(float, accuracies)) > 0.5


@pytest.mark.parametrize("form", KUBERNETES)
def test_every_form_mounts_the_zip_and_says_that_the_data_is_synthetic(form, cli, tiny_zip):
    flags = ("--nodes=2", "--env=PYTHONPATH=/mine", "--no-volume")
    _, manifest, errors = cli("job", form, *flags, "train.py")
    assert python_path(manifest) == f"/mine:{ZIP}"
    assert errors.count("\n") == 1 and "the default data is synthetic" in errors

    config_maps = [item["metadata"] for item in objects_in(manifest, "ConfigMap")]
    assert [item["labels"] for item in config_maps] == [{"ddp-job": "train"}] * 2
    volumes = parts_with("projected", manifest)
    assert len(volumes) == len(containers_in(manifest))
    for volume in volumes:
        mounted = [source["configMap"]["name"] for source in volume["projected"]["sources"]]
        assert mounted == [item["name"] for item in config_maps]


@pytest.mark.parametrize(
    "arguments, expected",
    [
        ("train.py", ZIP),
        ("--image ours numbered.py", ZIP),
        ("--image ours train.py", None),
        ("--image pytorch/pytorch:2.11.0-cuda12.8-cudnn9-runtime train.py", ZIP),
        ("--file train.py indirect.py", ZIP),
        ("--file src/library uses_library.py", ZIP),
        ("--file train.py -m train", f"/files:{ZIP}"),
        ("plain.py", None),
        ("--in-image train.py", None),
        ("--in-image --file train.py indirect.py", "/files"),
        ("--file vendored/ddp_tutorial train.py", None),
        # These need more than the helper, and the zip file would hide the image's package.
        ("launches.py", None),
        ("--file plain.py -m ddp_tutorial -- doctor", "/files"),
    ],
)
def test_when_the_zip_is_sent(arguments, expected, tiny_zip):
    manifest = render("k8s-job", "--no-volume", *arguments.split())
    assert python_path(manifest) == expected
    assert ("ddp_tutorial.zip" in manifest) == (ZIP in (expected or ""))


@pytest.mark.parametrize(
    "arguments, message",
    [
        ("k8s-job --no-volume launches.py", "needs all of ddp_tutorial"),
        ("k8s-job --no-volume streams.py", "the stock image has no webdataset"),
        ("k8s-job --no-volume --secret-env PYTHONPATH=a:b train.py", f"add {ZIP} to it yourself"),
        ("slurm --container torch.sif train.py", ":/helper/ddp_tutorial"),
    ],
)
def test_an_import_that_may_fail_on_the_cluster_is_reported(arguments, message, cli, tiny_zip):
    code, _, errors = cli("job", *arguments.split())
    assert code == 0 and message in errors


def test_the_zip_fits_in_a_config_map_and_takes_no_space_from_the_users_files():
    assert json_size(helper_zip.build_helper_zip()) < MAX_JSON_BYTES
    Path("table.txt").write_text("x" * 250_000)
    assert ZIP in render("k8s-job", "--no-volume", "--file", "table.txt", "train.py")


def test_the_zip_depends_only_on_the_helpers_source(monkeypatch):
    original = helper_zip.build_helper_zip()
    names = zipfile.ZipFile(io.BytesIO(original)).namelist()
    assert all(name.endswith(".py") for name in names)

    copy = Path("copy")
    shutil.copytree(helper_zip.PACKAGE_FOLDER, copy, ignore=shutil.ignore_patterns("course"))
    write_files(copy, {"data/.ipynb_checkpoints/old.py": "", "launching/new.py": ""})
    world = copy / "world.py"
    world.write_bytes(world.read_bytes().replace(b"\n", b"\r\n"))
    world.chmod(0o600)
    os.utime(world, (10**9, 10**9))
    monkeypatch.setattr(helper_zip, "PACKAGE_FOLDER", copy)
    assert helper_zip.build_helper_zip() == original
