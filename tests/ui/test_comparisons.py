from datetime import datetime
from html import unescape

import pytest
from perf.ui.views.comparisons import Selection, comparisons
from perf.ui.views.panels import headline, ranked_table

from perf.store.database import Store
from perf.ui.kit import markup
from perf.ui.views import panels, view
from tests.helpers import store_run

LATER = datetime(2026, 7, 1)


def timed(speedup):
    return {"peft": [10.0 * speedup, 10.1 * speedup], "fused": [10.0, 10.1]}


def frame_of(gpu="Test GPU"):
    return comparisons(Store(), Selection("measured", "gradient", "peft", ["fused"], gpu=[gpu]))


def speedups(frame):
    return [speedup and round(speedup, 6) for speedup in frame["speedup"]]


def bar_labels(frame):
    return list(map(tuple, panels.labelled(frame.drop_nulls("speedup").to_dicts())))


def test_the_default_view_is_the_papers_leaderboard():
    frame = comparisons(Store(), view.DEFAULT.selection()).filter(source="published")
    assert (len(bar_labels(frame)), frame["status"].to_list().count("oom")) == (16, 2)
    assert unescape(str(headline(frame, "gradient", "peft"))) == (
        "Forward and backward: the paper reports <strong>1.46–1.87×</strong> for its own kernels over "
        "its copy of PEFT 0.18's norm on B200, H200 and RTX PRO 6000."
    )


@pytest.mark.parametrize(
    "difference",
    [
        {"rank": 16},
        {"layers": 1},
        {"seq_len": 32},
        {"batch": 2},
        {"grad_accum": 2},
        {"precision": "bf16"},
        {"adapter_precision": "bf16"},
        {"dropout": 0.1},
        {"loss_tokens": 4},
        {"checkpointing": True},
        {"backend": "triton"},
        {"machine_id": "other"},
        {"threads": 1},
        {"quantization": "nf4"},
        {"target_modules": "q_proj,v_proj"},
    ],
    ids=lambda difference: next(iter(difference)),
)
def test_no_bar_mixes_configurations_and_no_two_read_alike(difference):
    store_run("a", timed(2), threads=2)
    store_run("b", timed(3), **{"threads": 2} | difference)
    frame = frame_of()
    assert speedups(frame) == [3, 2] and len(set(bar_labels(frame))) == 2


def test_the_newest_run_counts_and_not_the_best():
    store_run("a", timed(3))
    store_run("b", timed(2), created_at=LATER)
    store_run("c", {"fused": [1.0]}, created_at=datetime(2026, 8, 1))
    assert speedups(frame_of()) == [2]


def test_a_later_success_replaces_a_failure():
    store_run("a", {"peft": "oom", "fused": "oom"}, backend=None)
    store_run("b", timed(2), created_at=LATER)
    assert speedups(frame_of()) == [2]


def test_the_table_says_why_there_is_no_speedup():
    store_run("a", {"peft": "oom", "fused": [1234.5]})
    store_run("b", {"peft": [1.0], "fused": "mismatch"}, rank=1)
    store_run("c", {"fused": [1.0]}, rank=2)
    frame = frame_of()
    assert set(ranked_table(frame, "peft").select("Time (ms)", "peft (ms)", "Note").rows()) == {
        ("1,234", "out of memory", ""),
        (None, "1.00", "fused failed its check."),
        ("1.00", None, "peft was not in this run."),
    }
    assert headline(frame, "gradient", "peft") is None


def test_a_stalled_sample_gives_a_bar_and_no_absurd_interval():
    store_run("a", {"peft": [2.0, 2.0, 2.0], "fused": [1.0, 1.0, 1e5]})
    store_run("b", timed(1.5), rank=1)
    frame = frame_of()
    assert ranked_table(frame, "peft")["95% interval"].to_list() == ["too noisy", "1.44–1.57"]
    assert len(bar_labels(frame)) == 2


def test_widened_products_never_pass_for_fusion():
    store_run("a", timed(3), backend="torch_widened")
    assert "3.00×</strong> the speed" in (alone := headline(frame_of(), "gradient", "peft"))
    assert "widening" in alone
    store_run("b", timed(2))
    assert speedups(frame_of()) == [2, 3]
    assert "<strong>2.00×</strong>" in headline(frame_of(), "gradient", "peft")


def test_stored_text_stays_text():
    gpu = "=1+1'); <img src=x>"
    store_run("a", timed(2), gpu=gpu)
    frame = frame_of(gpu)
    assert "&lt;img src=x&gt;" in headline(frame, "gradient", "peft")
    assert "&lt;img src=x&gt;" in markup.table(ranked_table(frame, "peft"), {})
