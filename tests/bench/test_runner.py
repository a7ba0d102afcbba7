import statistics

import pytest
import torch

from perf import stopwatch
from perf.bench import check, contenders, timing
from perf.bench.subject import Subject
from perf.bench.trial import Trial
from perf.dora.layers import plan
from perf.dora.ops.torch_backend import TorchBackend
from perf.host import host_bytes
from perf.store.published import published_results
from tests.bench.helpers import failures, measure, narrow
from tests.dora.helpers import DEVICES, count_norms


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize("phase", ["gradient", "inference", "step"])
def test_every_implementation_is_checked_and_timed(phase, precision, device):
    rows = measure(device, phase=phase, precision=precision, repeats=3)
    assert failures(rows) == {}
    assert rows.keys() - {"peft_cached"} == {"peft", "lora", "factored", "fused", "fused_reuse"}
    assert ("peft_cached" in rows) == (phase == "inference")
    for row in rows.values():
        assert len(row["samples_ms"]) == row["n"] == 3
        assert row["time_ms"] == statistics.median(row["samples_ms"])
        assert row["peak_mib"] > 0 and row["output_error"] < 0.02
        assert (row["gradient_error"] is None) == (phase == "inference")
        assert row["torch_version"].startswith(torch.__version__.split("+")[0]) and row["allocator"]
    assert rows["fused"]["backend"] in (["triton"] if device == "cuda" else ["torch", "torch_widened"])


@pytest.mark.parametrize("flags", [{"dropout": 0.1}, {"checkpointing": True}, {"batch": 3, "grad_accum": 3}])
def test_other_settings_pass_the_check(flags):
    assert failures(measure(**flags)) == {}


@pytest.mark.parametrize("device", DEVICES)
def test_compiled_peft_compiles_before_the_clock_starts(device, monkeypatch):
    take_sample = Trial.take_sample

    def without_compiling(trial, subject):
        with torch.compiler.set_stance("fail_on_recompile"):
            take_sample(trial, subject)

    monkeypatch.setattr(Trial, "take_sample", without_compiling)
    rows = measure(device, impl="peft_compiled,lora,fused", grad_accum=2)
    assert failures(rows) == {} and rows["peft_compiled"]["backend"] == "inductor"


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_the_bare_products_compute_lora(precision, device):
    assert failures(measure(device, impl="matmuls,fused", precision=precision, checkpointing=True)) == {}


def test_the_papers_layer_protocol_has_the_published_settings():
    row = measure(preset="paper", phase="step", precision="bf16", impl="peft,fused")["fused"]
    published = next(r for r in published_results().to_pylist() if r["phase"] == "step")
    assert row["status"] == "ok"
    for column in ("batch", "grad_accum", "adapter_precision", "optimizer"):
        assert row[column] == published[column]


@pytest.mark.parametrize("flags", [{}, {"model": "SmolLM2-135M", "layers": 3, "dropout": 0.1}])
def test_fused_layers_decide_their_plans_before_the_clock_starts(flags, monkeypatch):
    narrow("SmolLM2-135M", monkeypatch)
    take_sample = Trial.take_sample

    def without_deciding(trial, subject):
        with monkeypatch.context() as patched:
            patched.setattr(plan, "_decide", None)
            take_sample(trial, subject)

    monkeypatch.setattr(Trial, "take_sample", without_deciding)
    rows = measure(impl="fused_reuse,peft,fused_lora,fused_layers,lora", checkpointing=True, **flags)
    assert failures(rows) == {} and {row["n"] for row in rows.values()} == {2}


def test_rounds_interleave_and_rotate(monkeypatch):
    order = []
    monkeypatch.setattr(Trial, "take_sample", lambda trial, _: order.append(trial.implementation))
    measure(impl="peft,lora,fused")
    assert order == ["peft", "lora", "fused", "lora", "fused", "peft"]


def test_a_reused_norm_is_computed_once_inside_each_timed_window(monkeypatch):
    calls = count_norms(monkeypatch)

    def timed(work, _):
        calls.clear()
        work()
        return float(len(calls))

    monkeypatch.setattr("perf.stopwatch.elapsed_ms", timed)
    rows = measure(impl="fused,fused_reuse", grad_accum=4, checkpointing=True)
    assert (rows["fused"]["samples_ms"], rows["fused_reuse"]["samples_ms"]) == ([8, 8], [1, 1])


