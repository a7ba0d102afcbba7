from playwright.sync_api import expect

from perf.jobs import queue
from tests.browser.helpers import choose, control, main, parameters, settle
from tests.helpers import eventually, stored

SWEEP = (
    "run?mode=sweep&sweep_model=linear-32x32&sweep_rank=2&sweep_rank=4&sweep_seq_len=8"
    "&sweep_impl=peft&sweep_impl=fused"
)


def test_a_sweep_from_two_tabs_is_one_job_resumes_and_outlives_a_restart(server, visit, data_dir):
    tabs = [visit(f"{server.url}/{SWEEP}") for _ in range(2)]
    for tab in tabs:
        tab.set_viewport_size({"width": 1280, "height": 600})
        expect(main(tab)).to_contain_text("2 cells: 0 finished, 2 to run")
    for tab in tabs:
        tab.get_by_role("button", name="Run sweep").click()
        expect(tab.get_by_role("progressbar")).to_be_in_viewport()
    assert len(queue.jobs()) == 1
    tabs[0].goto("about:blank")
    tab.get_by_role("button", name="Cancel").click()
    expect(main(tab)).to_contain_text("Cancelled")
    settle(tab)
    tab.get_by_role("button", name="Resume").click()
    expect(tab.get_by_role("progressbar")).to_be_in_viewport()
    expect(tab.get_by_role("button", name="Resume")).to_have_count(0)
    tab.goto("about:blank")
    job, _ = queue.jobs()

    server.stop()
    assert job.state() in ("queued", "running")
    server.start()
    eventually(lambda: not job.process())
    page = visit(f"{server.url}/{SWEEP}")
    expect(main(page)).to_contain_text("2 cells: 2 finished, 0 to run")
    expect(main(page)).to_contain_text("Finished")
    rows = stored("FROM results WHERE tags['sweep'] = 'grid'")
    assert len(rows) == 4

    choose(page, "sweep_precision", rows[0]["precision"])  # the default
    settle(page)
    expect(main(page)).to_contain_text("2 cells: 2 finished, 0 to run")
    next(data_dir.glob("sweep-*.parquet")).write_bytes(b"PAR1")
    ranks = control(page, "sweep_rank").locator("input")
    ranks.press_sequentially("8")
    expect(page.get_by_role("option", name="768")).to_be_visible()
    ranks.press("Enter")
    expect(main(page)).to_contain_text("3 cells: 1 finished, 2 to run")
    assert parameters(page)["sweep_rank"] == ["2", "4", "8"]

    page.keyboard.press("Escape")
    page.get_by_role("link", name="Open its chart").click()
    expect(page.get_by_role("heading", name="Measure it")).to_have_count(0)
    expect(main(page)).to_contain_text("linear-32x32")
