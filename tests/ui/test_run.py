import json
import os

import pytest

from perf import paths
from perf.jobs import queue
from tests.helpers import store_run
from tests.ui.helpers import answer, commands, page_links, text, timed, warnings

DAY = 86_400


def ended_job(title, day, command="run", rows=(), **files):
    """A job's folder, as its process leaves it."""
    folder = paths.jobs_dir() / str(day * DAY * 10**9)
    folder.mkdir(parents=True)
    record = {"pid": os.getpid(), "title": title, "device": "cpu", "arguments": [title], "command": command}
    for name, content in (
        {queue.RECORD: json.dumps(record), queue.ROWS: json.dumps(rows), queue.LOG: ""} | files
    ).items():
        (folder / name).write_text(content)
        os.utime(folder / name, (day * DAY,) * 2)
    return folder


def cells(*messages):
    return [
        {"cell": "c", "outcome": "failed" if m else "stored", "run_id": None, "message": m} for m in messages
    ]


def test_cards_say_what_happened(visitor):
    ended_job("Full", 20_001, **{queue.LOG: "Error: The disk is full."})
    ended_job("Killed", 20_002)
    ended_job("All lost", 20_003, "sweep", cells("No B200.", "No B200."))
    ended_job("Half lost", 20_004, "sweep", cells(None, "No B200."))
    ended_job("Done", 20_005, rows=[{"run_id": "gone", "status": "ok"}])
    shown = text(visitor.open("/run"))
    badges = [line.rpartition(": ")[2] for line in shown.splitlines() if "-badge[" in line]
    assert badges == ["Finished]", "1 of 2 failed]", "Failed]", "Failed]", "Failed]"]
    for words in (
        "Submitted 2024-10-09 00:00 UTC, and ended 0.0 ms later. Run gone.",
        "no longer in the store",
        "The first failure: No B200.",
        "crashed or was killed",
        "The disk is full.",
    ):
        assert words in shown


def test_an_older_cards_links_open_its_own_run_and_keep_a_cut_off_that_hides_nothing(visitor):
    for day, run in enumerate(("old", "new"), 2):
        store_run(run, timed(day))
        ended_job(run, 20_000 + day, rows=[{"run_id": run, "status": "ok"}])
    links = page_links(visitor.open("/run?until=2030-01-01"))  # of equal labels, the last card's
    for label in ("All its figures", "Where its time goes", "Explore its size"):
        assert "2.00×" in answer(visitor.open(links[label])) and "until=2030" in links[label]
    assert "until" not in page_links(visitor.open("/run?until=2020-01-01"))["All its figures"]


def test_a_run_that_was_cancelled_while_it_was_profiled_says_that_its_times_are_stored(visitor):
    store_run("timed", timed(2))
    ended_job("Cut short", 20_000, **{queue.CANCELLED: "", queue.STORED_RUN: "timed"})
    shown = text(drawn := visitor.open("/run"))
    assert "Cancelled" in shown and "Its times were complete, and are stored" in shown and "2.00×" in shown
    assert "run=timed" in page_links(drawn)["All its figures"]


def test_the_form_opens_on_a_quick_look_and_refuses_what_cannot_fit(visitor):
    drawn = visitor.open("/run")
    assert (
        "--rank 16 --seq-len 256 --batch 3 --grad-accum 1 --loss-tokens 16 --dropout 0.05"
        in commands(drawn)[0]
    )
    assert [button.disabled for button in drawn.of_kind("button")] == [False]
    drawn = visitor.open("/run?run_model=Qwen3-VL-32B&run_preset=typical&run_device=cpu&run_rank=8192")
    assert "of its 64 layers would fit" in text(drawn) and drawn.of_kind("button")[-1].disabled


def test_the_form_says_when_it_cannot_measure_the_very_job_that_it_came_with(visitor):
    assert "not quite your job" in text(visitor.open("/run?plan_num_gpus=4&plan_zero=2"))
    assert "not quite your job" not in text(visitor.open("/run?plan_rank=8"))


def test_what_a_link_gets_wrong_in_the_form_is_named(visitor):
    drawn = visitor.open("/run?run_model=Gemma3-27&run_device=tpu")
    assert "Did you mean Gemma3-27B" in text(drawn) and "Unknown run_device" in text(drawn)
    assert [button.disabled for button in drawn.of_kind("button")] == [True]


@pytest.mark.parametrize("rank", ["abc", "1.5"])
def test_a_number_that_cannot_be_read_is_not_run_as_the_default(visitor, rank):
    drawn = visitor.open(f"/run?run_model=linear-8x8&run_rank={rank}")
    assert f"“Rank”: '{rank}'" in text(drawn)
    assert [button.disabled for button in drawn.of_kind("button")] == [True]


def test_fields_that_do_not_apply_are_left_out_and_not_refused(visitor):
    filled = "run_preset=typical&run_layers=2&run_loss_tokens=16&run_dropout=0.05&run_precision=fp32"
    for change in ("run_model=linear-8x8", "run_phase=inference&run_seq_len=64", "run_seq_len=8"):
        assert warnings(drawn := visitor.open(f"/run?{filled}&{change}")) == [] and commands(drawn), change
    fields = visitor.open(f"/run?{filled}&run_model=linear-8x8").of_kind("text_input")
    assert {"Layers", "Loss tokens"} <= {field.label for field in fields if field.disabled}


def test_a_job_for_another_machine_gets_its_command_even_if_it_is_too_large(visitor):
    (command,) = commands(drawn := visitor.open("/run?run_gpu=H200&run_model=Qwen3-VL-8B"))
    assert (
        "--precision bf16" in command and "--device cuda" in command and drawn.of_kind("button")[0].disabled
    )
    drawn = visitor.open("/run?run_gpu=H200&run_model=linear-4000000x4000000")
    assert "cannot fit" in text(drawn) and [button.disabled for button in drawn.of_kind("button")] == [True]
    assert "--model linear-4000000x4000000" in commands(drawn)[0]


def test_a_sweep_says_which_cells_are_large_or_cannot_fit_and_is_refused_if_none_can(visitor):
    huge = "/run?mode=sweep&sweep_model=linear-4000000x4000000"
    some, none = text(visitor.open(f"{huge}&sweep_model=linear-8x8")), text(visitor.open(huge))
    assert "Not every cell can run here" in some and "cannot fit" in some and "8 cells" in some
    assert "This sweep cannot run" in none and "cannot fit" in none
    long = "/run?mode=sweep&sweep_model=SmolLM2-135M&sweep_preset=typical&sweep_rank=8&sweep_rank=16"
    assert "For 2 cells" in (shown := text(visitor.open(long))) and "takes a CPU minutes or hours" in shown


def test_a_sweeps_numbers_are_read_as_people_type_them(visitor):
    sweep = "/run?mode=sweep&sweep_model=linear-8x8&"
    assert "seq_len = [1024]" in text(visitor.open(f"{sweep}sweep_seq_len=1,024"))
    for odd in ("rank=1.5", "rank=8+16", f"rank={10**400}", "dropout=nan", "dropout=inf"):
        assert "This sweep cannot run" in text(visitor.open(f"{sweep}sweep_{odd}")), odd
