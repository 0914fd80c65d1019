"""A real browser. A test module takes the fixture with `from tests.browser import page`."""

import importlib.util
import shutil

import pytest

from tests.conftest import require

# A page under test is all that the browser should load.
FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
    "--no-first-run",
]


@pytest.fixture
def page():
    """A Playwright page in headless Chromium.

    Playwright runs an event loop in this thread until it stops, so it lasts for one test only.
    """
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    require(chromium and importlib.util.find_spec("playwright"), "Chromium and Playwright")
    from playwright.sync_api import sync_playwright

    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=chromium, args=FLAGS) as browser,
    ):
        yield browser.new_page()
