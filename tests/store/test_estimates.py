import shutil
from datetime import datetime
from pathlib import Path

import pytest

from perf import catalog, paths
from perf.estimate.estimator import estimate
from perf.estimate.pricing import priced_gpus
from perf.estimate.question import ask
from perf.store import estimates
from perf.store.database import Store
from perf.workload.settings import Workload
from tests.helpers import store_run, stored

USUAL = (
    "FROM estimates WHERE preset = 'typical' AND model = '{}' AND gpu = 'L40S' AND implementation = 'lora'"
)
RELEASED = Path(__file__).with_name("fixtures") / "released.dry-run"


def test_every_preset_model_and_gpu_is_listed_with_its_error():
    rows = stored("FROM estimates WHERE implementation IN ('peft', 'lora', 'fused_reuse')")
    cards = {gpu.name: gpu for gpu in priced_gpus()}
    usual_jobs = [row for row in rows if row["preset"] != "paper"]
    assert len(usual_jobs) == 3 * 3 * len(catalog.models()) * len(cards)
    assert {row["model"] for row in rows if row["preset"] == "paper"} == catalog.models().keys()
    assert all(row["precision"] == cards[row["gpu"]].half_precision for row in usual_jobs)
    assert all(row["time_error_percent"] > 0 < row["memory_error_percent"] for row in rows)


def test_a_measurement_is_named_beside_its_estimate_and_changes_none():
    (before,) = stored(USUAL.format("Qwen3-8B"))
    store_run("mine", {"lora": [20 * before["time_ms"]]}, gpu="L40S", **vars(Workload.of(before)))
    assert stored(USUAL.format("Qwen3-8B")) == [before | {"measured_run_id": "mine"}]


def test_a_dry_run_that_a_release_stored_is_listed_and_a_torn_one_is_named():
    paths.dry_runs_dir().mkdir(parents=True)
    shutil.copy(RELEASED, paths.dry_runs_dir())
    (torn := paths.dry_runs_dir() / f"torn{estimates.SUFFIX}").write_bytes(b"PAR1")
    store, sql = Store(), USUAL.format("Llama-3.2-1B")
    (own,), (earlier,) = store.at(None).rows(sql), store.at(datetime(2026, 1, 1)).rows(sql)
    assert list(store.problems) == [torn] and earlier["shipped"] and not own["shipped"]
    assert (own["workload_id"], round(own["peak_mib"])) == ("de30701fa313f6fa", 6118)
    assert own["workload_id"] == earlier["workload_id"] and own["time_ms"] == pytest.approx(
        earlier["time_ms"], rel=0.01
    )


@pytest.mark.parametrize("quantization", ["none", "nf4"])
def test_the_gpus_time_is_within_a_tenth_of_what_an_h100_was_busy_for_and_its_hosts_within_range(
    quantization,
):
    rows = stored(
        f"FROM results WHERE gpu = 'H100' AND lengths = 'alpaca' AND quantization = '{quantization}'"
    )
    assert {"peft", "lora_tuned", "fused_auto", "fused_lora_auto"} <= {row["implementation"] for row in rows}
    for row in rows:
        flags = {"model": row["model"], "gpu": "H100", "preset": "sft", "quantization": quantization}
        question = ask(flags | {"phase": "gradient", "impl": row["implementation"]})
        found = estimate(question.job, question.gpu)
        assert found.device_ms == pytest.approx(sum(row["profile_ms"].values()), rel=0.1)
        if found.host_bound:
            assert found.step_range_ms[0] <= min(row["samples_ms"]) <= found.step_range_ms[1]
