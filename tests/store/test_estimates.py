import re

import pytest

from perf import catalog, paths
from perf.estimate import jobs
from perf.store import estimates
from perf.store.database import Store
from perf.workload.settings import Workload
from tests.helpers import store_run, stored

USUAL = "FROM estimates WHERE preset = 'typical' AND model = '{}' AND gpu = '{}' AND implementation = '{}'"


def usual(model="Llama-3.1-8B", gpu="L40S", implementation="peft"):
    (row,) = stored(USUAL.format(model, gpu, implementation))
    return row


def test_every_preset_model_and_gpu_is_shipped_with_its_error():
    rows = stored("FROM estimates WHERE implementation IN ('peft', 'lora', 'fused_reuse')")
    cards = {gpu.name: gpu for gpu in jobs.priced_gpus()}
    usual_jobs = [row for row in rows if row["preset"] != "paper"]
    assert len(usual_jobs) == 2 * 3 * len(catalog.models()) * len(cards)
    assert {row["model"] for row in rows if row["preset"] == "paper"} == catalog.models().keys()
    assert all(row["precision"] == cards[row["gpu"]].half_precision for row in usual_jobs)
    assert all(row["time_error_percent"] > 0 < row["memory_error_percent"] for row in rows)


@pytest.mark.parametrize(("slower", "factor"), [(1.3, 1.3), (0.1, 1)], ids=["plausible", "above the peak"])
def test_a_measurement_calibrates_every_estimate_of_its_gpu_and_no_other(slower, factor):
    measured, others = usual(), [("Qwen3-8B", "L40S", "lora"), ("Qwen3-8B", "RTX 4090", "lora")]
    before = [usual(*job)["time_ms"] for job in others]
    store_run("mine", {"peft": [slower * measured["time_ms"]]}, gpu="L40S", **vars(Workload.of(measured)))
    assert [usual(*job)["time_ms"] for job in others] == pytest.approx([factor * before[0], before[1]])
    assert usual()["measured_run_id"] == ("mine" if factor != 1 else None)


def test_a_torn_dry_run_is_named_and_the_others_stay():
    paths.dry_runs_dir().mkdir(parents=True)
    (torn := paths.dry_runs_dir() / f"torn{estimates.SUFFIX}").write_bytes(b"PAR1")
    assert list(Store().problems) == [torn] and usual()["time_ms"] > 0


def test_our_launches_are_priced_at_the_host_time_that_the_manual_reports():
    manual = (paths.ROOT / "docs" / "benchmarks.md").read_text(encoding="utf-8")
    names, _, figures = manual.partition("### Host time")[2].split("\n\n")[2].splitlines()
    measured = dict(zip(re.findall(r"\w+", names), map(float, re.findall(r"[\d.]+", figures)), strict=True))
    rows = stored("FROM estimates WHERE model = 'Llama-3.1-8B' AND gpu = 'H100' AND preset = 'typical'")
    host_ms = {row["implementation"]: row["host_ms"] for row in rows}
    for name in ("fused_reuse", "fused_adapter_dropout"):
        assert host_ms[name] / host_ms["lora"] == pytest.approx(measured[name], abs=0.02)
