"""The system's Chromium, cut off from everything but this machine."""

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
    """A page with storage of its own, and the outside addresses that it was refused."""
    refused = []
    page = browser.new_page(viewport={"width": 1280, "height": 720})
    page.set_default_timeout(120_000)
    outside = re.compile(r"^https?://(?!127\.0\.0\.1[:/])")
    page.route(outside, lambda route: (refused.append(route.request.url), route.abort()))
    try:
        yield page, refused
    finally:
        page.close()
