from urllib.parse import urlencode

from playwright.sync_api import expect

from perf.jobs import queue
from tests.browser.helpers import bars, choose, control, main, parameters, settle
from tests.helpers import store_run

SMALL_RUN = "run_model=linear-48x40&run_rank=4&run_seq_len=8"


def test_a_filtered_view_opens_from_its_link_after_a_restart(server, visit):
    page = visit(server.url)
    expect(bars(page, "measured").first).to_be_visible()
    main(page).get_by_text("The paper's protocol").click()
    expect(bars(page, "published")).to_have_count(16)
    main(page).get_by_text("All results").click()
    assert server.listening_on() == {"127.0.0.1"}

    choose(page, "gpu", "RTX PRO 6000")
    choose(page, "gpu", "H200")
    choose(page, "model", "Qwen3-VL-32B")
    choose(page, "baseline", "factored", "Factored norm")
    expect(main(page)).to_contain_text("1.18× for its own kernels over its factored norm")

    page.get_by_role("link", name="Run", exact=True).click()
    expect(page.get_by_role("button", name="Run benchmark")).to_be_visible()
    expect(control(page, "gpu")).to_contain_text("RTX PRO 6000")
    page.get_by_role("link", name="Speedup").click()
    expect(bars(page)).to_have_count(1)
    page.get_by_role("button", name="Share").click()
    link = page.get_by_test_id("stPopoverBody").locator("pre").inner_text()
    assert parameters(page) == {
        "job": ["all"],
        "gpu": ["RTX PRO 6000", "H200"],
        "model": ["Qwen3-VL-32B"],
        "baseline": ["factored"],
    }
    address = page.url
    page.goto("about:blank")

    server.stop()
    server.start()
    for url in (link, address):
        colleague = visit(url)
        expect(main(colleague)).to_contain_text("1.18× for its own kernels over its factored norm")
        expect(bars(colleague)).to_have_count(1)
        expect(main(colleague).locator("table.rows")).to_contain_text("out of memory")


def test_an_empty_selection_is_run_from_the_page_and_then_plotted(server, visit):
    page = visit(f"{server.url}/?model=linear-48x40&precision=fp32&source=measured")
    expect(main(page)).to_contain_text("No measured result matches this selection")
    page.get_by_role("link", name="Run this benchmark").click()
    expect(main(page)).to_contain_text("dorabench run --model linear-48x40 --precision fp32")
    expect(control(page, "run_device").locator("input")).not_to_have_value("")
    control(page, "run_rank").locator("input").fill("4")
    page.keyboard.press("Enter")
    expect(main(page)).to_contain_text("--rank 4")

    page.get_by_role("button", name="Run benchmark").click()
    expect(page.get_by_role("progressbar")).to_be_visible()
    page.reload()
    expect(main(page)).to_contain_text("Finished")
    expect(bars(page)).to_have_count(2)
    page.get_by_role("link", name="Open on the Speedup page").click()
    expect(main(page)).to_contain_text("the speed of PEFT's DoRA on")

    colleague = visit(page.url)
    expect(bars(colleague, "linear-48x40")).to_have_count(2)
    expect(main(colleague)).not_to_contain_text("Unknown")
    assert len(queue.jobs()) == 1 and not server.has_loaded_torch()


def test_a_link_starts_no_job_and_jobs_queue_and_cancel(server, visit):
    page = visit(f"{server.url}/run?{SMALL_RUN}&run_repeats=10000&run_grad_accum=512&gpu=H200")
    run = page.get_by_role("button", name="Run benchmark")
    expect(run).to_be_enabled()
    expect(control(page, "gpu")).to_contain_text("H200")
    assert queue.jobs() == []

    run.dblclick()
    expect(main(page)).to_contain_text("Running")
    choose(page, "run_phase", "step")
    expect(main(page)).to_contain_text("--phase step")
    run.click()
    expect(main(page)).to_contain_text("Queued")
    assert len(queue.jobs()) == 2
    page.get_by_text("Log", exact=True).first.click()
    expect(main(page)).to_contain_text("% Round ")

    for cancelled in (1, 2):
        settle(page)
        page.get_by_role("button", name="Cancel").first.click()
        expect(page.get_by_text("Cancelled")).to_have_count(cancelled)
    assert queue.active_jobs() == []


def test_what_a_link_gets_wrong_is_named_as_plain_text(server, visit, data_dir):
    store_run("a", {"peft": [2.0], "fused": [1.0]})
    (data_dir / "torn.parquet").write_bytes(b"PAR1")
    odd = "`[a](b) **c** :red[d] <b>e</b> ');--"
    query = {"model": odd, "gpu": "h200", "phase": "gradients", "rank": "big", "modle": "x"}
    page = visit(f"{server.url}/?{urlencode(query)}")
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

    page = visit(f"{server.url}/run?run_model=Gemma3-27&run_rank=1.5&run_device=tpu")
    for text in ("Did you mean Gemma3-27B", "'1.5' is not a whole number", "Unknown run_device tpu"):
        expect(main(page)).to_contain_text(text)
    expect(page.get_by_role("button", name="Run benchmark")).to_be_disabled()


def test_a_visitor_who_comes_by_another_name_may_only_look(server, visit):
    # Browsers resolve *.localhost to loopback themselves, so the test needs no open port.
    page = visit(f"http://team.localhost:{server.port}/run?{SMALL_RUN}")
    expect(main(page)).to_contain_text("read-only")
    expect(page.get_by_role("button", name="Run benchmark")).to_be_disabled()
