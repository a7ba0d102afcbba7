import json
import os
from datetime import datetime

from playwright.sync_api import expect

from perf import paths
from perf.jobs import queue
from tests.browser.helpers import control, main, parameters, settle
from tests.helpers import store_run

DAY = 86_400


def ended_job(title, submitted_day, ended_day, command="run", rows=(), log=""):
    """A job's folder, as its process leaves it."""
    folder = paths.jobs_dir() / str(submitted_day * DAY * 10**9)
    folder.mkdir(parents=True)
    record = {"pid": os.getpid(), "title": title, "device": "cpu", "arguments": [title], "command": command}
    for name, text in ((queue.RECORD, json.dumps(record)), (queue.ROWS, json.dumps(rows)), (queue.LOG, log)):
        (folder / name).write_text(text)
        os.utime(folder / name, (ended_day * DAY,) * 2)
    return f"job-{folder.name}"


def cells(*messages):
    return [
        {"cell": "c", "outcome": "failed" if m else "stored", "run_id": None, "message": m} for m in messages
    ]


def cards_say_what_happened(page_at):
    slow = ended_job("The slow one", 20_000, 20_030, log="Error: The disk is full.")
    oldest = ended_job("The oldest", 20_001, 20_001)
    ended_job("Another", 20_002, 20_002)
    lost = ended_job("All lost", 20_003, 20_003, "sweep", cells("No B200.", "No B200."))
    partly = ended_job("Half lost", 20_004, 20_004, "sweep", cells(None, "No B200."))
    done = ended_job("Done", 20_005, 20_005, rows=[{"run_id": "first", "status": "ok"}])

    page = page_at("run?run_gpu=H200&run_model=Qwen3-VL-8B&until=2030-01-01")
    expect(main(page).locator("pre").first).to_contain_text("--precision bf16")
    expect(main(page).locator("pre").first).to_contain_text("--device cuda")
    expect(page.get_by_role("button", name="Run benchmark")).to_be_disabled()
    expect(control(page, slow)).to_contain_text("The disk is full.")
    expect(control(page, lost).get_by_text("Failed").first).to_be_visible()
    expect(control(page, lost)).not_to_contain_text("Finished")
    expect(control(page, partly)).to_contain_text("1 of 2 failed")
    expect(control(page, done)).to_contain_text(
        "Submitted 2024-10-09 00:00 UTC, and ended 0 s later. Run first."
    )
    link = control(page, done).get_by_role("link", name="All its figures").get_attribute("href")
    assert "run=first" in link and "until=2030-01-01" in link

    expect(control(page, oldest)).to_have_count(0)
    settle(page)
    control(page, "older-jobs").get_by_role("button", name="Next").click()
    expect(control(page, oldest)).to_contain_text("crashed or was killed")


def compare_warns_and_keeps_a(page_at):
    page = page_at("compare?gpu=Test+GPU")
    a, b = (control(page, key).locator("input") for key in ("before", "after"))
    expect(main(page)).to_contain_text("Stock PEFT itself took 12.0 times as long in B")
    expect(a).to_have_value("Jun 01 00:00 · linear-64x32 · rank 8 · 16 tokens · first")
    settle(page)
    b.click()
    b.fill("rank 4")
    page.get_by_role("option", name="Jun 04").click()
    expect(main(page)).to_contain_text("They differ in rank")
    assert (parameters(page)["before"], parameters(page)["after"]) == (["first"], ["fourth"])
    settle(page)
    page.get_by_role("button", name="Set A to another run").click()
    expect(main(page)).to_contain_text("From A to B: 2 inconclusive")
    assert parameters(page)["before"] == ["third"]


def test_job_cards_and_compare(server, visit):
    """One server for both, since it takes longer to start than they do."""
    for run, day, ms, columns in (
        ("first", 1, 10, {}),
        ("third", 3, 10, {"rank": 4}),
        ("fourth", 4, 10, {"rank": 4}),
        ("cell", 5, 120, {"tags": {"sweep": "grid"}}),
    ):
        times = [ms * (1 + step / 200) for step in range(5)]
        store_run(run, {"peft": times, "fused": times}, created_at=datetime(2026, 6, day), **columns)
    for check in (cards_say_what_happened, compare_warns_and_keeps_a):
        check(lambda path: visit(f"{server.url}/{path}"))
