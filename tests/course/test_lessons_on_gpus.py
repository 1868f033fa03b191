"""The lessons' cells that are tagged `gpu`, under the strict stand-in for CUDA."""

import ast
import os
import re
from itertools import takewhile
from pathlib import Path

import nbformat
import pytest

from ddp_tutorial.course.lessons import find_lesson
from ddp_tutorial.course.run import execute
from ddp_tutorial.course.templates import read_part
from support import ROOT, linux

pytestmark = [linux, pytest.mark.slow]
ON_GPUS = ("02", "03", "04", "05", "06", "11", "13")
NVIDIA_SMI = """#!/bin/sh
case "$*" in
    "topo -m") echo "the stand-in's topology" ;;
    --id=GPU-????????-*utilization.gpu*) echo 37 ;;
    *) exit 2 ;;
esac
"""
# What a lesson must also show, by the least number of GPUs that it takes.
SHOWN = {
    "02": {1: "the stand-in's topology", 2: "nccl, on cuda:0, cuda:1"},
    "04": {2: "cuda:1, nccl"},
    "05": {2: "Rank 1 of 2 on .*: cuda:0, nccl"},
    "06": {2: "cuda:1, nccl"},
    "11": {1: "(?s)On your GPU, in MB: {'peak': [1-9].*utilisation of the GPU: 37%"},
}


def names_in(cell):
    """Those that it defines for later cells, and those that it reads."""
    tree, defined = ast.parse(cell.source), set()
    nodes = list(tree.body)
    for node in nodes:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            defined.add(node.name)
        elif isinstance(node, ast.alias):
            defined.add((node.asname or node.name).partition(".")[0])
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            defined.add(node.id)
        else:
            nodes.extend(ast.iter_child_nodes(node))
    names = [node for node in ast.walk(tree) if isinstance(node, ast.Name)]
    stored = {name.id for name in names if isinstance(name.ctx, ast.Store)}
    arguments = {node.arg for node in ast.walk(tree) if isinstance(node, ast.arg)}
    return defined, {name.id for name in names} - stored - arguments


def gpu_cells(notebook):
    """The tagged cells, a template's parts, and the earlier cells that those rely on."""
    chosen, wanted = [], set()
    for cell in reversed([cell for cell in notebook.cells if cell.cell_type == "code"]):
        defined, read = names_in(cell)
        if "gpu" in cell.metadata.get("tags", []) or read_part(cell.source) or defined & wanted:
            chosen.insert(0, cell)
            wanted = (wanted - defined) | read
    return chosen


def starts_a_job(cell):
    return "gpu" in cell.metadata.get("tags", []) and " = run(" in cell.source


@pytest.mark.parametrize("gpus", [1, 2])
@pytest.mark.parametrize("number", ON_GPUS)
def test_they_pass_and_say_what_they_chose(number, gpus, monkeypatch):
    Path("nvidia-smi").write_text(NVIDIA_SMI)
    Path("nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(Path.cwd()), prepend=os.pathsep)
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests/stand_in"), prepend=os.pathsep)
    monkeypatch.setenv("STAND_IN_GPUS", str(gpus))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    notebook = nbformat.read(find_lesson(number), as_version=4)
    if gpus == 1 and number in ("05", "06"):
        # From there on they are jobs on the CPU, which test_lessons.py has run. In 04, one is kept.
        notebook.cells = list(takewhile(lambda cell: not starts_a_job(cell), notebook.cells))
    notebook.cells = gpu_cells(notebook)

    problem = execute(notebook, Path.cwd())

    assert problem is None, problem
    printed = "".join(output.get("text", "") for cell in notebook.cells for output in cell.outputs)
    said = {word.lower() for word in re.findall(r"ranks (?:will )?use (gloo|NCCL|nccl)", printed)}
    assert said == {"nccl" if gpus == 2 else "gloo"}, printed
    for least, pattern in SHOWN.get(number, {}).items():
        assert bool(re.search(pattern, printed)) == (gpus >= least), printed
