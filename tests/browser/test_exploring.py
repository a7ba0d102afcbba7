"""Pointing at things, and keeping one's place while doing so."""

import csv

import polars as pl
from playwright.sync_api import expect

from tests.browser.helpers import bars, choose, download, main, parameters, points, settle

PINNED = "until=2027-06-01T00:00:00Z"
# Every element that scrolls sideways, and every text of a chart that reaches beyond it.
CUT = """() => [
    ...document.querySelectorAll('[data-testid=stMain], [data-testid=stMain] *')
].filter(element => {
    if (element.tagName !== 'text') {
        const scrolls = ['auto', 'scroll'].includes(getComputedStyle(element).overflowX);
        return scrolls && element.scrollWidth > element.clientWidth + 2;
    }
    const own = element.getBoundingClientRect(), chart = element.closest('svg').getBoundingClientRect();
    return own.width > 0 && (own.left < chart.left - 2 || own.right > chart.right + 2);
}).map(element => element.textContent.slice(0, 80))"""


def keeps_its_place(page, **filters):
    expected = {name: [value] for name, value in filters.items()} | {"until": [PINNED.partition("=")[2]]}
    assert expected.items() <= parameters(page).items()


def test_a_point_opens_its_result_or_its_breakdown(server, visit):
    page = visit(f"{server.url}/?model=Llama-3.1-8B&{PINNED}")
    expect(main(page)).to_contain_text('FuseCallback(dropout="adapter")')
    points(page, "2.61× measured").first.click()
    expect(main(page)).to_contain_text("Measured by dorabench: Llama-3.1-8B (first 2 layers only)")
    keeps_its_place(page, model="Llama-3.1-8B")

    page.get_by_role("link", name="Speedup").click()
    points(page, "estimated: Llama-3.1-8B on H100").click()
    expect(main(page)).to_contain_text("Estimated, not measured: Llama-3.1-8B on H100")
    expect(main(page)).to_contain_text("The costliest operators")
    keeps_its_place(page, model="Llama-3.1-8B")


def test_filters_and_a_cut_off_hold_through_results_cells_and_gaps(server, visit):
    mistral = {"model": "Mistral-Sm-24B", "gpu": "H200", "precision": "bf16"}
    page = visit(f"{server.url}/?job=all&model=Mistral-Sm-24B&gpu=H200&precision=bf16&{PINNED}")
    page.get_by_role("link", name="Result", exact=True).click()
    expect(main(page).locator(".answer")).to_contain_text("Mistral-Sm-24B on H200")
    page.go_back()
    page.get_by_role("link", name="Open", exact=True).click()
    expect(main(page).locator(".answer")).to_contain_text("not measured here: Mistral-Sm-24B on H200")
    keeps_its_place(page, **mistral)

    page.goto(f"{server.url}/size?precision=bf16&{PINNED}")
    page.locator(".heat-map a:not(.gap)").first.click()
    expect(main(page)).to_contain_text("What exactly was measured?")
    keeps_its_place(page, precision="bf16")
    page.go_back()
    page.locator('.heat-map a.gap[href*="run_gpu=H200"]').first.click()
    expect(main(page).locator("pre", has_text="dorabench run")).to_contain_text("--device cuda")
    keeps_its_place(page, precision="bf16")


def test_the_size_page_keeps_its_set_up_and_downloads_what_it_shows(server, visit, tmp_path):
    page = visit(f"{server.url}/size?setup=94174f36")
    choose(page, "baseline", "fused", "Fused")
    expect(main(page).locator(".answer")).to_contain_text("linear-2048x2048: PEFT's DoRA has 0.6")
    expect(page.get_by_test_id("stAlert")).to_have_count(0)

    page.goto(f"{server.url}/size?setup=94174f36")
    settle(page)
    page.get_by_role("button", name="Share").click()
    frame = pl.read_parquet(download(page, "Parquet", tmp_path))
    with download(page, "CSV", tmp_path).open(encoding="utf-8-sig") as file:
        assert [row["figure"] for row in csv.DictReader(file)] == frame["figure"].to_list()
    in_map = frame.filter(figure="by model and GPU", model="Gemma3-27B", gpu="H200")["mean_speedup"].item()
    drawn = frame.filter(implementation="peft", rank=64, seq_len=128).row(0, named=True)
    markdown = download(page, "Markdown", tmp_path).read_text(encoding="utf-8")
    for figure in (
        f"{in_map:.2f}×",
        f"| 64 | 128 | {drawn['time_ms']:.4g} |",
        f"| {drawn['peak_mib']:.4g} |",
    ):
        assert figure in markdown


def test_nothing_is_cut_on_a_phone_or_a_laptop(server, visit):
    page = visit("about:blank")
    for width, paths in {
        390: ["", "why", "compare", "throughput"],
        1024: [""],
        1280: ["?job=all", "size", "why"],
    }.items():
        page.set_viewport_size({"width": width, "height": 900})
        for path in paths:
            page.goto(f"{server.url}/{path}")
            expect(main(page).locator("svg.marks [aria-roledescription]").first).to_be_attached()
            settle(page)
            assert page.evaluate(CUT) == [], (width, path)
            if not path:
                assert max(bar.bounding_box()["width"] for bar in bars(page).all()) > width / 5
                expect(main(page).locator("svg text", has_text="2.61× measured")).to_be_visible()

    times = main(page).locator("table.rows").last
    times.get_by_role("button", name="Norm (ms)").click()
    expect(times.locator("tbody tr").first).to_contain_text("lora")
