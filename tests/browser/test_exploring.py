"""Pointing at things, changing a job, and what fits on a screen."""

import csv

import polars as pl
from playwright.sync_api import expect

from tests.browser.helpers import (
    answer,
    bars,
    choose,
    control,
    download,
    enter,
    main,
    parameters,
    points,
    settle,
    upload,
)
from tests.helpers import EXAMPLE_CONFIGS

# Every element that scrolls within the page, and every text of a chart that reaches beyond it.
CUT = """() => [
    ...document.querySelectorAll('[data-testid=stMain], [data-testid=stMain] *')
].filter(element => {
    if (element.tagName !== 'text') {
        const scrolls = ['auto', 'scroll'].includes(getComputedStyle(element).overflowX);
        const hidesRows = element.matches('.table-frame') && element.scrollHeight > element.clientHeight + 2;
        return hidesRows || (scrolls && element.scrollWidth > element.clientWidth + 2);
    }
    const own = element.getBoundingClientRect(), chart = element.closest('svg').getBoundingClientRect();
    return own.width > 0 && (own.left < chart.left - 2 || own.right > chart.right + 2);
}).map(element => element.textContent.slice(0, 80))"""


def menu(page, title):
    settle(page)
    before = main(page).locator("h1").inner_text()
    control(page, "menu").get_by_role("link", name=title, exact=True).click()
    expect(main(page).locator("h1")).not_to_have_text(before)
    settle(page)


def downloaded(page, folder):
    settle(page)
    page.get_by_role("button", name="Share").click()
    frame = pl.read_parquet(download(page, "Parquet", folder))
    with download(page, "CSV", folder).open(encoding="utf-8-sig") as file:
        assert [(row["speedup"] and float(row["speedup"])) or None for row in csv.DictReader(file)] == frame[
            "speedup"
        ].to_list()
    markdown = download(page, "Markdown", folder).read_text(encoding="utf-8")
    page.keyboard.press("Escape")
    return frame, markdown


def test_the_first_screen_holds_its_chart_and_a_points_figure_reaches_every_download(server, visit, tmp_path):
    page = visit(server.url)
    page.set_viewport_size({"width": 1280, "height": 720})
    assert server.listening_on() == {"127.0.0.1"}
    for words in (
        "Times the speed of PEFT's DoRA",
        "Estimated",
        "Plain LoRA",
        "LoRA, tuned",
        "5.17× measured",
    ):
        expect(main(page).locator("svg").get_by_text(words, exact=True)).to_be_in_viewport(ratio=1)
    expect(points(page, "estimated").last).to_be_in_viewport()
    expect(main(page).locator(".figure")).to_have_count(3)
    expect(main(page)).to_contain_text('FuseCallback(dropout="adapter", recompute="auto")')

    assert "published" in downloaded(page, tmp_path)[0]["source"]
    points(page, "5.17× measured").click()
    expect(main(page)).to_contain_text("Measured by dorabench: Llama-3.1-8B on H100")
    for next_page in ("Why faster", "Speedup"):
        rows, markdown = downloaded(page, tmp_path)
        ours = rows.filter(implementation="fused_auto").drop_nulls("speedup")
        assert [f"{ours[name].item():.2f}" for name in ("speedup", "speedup_low")] == ["5.17", "3.33"]
        assert ours["baseline"].item() == "peft" and "5.17× the speed" in markdown
        menu(page, next_page)

    point = points(page, "estimated: Llama-3.1-8B on RTX 4090")
    figure = point.get_attribute("aria-label").split()[1]
    point.click()
    expect(answer(page)).to_contain_text(f"{figure} the speed")
    expect(main(page)).to_contain_text("The costliest operators")
    rows, markdown = downloaded(page, tmp_path)
    assert rows["base products"].count() and rows["useful (%)"].count() and rows["step_ms"].count()
    ours = rows.filter(implementation="fused_auto").drop_nulls("speedup")
    assert f"≈{ours['speedup'].item():.1f}×" == figure and ours["command"].item() in markdown


def test_a_job_is_changed_in_the_explorer_and_travels_to_plan(server, visit, tmp_path):
    page = visit(f"{server.url}/size")
    choose(page, "plan_model", "Qwen3-8B")
    choose(page, "plan_quantization", "nf4")
    enter(page, "plan_rank", "8 16")
    expect(main(page)).to_contain_text("more than one number")
    enter(page, "plan_rank", "24")
    expect(main(page)).to_contain_text("rank 24")
    settle(page)  # until a rerun ends, the page also holds what it showed before
    main(page).get_by_text("PEFT's own dropout").click()
    expect(answer(page)).to_contain_text("for fused DoRA with reused norms")
    expect(main(page).locator("svg").get_by_text("The GPU's capacity")).to_be_visible()
    figure = answer(page).inner_text().partition("≈")[2].partition(" ")[0]

    settle(page)
    page.get_by_role("button", name="Share").click()
    rows = pl.read_parquet(download(page, "Parquet", tmp_path)).filter(implementation="fused_reuse")
    in_map = rows.filter(model="Qwen2.5-7B", gpu="H100")["speedup"].item()
    markdown = download(page, "Markdown", tmp_path).read_text(encoding="utf-8")
    assert rows["batch"].n_unique() > 4 and rows["needed_mib"].count() == len(rows)
    assert f"≈{in_map:.1f}× estimated" in markdown and "batch 16" in markdown
    page.keyboard.press("Escape")

    menu(page, "Plan")
    expect(answer(page)).to_contain_text("Qwen3-8B on RTX 4090")
    expect(main(page)).to_contain_text(f"{figure} as fast")
    expect(main(page).locator(".figure.estimated")).to_have_count(4)
    enter(page, "plan_tokens", "1B")
    expect(main(page)).to_contain_text("1B tokens")
    upload(page, EXAMPLE_CONFIGS / "axolotl.yaml")
    expect(answer(page)).to_contain_text("SmolLM2-135M")
    expect(main(page)).to_contain_text("optimizer adamw_8bit")
    upload(page, EXAMPLE_CONFIGS / "adapter_config.json")
    expect(main(page)).to_contain_text("adapter_config.json is a config of PEFT.")
    expect(main(page)).not_to_contain_text("axolotl.yaml")
    assert "plan_optimizer" not in parameters(page) and parameters(page)["plan_tokens"] == ["1B"]


def test_nothing_is_cut_on_a_phone_or_a_laptop_and_a_table_sorts_its_estimates_too(server, visit):
    page = visit("about:blank")
    for width, paths in {
        390: ["", "size", "why", "plan", "result", "compare", "throughput"],
        1280: ["?job=all", "size", "why"],
        1024: [""],
    }.items():
        page.set_viewport_size({"width": width, "height": 900})
        for path in paths:
            page.goto(f"{server.url}/{path}")
            expect(main(page).locator("svg.marks [aria-roledescription]").first).to_be_attached()
            settle(page)
            assert page.evaluate(CUT) == [], (width, path)
            if not path:
                assert max(bar.bounding_box()["width"] for bar in bars(page).all()) > width / 5

    main(page).get_by_text("Times and memory, as a table").click()
    table = main(page).locator("table.rows")
    table.get_by_role("button", name="Speedup").click()
    figures = [text for text in table.locator('td[data-title="Speedup"]').all_inner_texts() if text]
    assert figures == sorted(figures, key=lambda text: float(text.strip("≈×"))) and "≈" in "".join(figures)
