import pytest


@pytest.fixture(autouse=True)
def on_the_cpu(monkeypatch):
    """These tests compare runs bit for bit. `test_gpu_templates.py` covers GPUs."""
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
