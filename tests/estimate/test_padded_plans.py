from dataclasses import replace

import pytest

from perf import catalog
from perf.errors import InputError
from perf.estimate.answer import answer
from perf.estimate.estimator import estimate
from perf.estimate.question import ask
from tests.helpers import invoke


def rows(**flags):
    found = answer(ask({"model": "Llama-3.1-8B", "gpu": "L40S", "preset": "sft"} | flags))
    return {row.implementation: row for row in found.rows}


def test_padding_takes_time_from_stock_and_none_from_the_expert_or_from_us():
    padded = rows()
    full, real = (rows(lengths="full", seq_len=length, loss_tokens=173) for length in (398, 173))
    assert full["lora"].step_ms < padded["lora"].step_ms < 1.05 * full["lora"].step_ms  # it needs a mask
    assert padded["lora_tuned"].step_ms == real["lora_tuned"].step_ms
    assert real["fused_auto"].step_ms == padded["fused_auto"].step_ms < 0.7 * full["fused_auto"].step_ms
    assert padded["lora"].peak_mib > full["lora"].peak_mib  # its longest batch must fit


def test_a_family_that_does_not_run_flat_pays_a_little_for_its_padding():
    padded = rows(model="Phi-4-mini")["fused_auto"].step_ms
    real = rows(model="Phi-4-mini", lengths="full", seq_len=173, loss_tokens=173)["fused_auto"].step_ms
    assert real < padded < 1.5 * real


def test_padding_is_not_skipped_where_the_library_would_not():
    job = ask({"model": "Qwen2.5-0.5B", "preset": "sft"}).job
    assert [estimate(job, catalog.gpus()[gpu]).skips_padding for gpu in ("T4", "H100")] == [True, False]


def test_what_is_kept_follows_the_memory_of_the_card():
    job, card = ask({"model": "Llama-3.1-8B", "preset": "typical"}).job, catalog.gpus()["RTX 4090"]
    found = [estimate(job, replace(card, memory_mib=1024 * gib)) for gib in (23, 32, 80)]
    assert [(each.kept.downs, each.kept.layers) for each in found[::2]] == [(False, 0), (True, 32)]
    assert found[0].step_ms > found[1].step_ms > found[2].step_ms and 0 < found[1].kept.layers < 32
    assert len({each.peak_mib for each in found}) == 1


def test_the_shares_of_the_work_show_what_stock_peft_wastes():
    job, card = ask({"model": "Llama-3.1-8B", "preset": "sft"}).job, catalog.gpus()["H100"]
    stock, ours = (
        estimate(replace(job, implementation=n), card).work_shares() for n in ("peft", "fused_auto")
    )
    assert stock["useful"] < 0.2 < stock["padding"] and stock["recomputing"] == pytest.approx(1 / 3, abs=0.03)
    assert ours["useful"] > 0.9 and ours["padding"] == ours["recomputing"] == 0


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("estimate --preset sft", "--lengths full"),
        ("estimate --impl fused_auto", "real device"),
        ("plan --preset sft --mean-seq-len 99", "beside --lengths"),
    ],
)
def test_what_is_not_modelled_is_refused(words, cause):
    with pytest.raises(InputError, match=cause):
        invoke(*words.split(), "--model", "Llama-3.1-8B")
