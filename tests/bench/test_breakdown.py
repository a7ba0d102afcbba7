from collections import Counter
from types import SimpleNamespace

import pytest
import torch
from peft.tuners.lora.dora import DoraLinearLayer
from torch.autograd import DeviceType

from perf.bench import breakdown
from perf.dora.ops.backends import WIDENED
from perf.workload.implementations import PARTS
from tests.bench.helpers import failures, measure, small_plan
from tests.dora.helpers import DEVICES


@pytest.mark.parametrize("device", DEVICES)
def test_only_dora_spends_time_on_a_norm(device):
    untouched = dict(vars(DoraLinearLayer))
    rows = measure(device, grad_accum=3)
    for name, row in rows.items():
        assert tuple(row["profile_ms"]) == PARTS and row["matmul_tflops"] > 0
        assert {part for part, ms in row["profile_ms"].items() if ms == 0} - {"the rest"} == (
            {"norm"} if name == "lora" else set()
        )
        times = [entry["time_ms"] for entry in row["operators"]]
        assert times == sorted(times, reverse=True) and sum(times) <= 1.001 * sum(row["profile_ms"].values())
    assert dict(vars(DoraLinearLayer)) == untouched


@pytest.mark.parametrize(("name", "norm_products"), [("peft", 2), ("lora", 0), ("factored", 3), ("fused", 3)])
@pytest.mark.parametrize("checkpointing", [False, True])
def test_each_product_is_put_where_it_belongs(name, norm_products, checkpointing, monkeypatch):
    counted, classified = Counter(), breakdown._classified

    def counting(*arguments):
        for event, part, outer in classified(*arguments):
            counted[part] += event.name() in breakdown.PRODUCTS
            yield event, part, outer

    monkeypatch.setattr(breakdown, "_classified", counting)
    measure(impl=name, checkpointing=checkpointing)
    forwards = 1 + checkpointing
    expected = {
        "base products": forwards + 1,
        "adapter products": 2 * forwards + 4,
        "norm": forwards * norm_products,
    }
    assert +counted == +Counter(expected)


def test_operators_are_counted_for_every_micro_batch(monkeypatch):
    monkeypatch.setattr(breakdown, "OPERATORS_KEPT", None)
    operators = measure(impl="lora", grad_accum=5)["lora"]["operators"]
    calls = {(entry["operator"], entry["part"]): entry["calls"] for entry in operators}
    assert calls["aten::mm", "base products"] == 2 * 5


def test_a_profiler_that_fails_costs_no_measurement(monkeypatch):
    monkeypatch.setattr(breakdown, "profiled", lambda *_: 1 / 0)
    rows = measure(impl="fused")
    assert failures(rows) == {} and rows["fused"]["n"] == 2 and "Not profiled" in rows["fused"]["message"]


def test_utilization_is_a_percentage_or_unknown(monkeypatch):
    monkeypatch.setattr("perf.bench.timing.MIN_SECONDS", 1e9)
    assert measure(impl="fused")["fused"]["utilization_percent"] is None
    monkeypatch.setattr("perf.bench.timing.MIN_SECONDS", 1e-9)
    assert 0 < measure(impl="fused", grad_accum=300)["fused"]["utilization_percent"] <= 100


def event(name, start, end, number, operator=0, device=DeviceType.CPU):
    """As Kineto reports it. A launch and its kernel share a number, and name the operator that was open."""
    values = {
        "name": name,
        "start_ns": start,
        "end_ns": end,
        "duration_ns": end - start,
        "device_type": device,
    }
    values |= {"correlation_id": number, "linked_correlation_id": operator, "is_user_annotation": False}
    values |= {"start_thread_id": 1, "fwd_thread_id": 0, "sequence_nr": -1, "shapes": [[24, 96], [96, 64]]}
    return SimpleNamespace(**{key: lambda value=value: value for key, value in values.items()})


def test_a_kernel_that_no_operator_launched_counts_where_it_was_launched():
    million, gpu = 10**6, DeviceType.CUDA
    events = [
        event(breakdown.TIMED, 0, 100, 1),
        event("dorabench: layer 96 64", 10, 90, 2),
        event("dorabench: norm", 11, 30, 3),
        event("cuLaunchKernelEx", 12, 13, 4),  # its number is also an operator's
        event("norm_kernel", 200, 200 + 7 * million, 4, device=gpu),
        event("aten::mm", 40, 50, 4),
        event("cudaLaunchKernel", 41, 42, 5, operator=4),
        event("gemm", 300, 300 + 5 * million, 5, operator=4, device=gpu),
        event("FusedDora", 60, 80, 6),
        event("compose_kernel", 400, 400 + 2 * million, 9, operator=6, device=gpu),  # its launch is missing
    ]
    subject = SimpleNamespace(
        device=torch.device("cuda"), workload=small_plan().workload, row_counts=lambda: {24}
    )
    parts, operators = breakdown._attribute(events, subject)
    assert parts == dict(zip(PARTS, (5, 0, 7, 2, 0), strict=True))
    assert [entry["operator"] for entry in operators] == ["norm_kernel", "aten::mm", "compose_kernel"]


def test_widened_and_four_bit_products_count_as_products(monkeypatch, bitsandbytes):
    counted, classified = Counter(), breakdown._classified

    def counting(*arguments):
        for event, part, outer in classified(*arguments):
            counted[event.name(), part] += 1
            yield event, part, outer

    monkeypatch.setattr(breakdown, "_classified", counting)
    monkeypatch.setattr("perf.dora.ops.backends.best_backend", lambda *_: WIDENED)
    monkeypatch.setattr("perf.dora.ops.widened_backend.TILE", 48)
    measure(impl="fused", precision="bf16", quantization="nf4")
    assert counted["aten::addmm_", "base products"] == 4  # two tiles in each direction
    assert {part for name, part in counted if name.startswith("bitsandbytes::")} == {"base products"}
