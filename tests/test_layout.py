"""The shape of the package: which way its imports point, and which names it promises."""

import ast
import re
import subprocess
import sys

import pytest

import ddp_tutorial
from ddp_tutorial import lab
from support import ROOT

PACKAGE = ROOT / "ddp_tutorial"
LAYERS = [
    "errors files machine",
    "world devices models",
    "data",
    "training",
    "launching",
    "instrumenting",
    "checking",
    "profiling",
    "cluster",
    "course",
    "lab doctor upgrade cli __init__ __main__",
]
LAYER_OF = {name: number for number, names in enumerate(LAYERS) for name in names.split()}
# What users' copies of the numbered scripts import, beside the names of ddp_tutorial itself.
SCRIPT_IMPORTS = {
    "models": "input_shape",
    "training.files": "checkpoint_path, save_checkpoint",
    "training.options": "at_least_one, resumable_options, training_options",
    "world": "on_rank_0, single_process",
}


def parts_imported(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            names = [f"{node.module}.{alias.name}" for alias in node.names]
        elif isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        else:
            continue
        for name in names:
            if name.startswith("ddp_tutorial."):
                part = name.split(".")[1]
                yield ddp_tutorial._MODULES.get(part, part).split(".")[0]


def test_imports_point_one_way():
    for path in PACKAGE.rglob("*.py"):
        own = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        for part in parts_imported(path):
            assert LAYER_OF[part] <= LAYER_OF[own], f"{path} imports {part}"


def test_the_lowest_layer_needs_no_torch():
    code = "import sys, ddp_tutorial.files, ddp_tutorial.machine; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("module", SCRIPT_IMPORTS)
def test_the_imports_of_copied_scripts_work(module):
    found = {}
    exec(f"from ddp_tutorial.{module} import {SCRIPT_IMPORTS[module]}", found)
    assert found.keys() >= set(SCRIPT_IMPORTS[module].split(", "))


def test_the_reference_lists_every_public_name():
    in_code = " ".join(re.findall("`(.*?)`", (ROOT / "docs/reference.md").read_text()))
    listed = set(re.findall(r"\w+", in_code))
    assert {*dir(ddp_tutorial), *dir(lab)} - listed == set()
