from dataclasses import replace

import pytest

from perf.estimate.flops import deepspeed_flops_per_token, flops_per_token
from perf.workload.shape import known_shape
from tests.helpers import store_run, stored


def test_both_counts_give_the_figures_of_one_logged_step():
    shape, tokens_per_s = known_shape("GPT25B"), 65536 / 12.3121 / 32
    assert deepspeed_flops_per_token(shape, 65536, True) * tokens_per_s / 1e12 == pytest.approx(
        107.49, abs=0.01
    )
    assert flops_per_token(shape, "step", 65536).model * tokens_per_s / 1e12 == pytest.approx(54.98, abs=0.01)


def test_the_longest_run_has_the_mfu_of_one_convention():
    (row,) = stored("FROM throughput WHERE seq_len = 420000")
    assert (round(row["reported_tflops_per_gpu"], 1), round(100 * row["mfu"], 1)) == (81.8, 10.6)
    assert row["mfu"] < row["hfu"] < 4 / 3 * row["mfu"] and "assumed" in row["message"]


def test_our_own_rows_count_four_flops_for_a_frozen_weight():
    store_run("a", {"fused": [2.0]}, gpu="H200", precision="bf16")
    (row,) = stored("FROM throughput WHERE run_id = 'a'")
    assert row["tflops_per_gpu"] == pytest.approx(16 * (4 * 64 * 32 + 6 * 8 * 96) / 2e-3 / 1e12)
    assert row["mfu"] == row["hfu"] == pytest.approx(row["tflops_per_gpu"] / 989)


def test_fp8_is_held_against_the_fp8_peak():
    rows = stored("SELECT DISTINCT precision, peak_tflops FROM throughput WHERE gpu = 'GB200' ORDER BY 1")
    assert [tuple(row.values()) for row in rows] == [("bf16", 2500), ("fp8-mx", 5000)]


def test_every_blank_says_why():
    assert stored("FROM throughput WHERE (mfu IS NULL OR hfu IS NULL) AND why_blank IS NULL") == []
    reasons = {row["model"]: row["why_blank"] for row in stored("FROM throughput")}
    assert "shape of GPT-OSS-120B is unknown" in reasons["GPT-OSS-120B"] and "peak" in reasons["SmolLM2-135M"]
    assert len(stored("FROM throughput")) == len(stored("FROM results"))


def test_multi_token_prediction_counts_in_full_training_only():
    (row,) = stored("FROM throughput WHERE model = 'Qwen3.6-35B-A3B' AND gpu = 'H100'")
    assert row["tflops_per_gpu"] == pytest.approx(row["reported_tflops_per_gpu"], rel=0.04)
    shape = known_shape("Qwen3.6-35B-A3B")
    plain = replace(shape, mtp_blocks=())
    for phase, rank in (("step", 16), ("inference", None)):
        assert flops_per_token(shape, phase, 4096, rank) == flops_per_token(plain, phase, 4096, rank)
