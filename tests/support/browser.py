"""The system's Chromium, cut off from everything but this machine."""

import re
import shutil
from contextlib import contextmanager

from playwright.sync_api import sync_playwright

from support import require

NAMES = ("chromium", "chromium-browser", "google-chrome")


@contextmanager
def browser_page():
    """A page, and the list of outside addresses that it asked for and was refused."""
    path = next(filter(None, map(shutil.which, NAMES)), None)
    require(path, "Chromium")
    refused = []
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=path, args=["--disable-quic"])
        page = browser.new_page(viewport={"width": 1280, "height": 720})
        page.set_default_timeout(120_000)
        outside = re.compile(r"^https?://(?!127\.0\.0\.1[:/])")
        page.route(outside, lambda route: (refused.append(route.request.url), route.abort()))
        try:
            yield page, refused
        finally:
            browser.close()
