import csv
from urllib.parse import urlencode

import polars as pl
from playwright.sync_api import expect

from tests.browser.helpers import bars, choose, control, download, main, parameters, settle
from tests.helpers import invoke, store_run, stored
from tests.server import Server

FORMULA = "=1+1 <img src=x>"


def test_downloads_hold_the_charts_rows_and_the_report_opens_offline(server, visit, browser, tmp_path):
    original = store_run(
        "a", {"peft": [3.0, 3.0], "fused": [2.0, 2.0], "fused_reuse": [1.0, 1.0]}, model=FORMULA
    )
    page = visit(f"{server.url}/?job=all&gpu=Test+GPU")
    expect(bars(page)).to_have_count(2)
    settle(page)
    page.get_by_role("button", name="Share").click()
    files = {
        label: download(page, label, tmp_path) for label in ("CSV", "Parquet", "Markdown", "HTML report")
    }

    frame = pl.read_parquet(files["Parquet"])
    with files["CSV"].open(encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    assert [float(row["speedup"]) for row in rows] == frame["speedup"].to_list() == [3, 1.5]
    assert {row["model"] for row in rows} == {f"'{FORMULA}"} and set(frame["model"]) == {FORMULA}
    assert (
        r"\<img src=x\> on Test GPU | yours | Fused, PEFT's dropout, over PEFT's DoRA | 3.00× |"
        in files["Markdown"].read_text()
    )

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


def test_a_filtered_view_opens_on_another_server_where_only_the_token_unlocks(server, visit):
    page = visit(f"{server.url}/?job=all")
    choose(page, "gpu", "RTX PRO 6000")
    choose(page, "gpu", "H200")
    choose(page, "model", "Qwen3-VL-32B")
    choose(page, "baseline", "factored", "Factored norm")
    expect(main(page).locator(".figure")).to_contain_text("1.18×")
    chosen = {"gpu": ["RTX PRO 6000", "H200"], "model": ["Qwen3-VL-32B"], "baseline": ["factored"]}
    assert parameters(page) == chosen | {"job": ["all"]}
    settle(page)
    page.get_by_role("button", name="Share").click()
    links = page.url, page.get_by_test_id("stPopoverBody").locator("pre").inner_text()

    with Server(environment={"DORABENCH_TOKEN": "open sesame ü"}) as other:
        for link in links:
            page.goto(link.replace(server.url, other.url))
            expect(main(page).locator(".figure")).to_contain_text("1.18×")
            expect(bars(page)).to_have_count(1)
            expect(main(page).locator("table.rows")).to_contain_text("out of memory")
        page.get_by_role("link", name="Import", exact=True).click()
        upload = page.get_by_test_id("stFileUploader").get_by_role("button").last
        expect(upload).to_be_disabled()
        expect(control(page, "gpu")).to_contain_text("RTX PRO 6000")
        settle(page)
        page.get_by_role("button", name="Unlock").click()
        for attempt, outcome in (
            ("guess", expect(upload).to_be_disabled),
            ("open sesame ü", expect(upload).to_be_enabled),
        ):
            page.get_by_label("Operator's token", exact=True).fill(attempt)
            page.keyboard.press("Enter")
            settle(page)
            outcome()
        assert "sesame" not in page.url
        page.reload()
        expect(upload).to_be_disabled()


def test_a_visitor_who_comes_by_another_name_may_only_look_and_a_links_faults_are_text(
    server, visit, data_dir
):
    (data_dir / "torn.parquet").write_bytes(b"PAR1")
    odd = "`[a](b) **c** :red[d] <b>e</b> ');--"
    query = {"model": odd, "gpu": "h200", "phase": "gradients", "rank": "big", "modle": "x"}
    # Browsers resolve *.localhost to loopback themselves, so the test needs no open port.
    page = visit(f"http://team.localhost:{server.port}/?{urlencode(query)}")
    for text in (
        f"Unknown model {odd} in this link",
        "Did you mean H200",
        "Unknown phase gradients",
        "Unknown rank big",
        "Unknown parameter modle",
        "Skipped torn.parquet",
        "No stored speedup matches",
    ):
        expect(main(page)).to_contain_text(text)
    assert parameters(page) == {name: [value] for name, value in query.items()}
    page.get_by_role("link", name="Run", exact=True).click()
    expect(main(page)).to_contain_text("read-only")
    expect(page.get_by_role("button", name="Run benchmark")).to_be_disabled()
