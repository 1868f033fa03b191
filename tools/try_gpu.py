"""`make test-gpu`: every test that one GPU can run, the lessons, and the GPU benchmarks.

python tools/try_gpu.py [PART ...]

It installs nothing and needs no network. Each part is planned to take under 8 minutes on 16 cores.
"""

import importlib.metadata
import importlib.util
import os
import platform
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from xml.etree import ElementTree

import torch

from ddp_tutorial.course.init import init_course
from ddp_tutorial.course.lessons import course_notebooks
from ddp_tutorial.machine import usable_cores

ROOT = Path(__file__).resolve().parents[1]
PYTEST = [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", "-q", "--tb=short"]
NBCLIENT = [sys.executable, "-c", "from nbclient.cli import main; main()"]
TIMEOUT = 600  # Seconds, for one test or one lesson.
MAX_PARALLEL_TESTS = 8
GPU_BYTES_PER_TEST = 4 * 2**30  # Two ranks' CUDA contexts, or one ResNet-50.
FAILED = "**failed**"


def run_command(command: list[str], environment: dict[str, str] | None = None) -> str:
    """Return "passed", or show the command's output and return how it failed."""
    try:
        done = subprocess.run(
            command, env=environment, capture_output=True, text=True, timeout=TIMEOUT
        )
    except subprocess.TimeoutExpired:
        return f"{FAILED}: timed out after {TIMEOUT} s"
    if done.returncode:
        print(done.stdout + done.stderr, file=sys.stderr)
        return FAILED
    return "passed"


def print_results(heading: str, labels: Iterable[str], results: Iterable[str]) -> bool:
    """Print each result as it arrives. Return True if none has failed."""
    print(f"| {heading} | Result |\n|---|---|", flush=True)
    passed = True
    for label, result in zip(labels, results):
        print(f"| {label} | {result} |", flush=True)
        passed &= not result.startswith(FAILED)
    return passed


def collect_tests(files: list[str]) -> list[str]:
    done = subprocess.run([*PYTEST, "--collect-only", *files], capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stdout + done.stderr)
    names = [
        line for line in done.stdout.splitlines() if line.startswith("tests/") and "::" in line
    ]
    return sorted(names, key=lambda name: "two_nccl_ranks" not in name)  # The longest first.


def label_of_test(name: str) -> str:
    title, _, case = name.partition("::test_")[2].removesuffix("]").partition("[")
    return title.replace("_", " ") + (f" (`{case}`)" if case else "")


def run_test(name: str) -> str:
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "report.xml")
        result = run_command([*PYTEST, name, f"--junitxml={report}", f"--basetemp={folder}/work"])
        if result.startswith(FAILED):
            return result
        skipped = ElementTree.parse(report).find(".//skipped")
    return result if skipped is None else f"not run: {skipped.get('message')}"


def run_tests(files: list[str]) -> bool:
    """The tests mostly wait for Python and CUDA to start, so several run at once."""
    names = collect_tests(files)
    fit_on_gpu = torch.cuda.get_device_properties(0).total_memory // GPU_BYTES_PER_TEST
    parallel_tests = max(1, min(MAX_PARALLEL_TESTS, usable_cores(), fit_on_gpu))
    with ThreadPoolExecutor(parallel_tests) as pool:
        return print_results("Test", map(label_of_test, names), pool.map(run_test, names))


def select_notebooks(first: str, stop: str | None) -> list[Path]:
    """The workshop's notebooks have no number, so they sort after the last lesson."""
    notebooks = [path for path in course_notebooks() if path.name >= first]
    return [path for path in notebooks if stop is None or path.name < stop]


def run_notebook(notebook: Path) -> str:
    """Execute a notebook in a copy of the course, so that it writes nothing in the checkout."""
    if not importlib.util.find_spec("nbclient"):
        return "not run: needs nbclient"
    with tempfile.TemporaryDirectory() as folder:
        course = Path(folder, "course")
        with redirect_stdout(None):
            init_course(course)
        # Hide the user's own Jupyter kernels, which may belong to another environment.
        environment = os.environ | {"JUPYTER_DATA_DIR": folder}
        if not any(importlib.metadata.distributions(name="ddp-tutorial")):
            # Lessons call the command line, which looks up the version of its own package.
            metadata = Path(folder, "ddp_tutorial-0.dist-info/METADATA")
            metadata.parent.mkdir()
            metadata.write_text("Name: ddp-tutorial\nVersion: 0\n")
            environment["PYTHONPATH"] += os.pathsep + folder
        return run_command([*NBCLIENT, str(course / notebook.relative_to(ROOT))], environment)


def run_lessons(first: str, stop: str | None) -> bool:
    """Run one at a time, because some lessons measure their own speed."""
    notebooks = select_notebooks(first, stop)
    return print_results("Lesson", [path.stem for path in notebooks], map(run_notebook, notebooks))


def run_benchmark(script: str, rounds: int, packages: Iterable[str] = ()) -> bool:
    if missing := [name for name in packages if not importlib.util.find_spec(name)]:
        print(f"Not run: needs {' and '.join(missing)}.")
        return True
    return subprocess.run([sys.executable, f"benchmarks/{script}", str(rounds)]).returncode == 0


PARTS: dict[str, Callable[[], bool]] = {
    "templates": partial(run_tests, ["tests/test_gpu_templates.py"]),
    "helper": partial(run_tests, ["tests/test_gpu.py", "tests/test_gpu_errors.py"]),
    "profile": partial(run_tests, ["tests/test_gpu_profile.py"]),
    "lessons-1": partial(run_lessons, "00", "05"),
    "lessons-2": partial(run_lessons, "05", "08"),
    "lessons-3": partial(run_lessons, "08", "13"),
    "lessons-4": partial(run_lessons, "13", "16"),
    "lessons-5": partial(run_lessons, "16", None),
    "speed": partial(run_benchmark, "gpu_speed.py", 1),
    "speed-lm": partial(run_benchmark, "lm_speed.py", 10),
    "speed-finetune": partial(
        run_benchmark, "finetune_speed.py", 3, packages=["transformers", "accelerate"]
    ),
}


def describe_machine() -> str:
    nccl = ".".join(map(str, torch.cuda.nccl.version()))
    software = f"Python {platform.python_version()}, torch {torch.__version__}, NCCL {nccl}"
    return f"{torch.cuda.get_device_name()}, {usable_cores()} cores; {software}"


def main(parts: list[str]) -> None:
    for part in parts:
        if part not in PARTS:
            sys.exit(f"There is no part {part!r}. Choose from {', '.join(PARTS)}.")
    if not torch.cuda.is_available():
        sys.exit("torch sees no GPU here. To simulate one: make test-gpu STAND_IN_GPUS=1")
    os.chdir(ROOT)
    print(describe_machine())
    failed_parts = []
    for part in parts:
        print(f"\n## {part}\n", flush=True)
        start = time.monotonic()
        if not PARTS[part]():
            failed_parts.append(part)
        print(f"\nThis part took {(time.monotonic() - start) / 60:.1f} minutes.")
    if failed_parts:
        sys.exit(f"These parts failed: {', '.join(failed_parts)}.")


if __name__ == "__main__":
    main(sys.argv[1:] or list(PARTS))