def test_a_wrong_gradient_is_a_mismatch_without_a_time(monkeypatch):
    backward = TorchBackend.compose_backward

    def off_by_a_percent(*args):
        dz, dgain = backward(*args)
        return dz, 1.01 * dgain

    monkeypatch.setattr(TorchBackend, "compose_backward", off_by_a_percent)
    rows = measure(impl="lora,fused")
    assert (rows["lora"]["status"], rows["fused"]["status"]) == ("ok", "mismatch")
    assert "magnitude gradient" in rows["fused"]["message"] and rows["fused"]["time_ms"] is None


@pytest.mark.parametrize(("complaints", "status"), [("-", "ok"), ("x-x--", "ok"), ("x--xx", "mismatch")])
def test_a_complaint_is_settled_by_the_best_of_five_batches(complaints, status, monkeypatch):
    batches, compare = [], Trial.compare

    def sometimes_off(trial, subject, exact):
        compare(trial, subject, exact)
        if trial.implementation == "fused":
            trial.errors["output"] += complaints[len(batches)] == "x"
            batches.append(subject.inputs.sum().item())

    monkeypatch.setattr(Trial, "compare", sometimes_off)
    assert measure(impl="fused")["fused"]["status"] == status
    assert len(set(batches)) == len(complaints)


def exhaust_memory(*_, **__):
    return torch.empty(host_bytes(), dtype=torch.uint8)


def test_running_out_of_memory_is_a_row_and_the_others_go_on(monkeypatch):
    monkeypatch.setattr(contenders.FactoredVariant, "forward", exhaust_memory)
    rows = measure(impl="factored,peft,fused")
    assert failures(rows).keys() == {"factored"}
    assert (rows["factored"]["status"], rows["factored"]["peak_mib"]) == ("oom", None)


def test_a_row_says_when_the_reference_did_not_fit(monkeypatch):
    monkeypatch.setattr(check, "observe_reference", exhaust_memory)
    row = measure(impl="fused")["fused"]
    assert row["output_error"] is None and "Not checked" in row["message"]


def test_a_mismatch_stands_when_only_loras_reference_does_not_fit(monkeypatch):
    observe, backward = check.observe_reference, TorchBackend.compose_backward
    monkeypatch.setattr(
        check,
        "observe_reference",
        lambda s, name, b: exhaust_memory() if name == "lora" else observe(s, name, b),
    )
    monkeypatch.setattr(TorchBackend, "compose_backward", lambda *a: (backward(*a)[0], 2 * backward(*a)[1]))
    rows = measure(impl="peft,lora,fused")
    assert (rows["fused"]["status"], rows["peft"]["message"]) == ("mismatch", None)
    assert "Not checked" in rows["lora"]["message"]


def test_peak_memory_counts_live_tensors():
    def work():
        for _ in range(3):
            torch.ones(2**20).sum()

    assert stopwatch.peak_mib(work, torch.device("cpu"), [torch.ones(2**19)]) == pytest.approx(6, abs=0.01)


def test_fused_needs_less_memory_than_peft():
    rows = measure(model="linear-512x512", impl="peft,fused", precision="bf16", repeats=1)
    assert rows["fused"]["peak_mib"] < rows["peft"]["peak_mib"]


@pytest.mark.parametrize("phase", ["gradient", "inference"])
def test_a_single_layer_leaves_the_cache_right_before_each_sample(phase, monkeypatch):
    steps, micro_batch = [], Subject.micro_batch
    monkeypatch.setattr(timing, "evict_cache", lambda _: steps.append("evict"))
    monkeypatch.setattr(stopwatch, "elapsed_ms", lambda work, _: steps.append("clock") or work() or 1.0)
    monkeypatch.setattr(Subject, "micro_batch", lambda *a: steps.append("work") or micro_batch(*a))
    measure(impl="fused_reuse", phase=phase, repeats=3)
    assert " ".join(steps).count("evict clock work") == steps.count("evict") == 3
