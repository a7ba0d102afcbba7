"""The wheel, in a new environment outside the checkout. To spare a download, it borrows our libraries."""

import subprocess
import sys
import sysconfig
import venv
import zipfile

import pytest
from playwright.sync_api import expect

from perf import paths
from perf.jobs import queue
from perf.ui.navigation import PAGES
from tests.browser.helpers import bars, main, settle
from tests.server import Server


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", folder], cwd=paths.ROOT, check=True
    )
    return next(folder.glob("*.whl"))


def test_the_wheel_adds_only_perf_and_none_of_the_users_results(wheel):
    names = zipfile.ZipFile(wheel).namelist()
    assert {name.partition("/")[0] for name in names if ".dist-info" not in name} == {"perf"}
    assert not [name for name in names if "data/results" in name or "__pycache__" in name]


def test_the_installed_command_serves_every_page_and_runs_a_benchmark(wheel, tmp_path, visit, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    venv.create(home := tmp_path / "environment")
    python = home / "bin" / "python"
    subprocess.run(
        [sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", "--no-index", wheel],
        check=True,
    )
    (next(home.glob("lib/*/site-packages")) / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    program = "from perf.dora import fuse; print(fuse.__code__.co_filename)"
    assert subprocess.check_output([python, "-c", program], cwd=tmp_path, text=True).startswith(str(home))

    (server := Server([home / "bin" / "dorabench", "serve"], cwd=tmp_path)).start()
    try:
        page = visit(f"{server.url}/")
        expect(bars(page, "measured").first).to_be_visible()
        for title in [entry.title for entry in PAGES[::-1]]:
            before = main(page).locator("h1").inner_text()
            page.get_by_role("link", name=title, exact=True).click()
            expect(main(page).locator("h1")).not_to_have_text(before)
            settle(page)
            expect(page.get_by_test_id("stException")).to_have_count(0)
            if title not in ("Run", "Import", "SQL"):
                expect(main(page).locator('[role="graphics-symbol"]').first).to_be_attached()
        page.goto(
            f"{server.url}/run?run_model=linear-48x40&run_rank=4&run_seq_len=8&run_impl=peft&run_impl=fused"
        )
        page.get_by_role("button", name="Run benchmark").click()
        expect(main(page)).to_contain_text("Finished")
    finally:
        server.stop()
        for job in queue.jobs():
            queue.cancel(job)
