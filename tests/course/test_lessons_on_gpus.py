"""Runs the lesson cells that are tagged `gpu` under the strict CUDA stand-in."""

import builtins
import os
import re
import symtable
from itertools import takewhile
from pathlib import Path

import nbformat
import pytest

from ddp_tutorial.course.lessons import find_lesson
from ddp_tutorial.course.outlines import inherited_definitions, read_outline
from ddp_tutorial.course.run import execute
from ddp_tutorial.course.source import globals_used
from ddp_tutorial.course.templates import read_part
from support import ROOT, SCRIPTS, linux

LESSONS = ("02", "03", "04", "05", "06", "11", "13", "15")
NVIDIA_SMI = """#!/bin/sh
case "$*" in
    "topo -m") echo "the stand-in's topology" ;;
    --id=GPU-????????-*utilization.gpu*) echo 37 ;;
    *) exit 2 ;;
esac
"""
# Patterns that a lesson must print if, and only if, it has at least this many GPUs.
EXPECTED_OUTPUT = {
    "02": {1: "the stand-in's topology", 2: "nccl, on cuda:0, cuda:1"},
    "04": {2: "cuda:1, nccl"},
    "05": {2: "Rank 1 of 2 on .*: cuda:0, nccl"},
    "06": {2: "cuda:1, nccl"},
    "11": {1: "(?s)On your GPU, in MB: {'peak': [1-9].*utilisation of the GPU: 37%"},
    "15": {2: "(?s)cuda:1, nccl.*Test loss.*the MFU is"},
}


def names_defined(cell):
    sources = [cell.source]
    outline = read_outline(cell.source)
    if outline and outline.based_on:
        base_text = (SCRIPTS / "templates" / outline.based_on).read_text()
        sources += inherited_definitions(outline, base_text).values()
    symbols = symtable.symtable("\n".join(sources), "cell", "exec").get_symbols()
    return {symbol.get_name() for symbol in symbols if symbol.is_local()}


def names_needed(cell):
    return set(globals_used(cell.source)) - names_defined(cell)


def is_tagged_gpu(cell):
    return "gpu" in cell.metadata.get("tags", [])


def gpu_cells(notebook):
    """Select the tagged cells, a template's outline and parts, and the cells that they need."""
    chosen, needed = [], set()
    for cell in reversed([cell for cell in notebook.cells if cell.cell_type == "code"]):
        defined = names_defined(cell)
        builds_template = read_part(cell.source) or read_outline(cell.source)
        if is_tagged_gpu(cell) or builds_template or defined & needed:
            chosen.insert(0, cell)
            needed = (needed - defined) | names_needed(cell)
    return chosen


def starts_a_job(cell):
    return is_tagged_gpu(cell) and (" = run(" in cell.source or "launch(main" in cell.source)


@pytest.mark.parametrize("number", LESSONS)
def test_the_selected_cells_define_every_name_that_they_use(number):
    cells = gpu_cells(nbformat.read(find_lesson(number), as_version=4))
    assert any(map(is_tagged_gpu, cells))
    defined = set().union(*map(names_defined, cells), dir(builtins), ["display"])
    assert set().union(*map(names_needed, cells)) - defined == set()


@linux
@pytest.mark.slow
@pytest.mark.parametrize("gpus", [1, 2])
@pytest.mark.parametrize("number", LESSONS)
def test_the_gpu_cells_pass_and_report_their_backend(number, gpus, monkeypatch):
    Path("nvidia-smi").write_text(NVIDIA_SMI)
    Path("nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(Path.cwd()), prepend=os.pathsep)
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests/stand_in"), prepend=os.pathsep)
    monkeypatch.setenv("STAND_IN_GPUS", str(gpus))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    notebook = nbformat.read(find_lesson(number), as_version=4)
    if gpus == 1 and number in ("05", "06", "15"):
        # With one GPU, the remaining jobs run on the CPU, which test_lessons.py already covers.
        # Lesson 04 keeps its job, to test that fallback once.
        notebook.cells = list(takewhile(lambda cell: not starts_a_job(cell), notebook.cells))
    notebook.cells = gpu_cells(notebook)

    problem = execute(notebook, Path.cwd())

    assert problem is None, problem
    printed = "".join(output.get("text", "") for cell in notebook.cells for output in cell.outputs)
    said = {word.lower() for word in re.findall(r"ranks (?:will )?use (gloo|NCCL|nccl)", printed)}
    assert said == {"nccl" if gpus == 2 else "gloo"}, printed
    for least, pattern in EXPECTED_OUTPUT.get(number, {}).items():
        assert bool(re.search(pattern, printed)) == (gpus >= least), printed
