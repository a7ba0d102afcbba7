"""Jobs, from the form to their cards, and comparing their runs."""

import shlex
from datetime import datetime

from playwright.sync_api import expect

from perf.jobs import queue
from tests.browser.helpers import answer, bars, choose, control, enter, main, parameters, settle, upload
from tests.helpers import eventually, small_config, store_run, stored
from tests.ui.test_run import ended_job

# With a flag that only this file sets.
UPLOADS = {
    "adapter_config.json": ("PEFT", "--rank 16 --seq-len 2048"),
    "llama_factory.yaml": ("LLaMA-Factory", "--targets down_proj,q_proj,v_proj"),
    "torchtune.yaml": ("torchtune", "--adapter-precision bf16 --phase gradient --rank 64"),
    "trl.yaml": ("TRL", "--quantization nf4"),
    "axolotl.yaml": ("axolotl", "--rank 32 --seq-len 16 --batch 2"),
}
SWEEP = "run?mode=sweep&sweep_model=linear-32x32&sweep_seq_len=8&sweep_impl=peft&sweep_impl=fused"


def test_the_form_is_changed_cut_down_filled_from_configs_and_run(bitsandbytes, server, visit, tmp_path):
    page = visit(f"{server.url}/run")
    run, command = page.get_by_role("button", name="Run benchmark"), main(page).locator("pre").first
    expect(run).to_be_enabled()
    assert parameters(page) == {}
    choose(page, "run_model", "linear-1024x1024")
    expect(command).to_contain_text("--model linear-1024x1024")
    assert parameters(page)["run_preset"] == ["sft"] and not page.get_by_test_id("stAlert").count()
    choose(page, "run_model", "Qwen2.5-1.5B")
    enter(page, "run_lengths", "full")
    enter(page, "run_seq_len", "65536")
    page.get_by_role("button", name="Cut it down").click()
    expect(main(page)).to_contain_text("Cut down: sequence length from 65536 to 256; batch from 3 to 1.")

    (stranger := tmp_path / "notes.yaml").write_text("just: <b>words</b>")
    upload(page, stranger)
    expect(main(page)).to_contain_text("notes.yaml is not a training config")
    for name, (tool, flags) in UPLOADS.items():
        upload(page, small_config(name, tmp_path))
        expect(main(page)).to_contain_text(f"{name} is a config of {tool}.")
        expect(command).to_contain_text(flags)
    expect(main(page)).to_contain_text("sample_packing")
    expect(control(page, "run_rank").locator("input")).to_have_value("32")

    page.keyboard.press("Escape")
    settle(page)
    run.click()
    expect(page.get_by_role("progressbar")).to_be_visible()
    page.reload()
    expect(main(page)).to_contain_text("Finished")
    expect(bars(page)).to_have_count(2)
    rows = stored("FROM results WHERE source = 'measured' AND NOT shipped ORDER BY implementation")
    assert [(row["implementation"], row["status"], row["quantization"], row["dropout"]) for row in rows] == [
        (name, "ok", "nf4", 0.05) for name in ("fused_adapter_dropout", "fused_reuse", "lora", "peft")
    ]
    (job,) = queue.jobs()
    assert job.arguments == shlex.split(rows[0]["command"])[2:] and not server.has_loaded_torch()
    assert (job.folder / queue.STORED_RUN).read_text() == rows[0]["run_id"]
    page.get_by_role("link", name="Speedup").click()
    expect(main(page).locator(".figure.yours")).to_contain_text("Your run of")


