import shutil
import socket
import subprocess
import sys
import time
from contextlib import ExitStack

import psutil
import pytest
from playwright.sync_api import expect, sync_playwright

from perf import paths
from perf.jobs import queue

PATIENCE_MS = 90_000
BROWSERS = ("chromium", "chromium-browser", "google-chrome")


class Server:
    """`streamlit run app.py`, on a free loopback port."""

    def __init__(self):
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            self.port = probe.getsockname()[1]
        self.url = f"http://127.0.0.1:{self.port}"

    def start(self):
        options = [f"--server.port={self.port}", "--server.headless=true"]
        self.process = subprocess.Popen([sys.executable, "-m", "streamlit", "run", paths.APP, *options])
        while not self.listening_on():
            assert self.process.poll() is None, "the server has exited"
            time.sleep(0.1)

    def stop(self):
        self.process.kill()
        self.process.wait()

    def listening_on(self):
        connections = psutil.Process(self.process.pid).net_connections()
        return {c.laddr.ip for c in connections if c.status == psutil.CONN_LISTEN}

    def has_loaded_torch(self):
        return any("libtorch" in region.path for region in psutil.Process(self.process.pid).memory_maps())


@pytest.fixture
def server(data_dir):
    started = Server()
    started.start()
    yield started
    started.stop()
    for job in queue.jobs():
        queue.cancel(job)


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
