from playwright.sync_api import expect

from perf.jobs import queue
from tests.browser.helpers import bars, choose, main, settle
from tests.helpers import eventually, stored

SWEEP = (
    "run?mode=sweep&sweep_model=linear-32x32&sweep_rank=2&sweep_rank=4&sweep_seq_len=8"
    "&sweep_impl=peft&sweep_impl=fused"
)


def test_a_sweep_from_two_tabs_is_one_job_and_outlives_a_restart(server, visit):
    tabs = [visit(f"{server.url}/{SWEEP}") for _ in range(2)]
    for tab in tabs:
        expect(main(tab)).to_contain_text("2 cells: 0 finished, 2 to run")
    for tab in tabs:
        tab.get_by_role("button", name="Run sweep").click()
        expect(tab.get_by_role("progressbar")).to_have_count(1)
        tab.goto("about:blank")
    (job,) = queue.jobs()

    server.stop()
    assert job.state() in ("queued", "running")
    server.start()
    eventually(lambda: not job.process())
    page = visit(f"{server.url}/{SWEEP}")
    expect(main(page)).to_contain_text("2 cells: 2 finished, 0 to run")
    expect(main(page)).to_contain_text("Finished")
    assert len(stored("FROM results WHERE tags['sweep'] = 'grid'")) == 4


def test_an_upload_is_previewed_stored_plotted_and_removed(server, visit, tmp_path, data_dir):
    file = tmp_path / "export.csv"
    file.write_text("Name,MODEL_SIZE,tokens_per_s_per_gpu,env.MPSIZE\na,mine,100,1\nb,mine,250,2\n")
    page = visit(f"{server.url}/import")
    settle(page)
    page.locator("input[type=file]").set_input_files(file)
    expect(main(page)).to_contain_text("does not give gpu")
    page.get_by_label("What the files lack").fill("gpu=H20")
    page.keyboard.press("Control+Enter")
    expect(main(page)).to_contain_text("2 results: 2 new")
    assert list(data_dir.glob("*.parquet")) == []
    settle(page)
    page.get_by_role("button", name="Store 2 new results").click()
    expect(main(page)).to_contain_text("Stored import ")

    page.get_by_role("link", name="Open them on the Throughput page").click()
    expect(main(page)).to_contain_text("has an MFU")
    choose(page, "group", "tag:env.MPSIZE")
    expect(bars(page, "env.MPSIZE 2")).to_have_count(1)

    page.get_by_role("link", name="Import", exact=True).click()
    page.get_by_role("button", name="Remove", exact=True).click()
    page.get_by_role("button", name="Remove its results").click()
    expect(main(page)).to_contain_text("Removed import ")
    assert list(data_dir.glob("*.parquet")) == []
