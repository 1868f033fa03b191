"""Runs the GPU tests without a GPU, under the strict CUDA stand-in in `stand_in/`."""

import os
import re
import runpy
import subprocess
from pathlib import Path

import pytest

from support import ROOT, linux
from support.environments import environment_with_only
from support.lessons import LESSONS

pytestmark = [linux, pytest.mark.slow]
# The packages that `make test-gpu` may rely on, plus the two that only one template needs each.
PACKAGES = ("torch", "torchvision", "pytest", "cloudpickle", "psutil", "webdataset", "transformers")
GPU_TESTS = sorted((ROOT / "tests").glob("test_gpu*.py"))


@pytest.mark.parametrize("gpus", [1, 2])
def test_the_gpu_tests_marked_warm_pass(gpus):
    python = environment_with_only(Path("minimal").absolute(), PACKAGES)
    environment = {
        **os.environ,
        "STAND_IN_GPUS": str(gpus),
        "PYTHONPATH": f"{ROOT}:{ROOT}/tests/stand_in",
    }
    environment.pop("CUDA_VISIBLE_DEVICES", None)
    environment.pop("PYTEST_ADDOPTS", None)
    command = [python, "-m", "pytest", "-q", "-p", "no:cacheprovider", "--tb=short"]
    command += ["--durations=10", f"--basetemp={Path('work').absolute()}"]
    command += ["-m", "warm", f"--needing-gpus={gpus}", *GPU_TESTS]

    result = subprocess.run(command, env=environment, capture_output=True, text=True)

    print(result.stdout, result.stderr)
    assert result.returncode == 0
    summary_without_skips = r"(?m)^\d+ passed(, \d+ (deselected|warnings?))* in "
    assert re.search(summary_without_skips, result.stdout)


def test_the_parts_of_make_test_gpu_hold_each_gpu_test_and_each_lesson_once():
    tool = runpy.run_path(str(ROOT / "tools/try_gpu.py"))
    test_files = []
    notebooks = []
    for name, part in tool["PARTS"].items():
        if name.startswith("lessons"):
            notebooks += tool["select_notebooks"](*part.args)
        elif not name.startswith("speed"):
            test_files += part.args[0]
    assert sorted(ROOT / file for file in test_files) == GPU_TESTS
    assert sorted(notebooks) == sorted(LESSONS)
