import os

import pytest

from support.browser import browser_page, open_browser
from support.lessons import Executions


@pytest.fixture(scope="session")
def browser():
    """Mark every test that uses this as slow."""
    with open_browser() as browser:
        yield browser


@pytest.fixture
def offline_page(browser):
    """A browser tab. The test fails if it makes a network request or a script raises an error."""
    with browser_page(browser) as (page, outside_requests):
        errors = []
        page.on("pageerror", lambda error: errors.append(f"{page.url}: {error}"))
        yield page
        assert not outside_requests and not errors


@pytest.fixture(scope="session")
def shared_folder(tmp_path_factory):
    """A temp folder that is the same for all pytest-xdist workers."""
    base = tmp_path_factory.getbasetemp()
    return base.parent if "PYTEST_XDIST_WORKER" in os.environ else base


@pytest.fixture(scope="session")
def executions(shared_folder):
    folder = shared_folder / "lessons"
    folder.mkdir(exist_ok=True)
    return Executions(folder)
