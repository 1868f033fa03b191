"""Every template must work when it is copied by itself to a machine without this package."""

import ast
import functools
import runpy
import shutil
import sys
from pathlib import Path

import pytest

from ddp_tutorial import launch
from ddp_tutorial.launching.shell import run
from support import accuracy, load, words
from support.chats import random_chats, save_tiny_model, write_chats
from support.environments import environment_with_only
from support.templates import TEMPLATES, logged

each_template = pytest.mark.parametrize(
    "path", sorted(TEMPLATES.glob("*.py")), ids=lambda path: path.stem
)
needs_symlinks = pytest.mark.skipif(sys.platform == "win32", reason="needs symbolic links")

# Runs a script as `python SCRIPT ARGS` does, and then prints the names of the remaining threads.
RUN_AND_LIST_THREADS = """
import glob, runpy, sys
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
print([open(path).read() for path in glob.glob("/proc/self/task/*/comm")])
"""


def required_packages(path):
    others = {"train_streaming": ("webdataset",), "finetune_lm": ("transformers",)}
    return ("torch", *others.get(path.stem, ()))


def is_language_model(path):
    return path.stem.endswith("_lm")


def third_party_imports(path):
    """Includes the imports inside functions, which a short run might never call."""
    modules = set()
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            modules.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            modules.add(node.module)
    return {module.split(".")[0] for module in modules} - sys.stdlib_module_names


@pytest.fixture(scope="module")
def bare_python(tmp_path_factory):
    """A function that returns a Python that has only torchvision and the given packages."""

    @functools.cache
    def create(packages):
        python = environment_with_only(tmp_path_factory.mktemp("env"), (*packages, "torchvision"))
        for absent in ("ddp_tutorial", "nbclient"):
            assert "No module" in run(words(python, "-c", f"import {absent}"), fails=True)
        return python

    return create


@each_template
def test_it_begins_with_its_launch_commands_and_the_functions_to_replace(path):
    module = ast.parse(path.read_text())
    docstring = ast.get_docstring(module).lower()
    assert all(part in docstring for part in ("one gpu", "one node", "two nodes"))
    assert "left out" in docstring or path.stem == "train_lm"
    functions = [node.name for node in module.body if isinstance(node, ast.FunctionDef)]
    users_part = functions[: functions.index("parse_args")]
    if is_language_model(path):
        assert set(users_part[:2]) == {"build_model", "build_tokenizer"}
        assert users_part[2:] == ["build_optimizer", "learning_rate", "compute_loss"]
    else:
        assert users_part[:2] == ["build_model", "build_data"]
        assert users_part[-3:] == ["build_optimizer", "compute_loss", "compute_metric"]


@each_template
def test_it_imports_only_its_required_packages(path):
    installed_with_torchvision = set() if is_language_model(path) else {"filelock", "numpy"}
    assert third_party_imports(path) - installed_with_torchvision == set(required_packages(path))


@pytest.mark.slow
@needs_symlinks
@each_template
def test_it_learns_under_plain_python_in_a_bare_environment_and_exits_cleanly(path, bare_python):
    shutil.copy(path, ".")
    flags = ["--steps", 100] if path.stem == "train_lm" else ["--epochs", 2]
    if path.stem == "finetune_lm":
        (model,) = launch(save_tiny_model, nprocs=1)
        flags += ["--model", model, "--data", write_chats(random_chats(80)), "--lr", 0.01]
    python = bare_python(required_packages(path))
    output = run(words(python, "-c", RUN_AND_LIST_THREADS, path.name, *flags))

    *_, last_line, threads = output.splitlines()
    out = Path("runs", path.stem)
    if path.stem == "train_lm":
        assert logged(out, "test_loss")[-1][1] < 3.2  # An untrained model's is above 5.5.
    elif path.stem == "finetune_lm":
        assert logged(out, "loss")[-1][1] < 4.5 and (out / "model/config.json").is_file()
    else:
        assert "Epoch 1 | Steps: 128 | Loss: " in output
        assert last_line.startswith("Test accuracy") and accuracy(output) >= 0.75
        runpy.run_path(str(path))["build_model"]().load_state_dict(load(out / "model.pt"))
    if sys.platform == "linux":  # A leftover gloo thread can abort the process as Python exits.
        assert "python" in threads and "gloo" not in threads


@pytest.mark.slow
@needs_symlinks
def test_it_learns_under_torchrun_in_a_bare_environment(bare_python):
    """The templates share their start-up code, so this uses the one with the most imports."""
    path = TEMPLATES / "train_streaming.py"
    shutil.copy(path, ".")
    python = bare_python(required_packages(path))
    torchrun = "-m torch.distributed.run --standalone --local-addr=127.0.0.1 --nproc-per-node=2"
    output = run(f"{words(python)} {torchrun} {path.name} --epochs 2 --out 'mes résultats'")
    assert output.splitlines()[-1].startswith("Test accuracy") and accuracy(output) >= 0.75
    assert Path("mes résultats/model.pt").is_file()
