import os

import pytest

from support.browser import browser_page, open_browser
from support.lessons import Executions


@pytest.fixture(scope="session")
def browser():
    with open_browser() as browser:
        yield browser


@pytest.fixture
def offline_page(browser):
    """A tab that may ask for nothing from the network, and in which no script may fail."""
    with browser_page(browser) as (page, outside_requests):
        errors = []
        page.on("pageerror", lambda error: errors.append(f"{page.url}: {error}"))
        yield page
        assert not outside_requests and not errors


@pytest.fixture(scope="session")
def executions(tmp_path_factory):
    mine = tmp_path_factory.getbasetemp()
    folder = (mine.parent if "PYTEST_XDIST_WORKER" in os.environ else mine) / "lessons"
    folder.mkdir(exist_ok=True)
    return Executions(folder)
