import tempfile
from pathlib import Path

import pytest


@pytest.fixture(autouse=True)
def warm_cpu_ranks(monkeypatch, request):
    """Only single-threaded ranks are forked from the warm server."""
    if not request.node.get_closest_marker("gpu"):
        monkeypatch.setenv("OMP_NUM_THREADS", "1")
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")


@pytest.fixture
def temp(monkeypatch):
    """Where the scratch folders go. pytest's own folders have paths too long for a socket."""
    with tempfile.TemporaryDirectory() as folder:
        monkeypatch.setenv("TMPDIR", folder)
        monkeypatch.setattr(tempfile, "tempdir", folder)
        yield Path(folder)
