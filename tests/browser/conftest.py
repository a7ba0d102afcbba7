import shutil
from contextlib import ExitStack

import pytest
from playwright.sync_api import expect, sync_playwright

PATIENCE_MS = 90_000
BROWSERS = ("chromium", "chromium-browser", "google-chrome")


@pytest.fixture(scope="module")
def browser():
    expect.set_options(timeout=PATIENCE_MS)
    with sync_playwright() as playwright:
        # With none on the PATH, Playwright uses the one that `make test` has installed.
        yield playwright.chromium.launch(
            executable_path=next(filter(None, map(shutil.which, BROWSERS)), None)
        )


@pytest.fixture
def visit(browser):
    """Opens an address in a fresh browser context, and at the end checks that no page shows a traceback."""
    pages = []
    with ExitStack() as contexts:

        def open_page(url):
            context = contexts.enter_context(browser.new_context(viewport={"width": 1440, "height": 1600}))
            context.set_default_timeout(PATIENCE_MS)
            pages.append(page := context.new_page())
            page.goto(url)
            return page

        yield open_page
        for page in pages:
            assert page.get_by_test_id("stException").all_inner_texts() == []