def test_a_link_starts_no_job_and_jobs_queue_cancel_and_page(server, visit):
    oldest, *_ = [ended_job(f"Job {day}", day) for day in range(20_000, 20_004)]
    endless = "run_model=linear-48x40&run_rank=4&run_seq_len=8&run_repeats=10000&run_grad_accum=512"
    page = visit(f"{server.url}/run?{endless}&gpu=H200")
    run = page.get_by_role("button", name="Run benchmark")
    expect(run).to_be_enabled()
    expect(control(page, "gpu")).to_contain_text("H200")
    assert queue.active_jobs() == []

    run.dblclick()
    expect(main(page)).to_contain_text("Running")
    choose(page, "run_phase", "step")
    expect(main(page)).to_contain_text("--phase step")
    run.click()
    expect(main(page)).to_contain_text("Queued")
    assert len(queue.active_jobs()) == 2
    page.get_by_text("Log", exact=True).first.click()
    expect(main(page)).to_contain_text("Loading PyTorch")
    for cancelled in (1, 2):
        settle(page)
        page.get_by_role("button", name="Cancel").first.click()
        expect(page.get_by_text("Cancelled")).to_have_count(cancelled)
    assert queue.active_jobs() == []

    expect(control(page, f"job-{oldest.name}")).to_have_count(0)
    settle(page)
    control(page, "older-jobs").get_by_role("button", name="Next").click()
    expect(control(page, f"job-{oldest.name}")).to_contain_text("crashed or was killed")


def test_a_sweep_from_two_tabs_is_one_job_resumes_and_outlives_a_restart(server, visit, data_dir):
    first = visit(f"{server.url}/{SWEEP}")
    enter(first, "sweep_rank", "2 4")
    expect(main(first)).to_contain_text("2 cells: 0 finished, 2 to run")
    first.wait_for_url(lambda _: parameters(first).get("sweep_rank") == ["2", "4"])
    address = first.url
    for tab in (first, visit(address)):
        tab.set_viewport_size({"width": 1280, "height": 600})
        tab.get_by_role("button", name="Run sweep").click()
        expect(tab.get_by_role("progressbar")).to_be_in_viewport()
    assert len(queue.jobs()) == 1
    first.close()
    tab.get_by_role("button", name="Cancel").click()
    expect(main(tab)).to_contain_text("Cancelled")
    settle(tab)
    tab.get_by_role("button", name="Resume").click()
    expect(tab.get_by_role("progressbar")).to_be_in_viewport()
    expect(tab.get_by_role("button", name="Resume")).to_have_count(0)
    tab.close()
    job, _ = queue.jobs()

    server.stop()
    assert job.state() in ("queued", "running")
    server.start()
    eventually(lambda: not job.process())
    page = visit(address)
    expect(main(page)).to_contain_text("2 cells: 2 finished, 0 to run")
    expect(main(page)).to_contain_text("Finished")
    rows = stored("FROM results WHERE tags['sweep'] = 'grid'")
    assert len(rows) == 4

    choose(page, "sweep_precision", rows[0]["precision"])  # the default
    settle(page)
    expect(main(page)).to_contain_text("2 cells: 2 finished, 0 to run")
    next(data_dir.glob("sweep-*.parquet")).write_bytes(b"PAR1")
    enter(page, "sweep_rank", "2, 4, 8")
    expect(main(page)).to_contain_text("3 cells: 1 finished, 2 to run")
    settle(page)
    page.get_by_role("link", name="Explore its size").click()
    expect(answer(page)).to_contain_text("Measured for linear-32x32")


def test_compare_keeps_a_while_b_changes_and_offers_a_better_one(server, visit):
    for run, day, rank in (("first", 1, 8), ("third", 3, 4), ("fourth", 4, 4), ("fifth", 5, 8)):
        times = [10 + step / 20 for step in range(5)]
        store_run(run, {"peft": times, "fused": times}, created_at=datetime(2026, 6, day), rank=rank)
    page = visit(f"{server.url}/compare?gpu=Test+GPU")
    expect(answer(page)).to_contain_text("From A to B")
    settle(page)
    control(page, "after").locator("input").click()
    page.get_by_role("option", name="Jun 04").click()
    expect(main(page)).to_contain_text("They differ in rank")
    assert (parameters(page)["before"], parameters(page)["after"]) == (["first"], ["fourth"])
    settle(page)
    page.get_by_role("button", name="Set A to another run").click()
    expect(main(page)).to_contain_text("From A to B: 1 unchanged")
    assert parameters(page)["before"] == ["third"]
