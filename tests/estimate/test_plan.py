import json
import shlex

import pytest

from perf import catalog
from perf.errors import InputError
from perf.estimate.answer import answer
from perf.estimate.memory import peak_mib
from perf.estimate.question import ask
from perf.store.database import Store
from perf.store.evidence import StoredEvidence
from perf.store.published import published_results
from tests.bench.helpers import measure
from tests.helpers import dorabench, invoke, printed_json, store_run

PAPER = [
    r for r in published_results().to_pylist() if (r["phase"], r["implementation"]) == ("gradient", "peft")
]


@pytest.fixture
def plan():
    store = Store()
    return lambda **flags: answer(
        ask({"model": "Qwen3-VL-8B", "gpu": "H200"} | flags), StoredEvidence(store.at(None))
    )


def test_the_papers_peaks_and_failures_are_predicted(plan):
    assert [row["status"] for row in PAPER].count("oom") == 2 and len(PAPER) == 20
    for row in PAPER:
        result = plan(model=row["model"], gpu=row["gpu"], rank=row["rank"], impl="peft", preset="paper")
        assert result["fits"] == (row["status"] == "ok")
        assert row["status"] == "oom" or result["peak_mib"] == pytest.approx(row["peak_mib"], rel=0.08)


@pytest.mark.parametrize(
    "flags",
    [
        {"rank": 8, "seq_len": 96, "loss_tokens": 96, "checkpointing": True},
        {"rank": 256, "seq_len": 128, "loss_tokens": 4, "checkpointing": False},
        {"preset": "qlora", "seq_len": 64, "loss_tokens": 4, "targets": "q_proj,v_proj"},
    ],
)
def test_the_estimate_holds_at_other_ranks_and_loss_lengths(flags, bitsandbytes):
    flags |= {"model": "SmolLM2-135M", "layers": 2, "grad_accum": 2, "precision": "fp32"}
    for name, row in measure(impl="peft,lora,fused_reuse", repeats=1, **flags).items():
        assert peak_mib(ask(flags | {"gpu": "H200", "impl": name}).scenario) == pytest.approx(
            row["peak_mib"], rel=0.08
        )


def test_a_model_known_only_by_its_size_gets_a_lower_bound(plan):
    one = plan(model="Ling-Plus", gpu="H20", phase="inference")
    assert (one["fits"], one["fewest_gpus"], one["peak_is_lower_bound"]) == (False, 8, True)
    assert one["activations_mib"] is None and one["weights_mib"] == pytest.approx(2 * 290e9 / 2**20)
    assert (
        plan(model="Ling-Plus", gpu="H20", num_gpus=8)["fits"]
        and plan(model="Ling-Plus", gpu="H20", tp=8)["fits"]
    )
    assert plan(model="Ling-Lite", gpu="H20")["fits"]


def test_each_zero_stage_shards_one_more_part(plan):
    stages = [plan(impl="full", num_gpus=8, zero=stage) for stage in range(4)]
    parts = [
        [8 * stage[f"{p}_mib"] / stages[0][f"{p}_mib"] for p in ("optimizer", "gradients", "weights")]
        for stage in stages
    ]
    assert [pytest.approx(row) for row in parts] == [[8, 8, 8], [1, 8, 8], [1, 1, 8], [1, 1, 1]]
    resident = sum(stages[0][f"{part}_mib"] for part in ("optimizer", "gradients", "weights"))
    assert resident * 2**20 == pytest.approx(16 * stages[0]["parameters"])


@pytest.mark.parametrize("sharding", ["tp", "pp", "ep"])
def test_sharding_divides_the_weights_and_is_unchecked(sharding, plan):
    whole, split = (plan(model="Qwen3.5-VL-122B-A10B", impl="lora", **{sharding: ways}) for ways in (1, 4))
    assert 0.24 < split["weights_mib"] / whole["weights_mib"] < 0.29
    assert whole["memory_checked"] and not split["memory_checked"] and "Unchecked" in " ".join(split["notes"])


def test_a_stored_sharded_peak_checks_the_estimate(plan):
    store_run("a", {"lora": [1.0]}, model="Qwen3-VL-8B", num_gpus=2, tags={"tp": "2"})
    result = answer(
        ask({"model": "Gemma3-27B", "gpu": "H200", "impl": "lora", "tp": 4}), StoredEvidence(Store().at(None))
    )
    assert result["memory_checked"] and result["memory_error"]["count"] == 1


