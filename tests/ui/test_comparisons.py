from datetime import datetime

import polars as pl

from perf.store.comparisons import Selection, pairs
from perf.store.database import Store
from perf.ui import comparisons
from perf.ui.comparisons import chart
from perf.ui.speedup.cards import cards
from tests.helpers import store_run
from tests.ui.helpers import timed

LATER = datetime(2026, 7, 1)
DIFFERENCES = {
    **{"rank": 16, "layers": 1, "seq_len": 32, "batch": 2, "grad_accum": 2, "precision": "bf16"},
    **{"adapter_precision": "bf16", "dropout": 0.1, "loss_tokens": 4, "checkpointing": True},
    **{"backend": "triton", "machine_id": "other", "threads": 1, "quantization": "nf4"},
    "target_modules": "q_proj,v_proj",
}


def compared(most=100, **selection):
    selection = Selection(**{"implementations": ["fused"], "where": {"gpu": ["Test GPU"]}} | selection)
    return comparisons.of_frame(pl.DataFrame(pairs(Store().at(None), selection, most)))


def speedups(rows):
    return [row["speedup"] and round(row["speedup"], 6) for row in rows]


def test_no_point_mixes_configurations_and_no_two_read_alike():
    store_run("usual", timed(2), threads=2)
    for speedup, (column, value) in enumerate(DIFFERENCES.items(), 3):
        store_run(column, timed(speedup), **{"threads": 2, column: value})
    rows = compared()
    assert speedups(rows) == list(range(len(DIFFERENCES) + 2, 1, -1))
    assert len(set(map(tuple, chart.labelled(rows)))) == len(rows)


def test_the_newest_run_counts_and_not_the_best():
    store_run("a", timed(3))
    store_run("b", timed(2), created_at=LATER)
    store_run("c", {"fused": [1.0]}, created_at=datetime(2026, 8, 1))
    assert speedups(compared()) == [2]


def test_a_later_success_replaces_a_failure():
    store_run("a", {"peft": "oom", "fused": "oom"}, backend=None)
    store_run("b", timed(2), created_at=LATER)
    assert speedups(compared()) == [2]


def test_each_run_is_set_against_its_fairest_baseline():
    store_run("train", {"peft": [90.0], "peft_paper": [70.0], "lora": [12.0], "fused": [10.0]})
    store_run("decode", {"peft": [50.0], "peft_cached": [20.0], "fused": [10.0]}, phase="inference")
    store_run("lora", {"lora": [15.0], "fused_lora": [10.0]}, rank=2)
    rows = compared(implementations=["fused", "fused_lora"])
    assert [(row["baseline"], row["speedup"]) for row in rows] == [
        ("peft", 9),
        ("peft_cached", 2),
        ("lora", 1.5),
    ]


def test_a_shortened_list_keeps_the_slowest_and_the_failed():
    for rank in range(1, 9):
        store_run(str(rank), {"peft": [float(rank)], "fused": [4.0]}, rank=rank)
    store_run("failed", {"peft": [1.0], "fused": "oom"}, rank=99)
    rows = compared(most=4)
    assert speedups(rows) == [2, 1.75, 0.5, 0.25, None] and rows[0]["matches"] == 9


def test_a_row_says_why_it_has_no_speedup():
    store_run("a", {"peft": "oom", "fused": [1234.5]})
    store_run("b", {"peft": [1.0], "fused": "mismatch"}, rank=1)
    store_run("c", {"fused": [1.0]}, rank=2)
    rows = compared()
    assert {comparisons.sentence(row).partition("there is no speedup. ")[2] for row in rows} == {
        "PEFT's DoRA ran out of memory.",
        "Fused failed its check.",
        "PEFT's DoRA was not part of this run.",
    }
    assert cards(rows, newest_alone=False) == []


def test_a_noisy_run_is_no_headline():
    store_run("a", {"peft": [2.0, 3.0, 4.0], "fused": [3.0, 2.0, 1.4]})
    (noisy,) = compared()
    assert noisy["speedup"] == 1.5 and noisy["speedup_high"] > 10 * noisy["speedup_low"] / 3
    assert cards([noisy])[0].value == "Too noisy" and "1.50" not in comparisons.sentence(noisy)
    store_run("b", timed(1.25), rank=1)
    rows = compared()
    assert [row["interval"] for row in rows] == ["too noisy", "1.25–1.25"]
    assert cards(rows, newest_alone=False)[0].value == "1.25×"


def test_widened_products_never_pass_for_fusion():
    store_run("a", timed(3), backend="torch_widened")
    (alone,) = cards(compared(), newest_alone=False)
    assert alone.value == "3.00×" and "widening" in alone.meaning
    store_run("b", timed(2))
    assert speedups(rows := compared()) == [2, 3]
    assert cards(rows, newest_alone=False)[0].value == "2.00×"


def test_sources_differ_in_shape_and_not_only_in_colour():
    assert len({(mark.shape, mark.hollow) for mark in chart.MARKS.values()}) == len(chart.MARKS)
