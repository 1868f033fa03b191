import os
import signal
from pathlib import Path

import pytest
import torch

from ddp_tutorial.machine import PASSIVE_OPENMP

# Tests share their cores with the ranks that they start.
torch.set_num_threads(1)
os.environ.update(PASSIVE_OPENMP)
# A shell starts background jobs with SIGINT ignored, and the processes that we interrupt in tests
# would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
QUICK_START = str(Path(__file__).with_name("quick_start"))
os.environ["PYTHONPATH"] = os.pathsep.join(
    filter(None, [os.environ.get("PYTHONPATH"), QUICK_START])
)


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests marked slow")
    parser.addoption(
        "--needing-gpus", type=int, help="only the tests that need exactly this many GPUs"
    )


def pytest_collection_modifyitems(config, items):
    if wanted := config.getoption("--needing-gpus"):
        items[:] = [i for i in items if any(m.args == (wanted,) for m in i.iter_markers("gpu"))]


def pytest_runtest_setup(item):
    if item.get_closest_marker("slow") and not item.config.getoption("--slow"):
        pytest.skip("slow; add --slow")
    for marker in item.iter_markers("gpu"):
        if torch.cuda.device_count() < marker.args[0]:
            pytest.skip(f"needs {marker.args[0]} CUDA GPU(s); torch sees fewer")


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    """No test writes in the checkout."""
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def cli(capsys):
    """Run `ddp-tutorial` in this process, and return its exit code, output and errors."""
    from ddp_tutorial.cli import main

    def call(*args):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main([str(arg) for arg in args])
        return stop.value.code, *capsys.readouterr()

    return call
