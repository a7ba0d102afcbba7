import csv

import polars as pl
from playwright.sync_api import expect

from perf.jobs import queue
from tests.browser.helpers import bars, choose, download, main, parameters, settle
from tests.helpers import invoke, store_run, stored
from tests.server import Server

FORMULA = "=1+1 <img src=x>"


def test_downloads_hold_the_charts_rows_and_the_report_opens_offline(server, visit, browser, tmp_path):
    original = store_run(
        "a", {"peft": [3.0, 3.1], "fused": [2.0, 2.1], "fused_reuse": [1.0, 1.1]}, model=FORMULA
    )
    page = visit(f"{server.url}/?gpu=Test+GPU")
    expect(bars(page)).to_have_count(2)
    settle(page)
    page.get_by_role("button", name="Share").click()
    files = {
        label: download(page, label, tmp_path) for label in ("CSV", "Parquet", "Markdown", "HTML report")
    }

    frame = pl.read_parquet(files["Parquet"])
    with files["CSV"].open(encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    assert [float(row["speedup"]) for row in rows] == frame["speedup"].to_list() == [3.05 / 1.05, 3.05 / 2.05]
    assert {row["model"] for row in rows} == {f"'{FORMULA}"} and set(frame["model"]) == {FORMULA}
    assert r"\<img src=x\> | Test GPU | fused_reuse | 2.90× |" in files["Markdown"].read_text()

    with browser.new_context(offline=True) as context:
        report, requests = context.new_page(), []
        report.on("request", lambda request: requests.append(request.url))
        report.goto(files["HTML report"].as_uri())
        expect(report.locator('svg [aria-roledescription="bar"]')).to_have_count(2)
        expect(report.locator("table")).to_contain_text(FORMULA)
        assert len(requests) == 1 and report.locator("img, script").count() == 0

    original.unlink()
    invoke("import", files["CSV"], files["Parquet"])
    assert len(stored("FROM results WHERE run_id = 'a'")) == 2


def test_a_cut_off_stays_until_the_visitor_drops_it(server, visit):
    store_run("a", {"peft": [2.0], "fused": [1.0]})
    page = visit(f"{server.url}/?job=all&gpu=Test+GPU&until=2026-01-01T00:00:00Z&rows=0123456789")
    expect(main(page)).to_contain_text("rows behind this link have changed")
    choose(page, "source", "measured", "Measured")
    expect(main(page)).not_to_contain_text("have changed")
    expect(bars(page)).to_have_count(0)
    page.get_by_role("button", name="Show the latest").click()
    expect(bars(page)).to_have_count(1)
    assert parameters(page) == {"job": ["all"], "gpu": ["Test GPU"], "source": ["measured"]}


def test_only_the_operators_token_unlocks_a_shared_server(visit, monkeypatch):
    monkeypatch.setenv("DORABENCH_TOKEN", "open sesame ü")
    (server := Server()).start()
    try:
        page = visit(f"{server.url}/import")
        expect(page.get_by_test_id("stFileUploader").get_by_role("button").last).to_be_disabled()
        page.get_by_role("link", name="Run", exact=True).click()
        run = page.get_by_role("button", name="Run benchmark")
        expect(run).to_be_disabled()
        settle(page)
        page.get_by_role("button", name="Unlock").click()
        for attempt, outcome in (
            ("guess", expect(run).to_be_disabled),
            ("open sesame ü", expect(run).to_be_enabled),
        ):
            page.get_by_label("Operator's token", exact=True).fill(attempt)
            page.keyboard.press("Enter")
            settle(page)
            outcome()
        assert "sesame" not in page.url
        expect(visit(page.url).get_by_role("button", name="Run benchmark")).to_be_disabled()
        assert queue.jobs() == []
    finally:
        server.stop()
