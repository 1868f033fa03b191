import tempfile
from pathlib import Path

import pytest

from ddp_tutorial.launching.processes import rank_starter


@pytest.fixture(autouse=True)
def warm_cpu_ranks(monkeypatch, request):
    """Only single-threaded ranks are forked from the warm server."""
    if not request.node.get_closest_marker("gpu"):
        monkeypatch.setenv("OMP_NUM_THREADS", "1")
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")


@pytest.fixture
def temp(monkeypatch, warm_cpu_ranks, tmp_path_factory):
    """Where the scratch folders go. pytest's own folders have paths too long for a socket."""
    with monkeypatch.context() as patch:  # The fork server stays, so start it somewhere else.
        patch.chdir(tmp_path_factory.getbasetemp())
        rank_starter()
    with tempfile.TemporaryDirectory() as folder:
        monkeypatch.setenv("TMPDIR", folder)
        monkeypatch.setattr(tempfile, "tempdir", folder)
        yield Path(folder)
