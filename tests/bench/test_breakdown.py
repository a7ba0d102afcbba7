from collections import Counter

import pytest
from peft.tuners.lora.dora import DoraLinearLayer

from perf.bench import breakdown
from perf.spec.implementations import PARTS
from tests.bench.helpers import failures, measure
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


def test_a_profiler_that_fails_costs_no_measurement(monkeypatch):
    monkeypatch.setattr(breakdown, "parts_ms", lambda *_: 1 / 0)
    rows = measure(impl="fused")
    assert failures(rows) == {} and rows["fused"]["n"] == 2 and "Not profiled" in rows["fused"]["message"]


def test_utilization_is_a_percentage_or_unknown(monkeypatch):
    monkeypatch.setattr("perf.bench.timing.MIN_SECONDS", 1e9)
    assert measure(impl="fused")["fused"]["utilization_percent"] is None
    monkeypatch.setattr("perf.bench.timing.MIN_SECONDS", 1e-9)
    assert 0 < measure(impl="fused", grad_accum=300)["fused"]["utilization_percent"] <= 100
