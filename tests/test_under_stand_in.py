"""The GPU tests, with no GPU: under the strict stand-in for CUDA in `stand_in/`."""

import os
import re
import subprocess
from pathlib import Path

import pytest

from support import ROOT, linux
from support.environments import environment_with_only

pytestmark = [linux, pytest.mark.slow]
# All that `make test-gpu` may count on, and webdataset for the streaming template.
PACKAGES = ("torch", "torchvision", "pytest", "cloudpickle", "psutil", "webdataset")


def under_stand_in(gpus, *words):
    python = environment_with_only(Path("bare").absolute(), PACKAGES)
    variables = {"STAND_IN_GPUS": str(gpus), "PYTHONPATH": f"{ROOT}:{ROOT}/tests/stand_in"}
    not_for_it = ("CUDA_VISIBLE_DEVICES", "PYTEST_ADDOPTS")
    inherited = {name: text for name, text in os.environ.items() if name not in not_for_it}
    command = [python, "-m", "pytest", "-q", "-p", "no:cacheprovider", "--tb=short"]
    command += [f"--basetemp={Path('work').absolute()}", *words]
    done = subprocess.run(command, env=inherited | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert re.search(r"(?m)^\d+ passed(, \d+ (deselected|warnings?))* in ", done.stdout), (
        done.stdout
    )


@pytest.mark.parametrize("gpus", [1, 2])
@pytest.mark.parametrize("file", ["test_gpu.py", "test_gpu_templates.py", "test_gpu_refusals.py"])
def test_the_warm_tests_pass(file, gpus):
    under_stand_in(gpus, ROOT / "tests" / file, "-m", "warm", f"--needing-gpus={gpus}")
