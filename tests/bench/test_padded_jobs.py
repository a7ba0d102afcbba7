"""TRL's default job in the benchmark: its lengths, its contenders and its rounds."""

import csv

import pytest
import torch

from perf import paths, stopwatch
from perf.bench import batches, contenders, tuning
from perf.bench.models import find_blueprint
from perf.bench.subject import Subject
from perf.dora import what_ran
from perf.errors import InputError
from perf.workload import lengths
from perf.workload.request import ANY_GPU, Device, Request, plan_for
from tests.bench.helpers import failures, measure, narrow, saved_llama, small_plan

CPU = Device("cpu", "CPU (Test)", 16_000, "fp32")
PADDED = {"lengths": "4,21,9,13,2,7", "batch": 3, "grad_accum": 2, "dropout": 0.1, "checkpointing": True}


def subject_of(model, **flags):
    workload = small_plan(model=model, **PADDED | flags).workload
    return Subject(find_blueprint(workload), workload, torch.device("cpu"))


def test_a_list_is_taken_in_turn_and_cut():
    found = lengths.examples("40,310,95", 256, 2, 2)
    assert found.micro_batches == [[40, 256], [95, 40]] and (found.tokens, found.positions) == (431, 702)


@pytest.mark.parametrize(
    "row", list(csv.DictReader((paths.CATALOG / "lengths.csv").open())), ids=lambda r: r["data"]
)
def test_a_data_sets_typical_batch_has_its_share_of_padding(row):
    assert lengths.examples(row["data"], 2048, 8, 1).padding == pytest.approx(
        float(row["padding_at_8"]), abs=0.04
    )


@pytest.mark.parametrize("text", ["", "0", "1,024", "40;310", "-5", "1.5", "alpacca", "٣"])
def test_lengths_that_are_not_understood_are_refused(text):
    with pytest.raises(InputError, match="lengths"):
        Request(lengths=text)


def test_lengths_have_one_spelling():
    assert [Request(lengths=text)["lengths"] for text in (" 40, 310 95,", "GSM8K")] == ["40,310,95", "gsm8k"]


@pytest.mark.parametrize("device", [CPU, ANY_GPU])
def test_a_bare_run_is_a_small_version_of_trls_job(device):
    bare, sft = (plan_for(Request(**flags), device) for flags in ({}, {"preset": "sft", "model": "Qwen3-8B"}))
    differing = {name for name, value in bare.flags().items() if value != sft.flags()[name]}
    assert differing - {"precision"} == {"model", "layers", "loss_tokens"}
    assert {"peft", "lora", "lora_tuned", "fused_auto"} <= set(bare.implementations)


@pytest.mark.parametrize("quantization", ["none", "nf4"])
def test_every_contender_passes_its_check_and_counts_real_tokens(
    quantization, tmp_path, skipping_always_pays, bitsandbytes
):
    names = "peft,lora,peft_tuned,lora_tuned,fused_reuse,fused_adapter_dropout,fused_auto,fused_lora_auto"
    rows = measure(model=saved_llama(tmp_path), impl=names, quantization=quantization, repeats=1, **PADDED)
    assert not failures(rows)
    for row in rows.values():
        assert row["padding"] == pytest.approx(1 - 56 / 102) and row["gradient_error"] < 1e-5
        assert row["tokens_per_s_per_gpu"] == pytest.approx(1000 * 56 / row["time_ms"])
        assert row["profile_ms"]["base products"] > 0
    assert rows["lora_tuned"]["tags"]["tuned"].endswith(", no checkpointing")


@pytest.mark.parametrize("arrange", [batches.flattened, batches.one_at_a_time])
def test_the_experts_ways_train_as_the_padded_batch_does(arrange, tmp_path):
    subject, found = subject_of(saved_llama(tmp_path), dropout=0.0, loss_tokens=5), []
    for way in (tuning.Way(), tuning.Way(arrange, checkpointing=False)):
        subject.clear_gradients()
        with tuning.applied(subject, way):
            subject.micro_batch(subject.model, 1)
        found.append([each.grad for each in subject.trained.values()])
    torch.testing.assert_close(*found)
    assert subject.model.base_model.model.body.layers[0].gradient_checkpointing


def test_the_expert_takes_the_fastest_way_that_fits(tmp_path):
    def time_ms(way):
        if way.arrange is batches.flattened and not way.checkpointing:
            raise torch.OutOfMemoryError
        return flat_ms if way.arrange is batches.flattened else 2.0

    subject, found = subject_of(saved_llama(tmp_path)), []
    for flat_ms in (1.0, 3.0):  # noqa: B007
        found.append(str(tuning.fastest(subject, time_ms)))
    assert found == ["flattened", "one at a time, no checkpointing"]


def test_the_expert_does_not_flatten_examples_into_a_recurrence(monkeypatch):
    narrow("Qwen3.5-27B", monkeypatch)
    subject = subject_of("Qwen3.5-27B", layers=1)
    assert (
        tuning.fastest(subject, lambda way: way.arrange is not batches.flattened).arrange
        is batches.one_at_a_time
    )


def test_the_timed_passes_of_the_recommended_line_skip_and_recompute_nothing(tmp_path, skipping_always_pays):
    subject = subject_of(saved_llama(tmp_path))
    for _ in range(4):
        with contenders.install("fused_auto", subject, "torch") as contender:
            subject.micro_batch(contender.forward)
            report = what_ran(subject.model)
    assert report.recomputed == 1 / 4 and report.padding_skipped == pytest.approx(3 / 4 * (1 - 34 / 63))


@pytest.mark.parametrize(("noise", "repeats", "rounds"), [(0.001, 30, 5), (0.5, 7, 7)])
def test_until_adds_rounds_while_an_interval_is_too_wide(noise, repeats, rounds, monkeypatch):
    generator = torch.Generator().manual_seed(0)
    monkeypatch.setattr(
        stopwatch,
        "elapsed_ms",
        lambda work, device: (work(), 1 + noise * torch.rand((), generator=generator).item())[1],
    )
    assert measure(impl="peft,fused", until="1%", repeats=repeats)["fused"]["n"] == rounds


def test_until_takes_a_percentage_and_is_in_the_command():
    plan = plan_for(Request(until=" 2,5 %"), CPU)
    assert plan.repeats == 50 and "--until 2.5%" in plan.command()
    with pytest.raises(InputError, match="such as 3%"):
        Request(until="3")


@pytest.mark.parametrize(("cores", "others", "is_busy"), [(2, 8.0, True), (2, 0.5, False), (16, 80.0, False)])
def test_a_machine_is_busy_if_others_leave_our_threads_short(cores, others, is_busy, monkeypatch):
    monkeypatch.setattr(
        stopwatch.OtherWork, "_now", staticmethod(iter([(0.0, 0.0), (10.0, others)]).__next__)
    )
    monkeypatch.setattr("psutil.cpu_count", lambda: cores)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    assert ("took 40% of the cores" in stopwatch.OtherWork(torch.device("cpu")).warning()) == is_busy
