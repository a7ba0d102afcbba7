"""The arithmetic against measurements."""

import pytest

from perf import catalog
from perf.estimate import accuracy
from perf.estimate.estimator import estimate, peak_mib
from perf.estimate.question import ask
from perf.store.published import published_results
from tests.bench.helpers import measure
from tests.helpers import printed_json


def errors(kind):
    return {check.case: abs(check.error_percent) for check in accuracy.checks() if check.kind == kind}


def estimated(gpu, **flags):
    return estimate(ask(flags).job, catalog.gpus()[gpu])


@pytest.mark.parametrize(
    ("kind", "cases", "percent"),
    [
        (accuracy.PAPER_TIME, 18, 10),
        (accuracy.PAPER_MEMORY, 18, 7),
        (accuracy.RATIO, 5, 20),
        (accuracy.MEMORY, 6, 10),
    ],
)
def test_every_public_figure_is_met(kind, cases, percent):
    assert len(errors(kind)) == cases and max(errors(kind).values()) < percent


def test_every_fine_tunes_time_is_within_a_quarter_but_one_that_includes_evaluations():
    beyond = [case for case, error in errors(accuracy.TIME).items() if error > 25]
    assert len(errors(accuracy.TIME)) == 18 and beyond == [
        "remilia, Mistral-7B, H100, none, 512 tokens, peft"
    ]


def test_the_papers_failures_are_predicted():
    rows = published_results().to_pylist()
    rows = [row for row in rows if (row["phase"], row["implementation"]) == ("gradient", "peft")]
    assert [row["status"] for row in rows].count("oom") == 2 and len(rows) == 20
    for row in rows:
        found = estimated(row["gpu"], model=row["model"], rank=row["rank"], impl="peft_paper", preset="paper")
        assert found.fits == (row["status"] == "ok")


def test_an_estimate_is_given_the_error_of_cases_like_it():
    small = estimated("T4", model="Qwen2.5-1.5B", preset="typical", seq_len=64)
    assert {check.traits.gpu for check in accuracy.like(small)} == {"T4", "V100 PCIe"}
    assert small.host_bound and small.step_range_ms[0] < small.step_ms < small.step_range_ms[1]
    usual = estimated("H200", model="Llama-3.1-8B", preset="typical")
    assert {check.kind for check in accuracy.like(usual)} == {accuracy.TIME}
    assert "on H200" in accuracy.error_of(estimated("H200", model="Llama-3.1-8B", preset="paper"))
    assert len(printed_json("estimate", "--check")) == len(accuracy.checks())


@pytest.mark.parametrize(
    "flags",
    [
        {"rank": 8, "seq_len": 96, "loss_tokens": 96, "checkpointing": True},
        {"rank": 256, "seq_len": 128, "loss_tokens": 4, "checkpointing": False},
        {"preset": "qlora", "seq_len": 64, "loss_tokens": 4, "targets": "q_proj,v_proj"},
    ],
)
def test_a_cpus_real_peak_is_met_at_other_ranks_and_loss_lengths(flags, bitsandbytes):
    flags |= {"model": "SmolLM2-135M", "layers": 2, "grad_accum": 2, "precision": "fp32", "phase": "gradient"}
    for name, row in measure(impl="peft,lora,fused_reuse", repeats=1, **flags).items():
        assert peak_mib(ask(flags | {"impl": name}).job) == pytest.approx(row["peak_mib"], rel=0.08)
