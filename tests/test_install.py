"""What `make` installs. The package index in these tests is a mock on loopback."""

import importlib.metadata
import os
import re
import runpy
import shutil
import subprocess
import sys
import threading
import zipfile
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from ddp_tutorial.launching.shell import free_port
from support import ROOT, require

TOOL = "tools/install_cpu_torch.py"
needs_cpu_only_linux = pytest.mark.skipif(
    sys.platform != "linux" or runpy.run_path(str(ROOT / TOOL))["has_nvidia_driver"](),
    reason="needs Linux with no NVIDIA driver",
)
# A project that pip can install with no index: its build backend copies a ready wheel.
PYPROJECT = '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n'
BACKEND = """
import glob, shutil
def build_editable(folder, *args, **options):
    (wheel,) = glob.glob("course-*.whl")
    shutil.copy(wheel, folder)
    return wheel
"""


def write_wheel(folder, name, version, needs=()):
    Path(folder).mkdir(parents=True, exist_ok=True)
    info = f"{name}-{version}.dist-info"
    metadata = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
    metadata += ["Provides-Extra: frameworks", *(f"Requires-Dist: {need}" for need in needs)]
    with zipfile.ZipFile(f"{folder}/{name}-{version}-py3-none-any.whl", "w") as wheel:
        wheel.writestr(f"{name}/__init__.py", "")
        wheel.writestr(f"{info}/METADATA", "\n".join(metadata))
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        wheel.writestr(f"{info}/RECORD", "")


@pytest.fixture(autouse=True)
def plain_pip(monkeypatch):
    """Clear pip's settings, and send requests for any other host to a closed local port."""
    for name in list(os.environ):
        if name.upper().startswith(("PIP_", "MAKE")) or name.upper().endswith("_PROXY"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
    monkeypatch.setenv("PIP_DISABLE_PIP_VERSION_CHECK", "1")
    monkeypatch.setenv("PIP_NO_CACHE_DIR", "1")
    monkeypatch.setenv("https_proxy", f"http://127.0.0.1:{free_port()}")


@pytest.fixture
def index(tmp_path):
    for name in ("torch", "torchvision"):
        write_wheel(f"index/{name}", name, "9.0+cpu")
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path / "index")
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def make_install(index, needs=()):
    """Run `make install`. Return its output and the packages that it installed."""
    require(shutil.which("make"), "make")
    Path("tools").mkdir(exist_ok=True)
    for name in ("Makefile", TOOL):
        shutil.copy(ROOT / name, name)
    Path("pyproject.toml").write_text(PYPROJECT)
    Path("backend.py").write_text(BACKEND)
    write_wheel(".", "course", "1.0", needs)
    make = ["make", "install", f"PYTHON={sys.executable}", f"TORCH_CPU_INDEX={index}"]
    done = subprocess.run(make, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    installed = {path.stem for path in Path(".venv").glob("lib/*/site-packages/*.dist-info")}
    return done.stdout, {name for name in installed if name.startswith(("torch", "course"))}


def extras_installed_by(target):
    """Return the extras that `make TARGET` would install in a new checkout."""
    require(shutil.which("make"), "make")
    for name in ("Makefile", "pyproject.toml"):
        shutil.copy(ROOT / name, name)
    commands = subprocess.check_output(["make", "--dry-run", target], text=True)
    pip_commands = [line for line in commands.splitlines() if "pip install" in line]
    matches = [re.search(r"pip install -e '\.\[(\w+)\]'$", line) for line in pip_commands]
    assert all(matches), pip_commands
    return {match[1] for match in matches}


@pytest.mark.parametrize("target", ["lab", "run"])
def test_learners_do_not_get_the_linters_or_browser_tools(target):
    assert extras_installed_by(target) == {"frameworks"}
    requirements = [Requirement(text) for text in importlib.metadata.requires("ddp-tutorial")]
    installed = {
        requirement.name
        for requirement in requirements
        if not requirement.marker or requirement.marker.evaluate({"extra": "frameworks"})
    }
    assert {"torch", "lightning"} <= installed
    assert not installed & {"ruff", "mypy", "playwright", "pytest"}


@pytest.mark.parametrize("target", ["test", "lint", "test-cluster"])
def test_developers_get_the_dev_extra(target):
    assert "dev" in extras_installed_by(target)


@needs_cpu_only_linux
@pytest.mark.slow
def test_the_cpu_build_is_installed_and_kept(index):
    output, installed = make_install(index, needs=["torch>=2.11", "torchvision"])
    assert installed == {"course-1.0", "torch-9.0+cpu", "torchvision-9.0+cpu"}
    assert "no NVIDIA driver" in output and "Could not" not in output


@needs_cpu_only_linux
@pytest.mark.slow
def test_an_unreachable_index_is_reported_and_make_continues():
    closed = f"http://127.0.0.1:{free_port()}"
    output, installed = make_install(closed)
    assert installed == {"course-1.0"} and f"Could not get the CPU build from {closed}" in output


@needs_cpu_only_linux
@pytest.mark.parametrize(
    "reason", ["none", "driver", "variable", "quiet variable", "file", "asked", "installed"]
)
def test_the_cpu_index_is_used_only_when_nothing_else_decides_the_build(
    reason, monkeypatch, tmp_path
):
    pip_calls, run = [], subprocess.run

    def run_all_but_installs(command, **options):
        if "install" not in command:
            return run(command, **options)
        pip_calls.append(command)
        return subprocess.CompletedProcess(command, 0)

    monkeypatch.setattr(subprocess, "run", run_all_but_installs)
    monkeypatch.setattr(sys, "argv", [TOOL, "" if reason == "asked" else "http://127.0.0.1"])
    if reason != "installed":
        monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    if reason == "driver":
        Path("nvidia-smi").touch(0o755)
        monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    elif reason == "variable":
        monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path))
    elif reason == "quiet variable":
        monkeypatch.setenv("PIP_INDEX_URL", "http://127.0.0.1/mirror")
        monkeypatch.setenv("PIP_QUIET", "2")
    elif reason == "file":
        mirror = "[install]\nindex_url = http://127.0.0.1/mirror\n"
        Path("pip.conf").write_text(f"[global]\nquiet = 1\n{mirror}")
        monkeypatch.setenv("PIP_CONFIG_FILE", "pip.conf")
    runpy.run_path(str(ROOT / TOOL), run_name="__main__")
    assert len(pip_calls) == (reason == "none")
