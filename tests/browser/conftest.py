import os
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

PATIENCE_MS = 1000 * int(os.environ.get("DORABENCH_TEST_PATIENCE", 90))
BROWSERS = ("chromium", "chromium-browser", "google-chrome")


@pytest.fixture(scope="package")
def browser():
    expect.set_options(timeout=PATIENCE_MS)
    with sync_playwright() as playwright:
        # With none on the PATH, Playwright uses the one that `make test` has installed.
        yield playwright.chromium.launch(
            executable_path=next(filter(None, map(shutil.which, BROWSERS)), None)
        )


@pytest.fixture(scope="package")
def context(browser):
    """One for all tests, so that Streamlit's scripts are fetched and compiled once. Each tab is a session."""
    with browser.new_context(viewport={"width": 1440, "height": 1600}, reduced_motion="reduce") as shared:
        shared.set_default_timeout(PATIENCE_MS)
        yield shared


@pytest.fixture
def visit(context):
    """Opens an address in a new tab, and at the end checks that no page shows a traceback."""

    def open_page(url):
        page = context.new_page()
        page.goto(url)
        return page

    yield open_page
    tracebacks = [
        text for page in context.pages for text in page.get_by_test_id("stException").all_inner_texts()
    ]
    for page in context.pages:
        page.close()
    assert tracebacks == []