def test_the_edges_are_the_last_values_that_fit(plan):
    edges = plan(gpu="L40S", phase="step")
    for flag, edge in (("rank", edges["largest_rank"]), ("seq_len", edges["longest_seq_len"])):
        assert [plan(gpu="L40S", phase="step", **{flag: edge + more})["fits"] for more in (0, 1)] == [
            True,
            False,
        ]
    fewest = plan(gpu="L40S", impl="full")["fewest_gpus"]
    assert [plan(gpu="L40S", impl="full", num_gpus=n)["fits"] for n in (fewest // 2, fewest)] == [False, True]


def test_time_comes_from_the_named_measurement_or_an_mfu(plan):
    (row,) = [row for row in PAPER if (row["model"], row["gpu"]) == ("Qwen3-VL-8B", "H200")]
    result = plan(impl="peft_paper", preset="paper", tokens=1e9, price=3.0)
    assert result["hours"] == pytest.approx(1e9 / row["tokens_per_s_per_gpu"] / 3600)
    assert (
        result["cost"] == pytest.approx(3 * result["hours"]) and result["time_basis_run_id"] == row["run_id"]
    )
    assert result["time_source"] == "published"

    assert plan(gpu="MI300X", tokens=1e9)["hours"] is None
    one, eight = (plan(gpu="MI300X", tokens=1e9, mfu=0.4, num_gpus=n, price=2.0) for n in (1, 8))
    assert one["tflops_per_gpu"] == pytest.approx(0.4 * 1307)
    assert (eight["hours"], eight["cost"]) == pytest.approx((one["hours"] / 8, one["cost"]))


def test_the_usual_job_gets_hours_and_a_saving_from_its_shipped_dry_run():
    flags = shlex.split('--model Llama-3.1-8B --gpu "RTX 4090" --preset qlora --tokens 1B --price 2,50')
    result = printed_json("plan", *flags)
    peft, exact, adapter, _lora = result["side_by_side"]
    assert (result["tokens"], result["time_source"], result["fits"]) == (1e9, "estimated", True)
    assert peft["hours"] > exact["hours"] > adapter["hours"] and "T4" in result["fits_on"]
    assert adapter["hours"] == pytest.approx(1e9 / 8192 * adapter["step_ms"] / 3.6e6)
    assert adapter["cost"] == pytest.approx(2.5 * adapter["hours"])
    assert "off by" in " ".join(result["notes"]) and "fusing saves" in invoke("plan", *flags).stdout


def test_a_rate_above_the_peak_is_passed_over_and_named():
    flags = {"model": "Llama-3.1-8B", "gpu": "L40S", "impl": "full", "tokens": 1e9}
    job = {"model": "Llama-3.1-8B", "gpu": "L40S", "precision": "bf16", "phase": "step", "rank": None}
    for run, rate in (("sound", 2_000), ("cluster", 20_000)):
        store_run(
            run, {"full": [1.0]}, **job, tokens_per_s_per_gpu=rate, seq_len=2048 if rate > 2_000 else 512
        )
    result = answer(ask(flags), StoredEvidence(Store().at(None)))
    assert result["time_basis_run_id"] == "sound" and "peak of L40S: run cluster" in " ".join(result["notes"])


def test_every_recipe_plans_and_vr200_has_no_measurement():
    store, aliases = StoredEvidence(Store().at(None)), 0
    for name, recipe in catalog.recipes().items():
        result = answer(ask({"recipe": name, "tokens": 1e9}), store)
        assert (result["gpu"], result["num_gpus"]) == (recipe["gpu"], int(recipe["num_gpus"]))
        if recipe["gpu"] == "VR200":
            aliases += 1
            assert result["peak_mib"] == peak_mib(ask({"recipe": name.replace("vr200", "gb300")}).scenario)
            assert result["hours"] is None and "has no measurement" in " ".join(result["notes"])
    assert aliases == 9


def test_a_config_file_is_planned_without_torch(tmp_path, plan):
    config = {"text_config": catalog.configs()["Qwen3-VL-8B"]}
    (tmp_path / "config.json").write_text(json.dumps(config), encoding="utf-8-sig")
    result = dorabench(
        "plan", "--model", str(tmp_path), "--gpu", "NVIDIA H200", "--format", "json", without=["torch"]
    )
    assert json.loads(result.stdout)["peak_mib"] == plan()["peak_mib"]
    with pytest.raises(InputError, match="paste its config"):
        ask({"model": str(tmp_path), "gpu": "H200"}, may_read=False)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--gpu H2000", "Did you mean H200"),
        ("--model Gemma3-27", "Did you mean Gemma3-27B"),
        ("--tp 3", "attention heads"),
        ("--ep 2", "without experts"),
        ("--tp 4 --num-gpus 6", "not a multiple"),
        ("--tp 0", "from 1 to"),
        ("--zero 4", "from 0 to 3"),
        ("--mfu 40", "fraction"),
        ("--tokens nan", "above 0"),
        ("--impl full --rank 8", "does not apply"),
        ("--layers 99", "36 known layers"),
    ],
)
def test_what_cannot_be_planned_is_named(flags, cause):
    with pytest.raises(InputError, match=cause):
        invoke("plan", "--model", "Qwen3-VL-8B", "--gpu", "H200", *shlex.split(flags))
