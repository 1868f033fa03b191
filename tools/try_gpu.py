"""`make test-gpu`: every test that one GPU can run, then the timings.

It installs nothing and needs no network. The tests mostly wait for Python and CUDA to start, so
several run at once, each in a pytest of its own.
"""

import os
import platform
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from xml.etree import ElementTree

import torch

from ddp_tutorial.machine import usable_cores

ROOT = Path(__file__).parents[1]
FILES = ["tests/test_gpu_templates.py", "tests/test_gpu.py", "tests/test_gpu_errors.py"]
PYTEST = [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", "-q", "--tb=short"]
TEST_TIMEOUT = 600
MAX_PARALLEL_TESTS = 8
GPU_BYTES_PER_TEST = 4 * 2**30  # Two ranks' CUDA contexts, or one ResNet-50.


def collect() -> list[str]:
    done = subprocess.run([*PYTEST, "--collect-only", *FILES], capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stdout + done.stderr)
    names = [
        line for line in done.stdout.splitlines() if line.startswith("tests/") and "::" in line
    ]
    return sorted(names, key=lambda name: "two_nccl_ranks" not in name)  # The longest first.


def run_test(name: str) -> str:
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "report.xml")
        command = [*PYTEST, name, f"--junitxml={report}", f"--basetemp={folder}/work"]
        try:
            done = subprocess.run(command, capture_output=True, text=True, timeout=TEST_TIMEOUT)
        except subprocess.TimeoutExpired:
            return f"**failed**: timed out after {TEST_TIMEOUT} s"
        if done.returncode:
            print(done.stdout + done.stderr, file=sys.stderr)
            return "**failed**"
        skipped = ElementTree.parse(report).find(".//skipped")
    return "passed" if skipped is None else f"not run: {skipped.get('message')}"


def describe_machine() -> str:
    nccl = ".".join(map(str, torch.cuda.nccl.version()))
    software = f"Python {platform.python_version()}, torch {torch.__version__}, NCCL {nccl}"
    return f"{torch.cuda.get_device_name()}, {usable_cores()} cores; {software}"


def main() -> int:
    if not torch.cuda.is_available():
        sys.exit("torch sees no GPU here. To simulate one: make test-gpu STAND_IN_GPUS=1")
    os.chdir(ROOT)
    start, names = time.monotonic(), collect()
    fit_on_gpu = torch.cuda.get_device_properties(0).total_memory // GPU_BYTES_PER_TEST
    parallel_tests = max(1, min(MAX_PARALLEL_TESTS, usable_cores(), fit_on_gpu))
    print(f"{describe_machine()}\n\n| Test | Result |\n|---|---|", flush=True)
    failed = False
    with ThreadPoolExecutor(parallel_tests) as pool:
        for name, result in zip(names, pool.map(run_test, names)):
            title, _, case = name.partition("::test_")[2].removesuffix("]").partition("[")
            label = title.replace("_", " ") + (f" (`{case}`)" if case else "")
            print(f"| {label} | {result} |", flush=True)
            failed |= result.startswith("**failed")
    print(flush=True)
    failed |= subprocess.run([sys.executable, "benchmarks/gpu_speed.py"]).returncode != 0
    print(f"\nAll this took {(time.monotonic() - start) / 60:.1f} minutes.")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
