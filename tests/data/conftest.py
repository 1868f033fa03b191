import os

import pytest


@pytest.fixture(autouse=True)
def no_proxy_from_the_environment(monkeypatch):
    """Requests to the tests' loopback servers must not go through the machine's proxy."""
    for name in list(os.environ):
        if name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
