"""The system's Chromium, with every request outside this machine blocked."""

import re
import shutil
from contextlib import contextmanager

from playwright.sync_api import sync_playwright

from support import require

NAMES = ("chromium", "chromium-browser", "google-chrome")


@contextmanager
def open_browser():
    path = next(filter(None, map(shutil.which, NAMES)), None)
    require(path, "Chromium")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=path, args=["--disable-quic"])
        yield browser
        browser.close()


@contextmanager
def browser_page(browser):
    """Yield a page with its own storage, and the list of outside URLs that were blocked."""
    blocked = []
    page = browser.new_page(viewport={"width": 1280, "height": 720})
    page.set_default_timeout(120_000)
    outside = re.compile(r"^https?://(?!127\.0\.0\.1[:/])")
    page.route(outside, lambda route: (blocked.append(route.request.url), route.abort()))
    try:
        yield page, blocked
    finally:
        page.close()
