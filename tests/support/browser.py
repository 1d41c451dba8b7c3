"""A Chromium page for tests: `from tests.support.browser import page  # noqa: F401`."""

import os
import shutil

import pytest
from playwright.sync_api import sync_playwright


@pytest.fixture
def page():
    """A page in a fresh browser. The test fails if a script on it throws or breaks the page's policy.

    Playwright holds this thread's event loop while it runs, so it is stopped after each test: left open,
    it would break every later test that calls `asyncio.run`.
    """
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if not chromium:
        (pytest.fail if "CI" in os.environ else pytest.skip)("There is no `chromium` on PATH.")
    faults = []
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=chromium) as browser:
        page = browser.new_page(viewport={"width": 1400, "height": 900})
        page.on("pageerror", faults.append)
        page.on("console", lambda line: "Content Security Policy" in line.text and faults.append(line.text))
        yield page
    assert not faults
