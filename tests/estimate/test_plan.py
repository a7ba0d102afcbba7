import json
import re
import shlex

import pytest

from perf import catalog
from perf.errors import InputError
from perf.estimate import search
from perf.estimate.answer import answer
from perf.estimate.estimator import estimate
from perf.estimate.question import ask
from perf.store import measurements
from perf.store.database import Store
from perf.workload.implementations import LINEUPS
from perf.workload.presets import PRESETS
from perf.workload.request import ANY_GPU, Request, plan_for
from perf.workload.shape import shape_text
from tests.helpers import dorabench, invoke, printed_json, store_run

USUAL = {"model": "Llama-3.1-8B", "preset": "typical", "gpu": "L40S", "tokens": 1e8}
ATTENTION = "q_proj,k_proj,v_proj,o_proj"
RELEASED_KEYS = """kind model rank implementation gpu num_gpus tp zero recipe parameters peak_mib
    peak_is_lower_bound capacity_mib fits weights_mib adapters_mib gradients_mib optimizer_mib activations_mib
    logits_mib temporaries_mib fewest_gpus fewest_gpus_layout largest_rank longest_seq_len memory_checked
    memory_error memory_checked_on tflops_per_gpu tokens_per_s_per_gpu tokens hours gpu_hours cost time_basis
    time_basis_run_id time_basis_implementation time_error time_source step_ms notes side_by_side fits_on"""


def plan(**flags):
    return answer(ask({"model": "Qwen3-VL-8B", "gpu": "H200"} | flags))


def estimated(**flags):
    question = ask({"model": "Qwen3-VL-8B", "gpu": "H200"} | flags)
    return estimate(question.job, question.gpu)


def with_the_store(**flags):
    return measurements.planned(Store().at(None), ask(USUAL | flags))


def store_usual(run, times_ms, **columns):
    job = vars(ask(USUAL | {"phase": "gradient"}).job.workload) | {"gpu": "L40S", "backend": "triton"}
    store_run(run, {name: [ms] for name, ms in times_ms.items()}, **job | columns)


def test_the_usual_job_gets_one_screen_with_hours_and_a_saving():
    flags = shlex.split('--model Llama-3.1-8B --gpu "RTX 4090" --preset qlora --tokens 1B --price 2,50')
    result, text = printed_json("plan", *flags), invoke("plan", *flags).stdout
    peft, tuned, exact, _, adapter, _lora, _tuned_lora = result["side_by_side"]
    assert set(RELEASED_KEYS.split()) <= result.keys()
    assert (result["tokens"], result["time_source"], result["fits"]) == (1e9, "estimated", True)
    assert peft["hours"] >= tuned["hours"] > exact["hours"] > adapter["hours"] == result["hours"]
    assert "L4" in result["fits_on"]
    assert adapter["hours"] == pytest.approx(1e9 / 8192 * adapter["step_ms"] / 3.6e6)
    assert adapter["cost"] == pytest.approx(2.5 * adapter["hours"])
    assert f"saves {peft['hours'] - adapter['hours']:.0f} hours" in text and "off by" in text
    assert len(text.splitlines()) <= 28 and "largest_rank" in invoke("plan", *flags, "--detail").stdout


def as_an_estimate(saving):
    """Hours of one source are not set against hours of another."""
    return re.sub("saves .*:", "is estimated to be", saving)


def test_an_mfu_sets_its_own_row_and_no_other():
    plain, given = (answer(ask(USUAL | {"mfu": mfu})) for mfu in (None, 0.4))
    assert [row for row in given.rows if row not in plain.rows] == [given.own]
    assert (given.own.time_source, given.own.estimated_ms) == ("mfu", plain.own.step_ms)
    assert given.ways == plain.ways and given.summary[-1] == as_an_estimate(plain.summary[-1])
    one, eight = (plan(gpu="MI300X", tokens=1e9, mfu=0.4, num_gpus=n, price=2.0) for n in (1, 8))
    assert one.fields()["tflops_per_gpu"] == pytest.approx(0.4 * 1307)
    assert (eight.own.hours, eight.own.cost) == pytest.approx((one.own.hours / 8, one.own.cost))


def test_it_chooses_by_cost_and_else_by_time_at_the_same_tokens_a_step():
    job = USUAL | {"model": "Qwen2.5-1.5B", "seq_len": 256, "gpu": None}
    cheap, fast = answer(ask(job | {"price": "H100=2,50, RTX 4090=0.4"})), answer(ask(job))
    assert [way.row.gpu for way in cheap.ways] == [
        "RTX 4090",
        "H100",
    ] and cheap.question.gpu.name == "RTX 4090"
    assert cheap.own.hours > cheap.ways[0].row.hours and cheap.own.cost == pytest.approx(
        0.4 * cheap.own.hours
    )
    assert cheap.question.job == ask(job).job and cheap.ways[0].lines == [
        "per_device_train_batch_size: 4",
        "gradient_accumulation_steps: 1",
    ]
    assert cheap.choice.startswith("The cheapest is RTX 4090: ") and "batch_size: 4" in cheap.choice
    times = [way.row.step_ms for way in fast.ways]
    assert len(times) == search.WAYS_SHOWN and times == sorted(times) and all(w.row.fits for w in fast.ways)


def test_a_job_that_fits_only_with_other_settings_is_answered_with_those():
    asked = ask(USUAL | {"gpu": "RTX 4090,L4", "batch": 4, "grad_accum": 1})
    found = answer(asked)
    assert dict(found.taken.changes) == {"batch": 1, "grad_accum": 4} and found.own == found.ways[0].row
    assert found.question.job.tokens == asked.job.tokens


def test_what_does_not_fit_is_offered_changes_to_the_job_apart():
    found = answer(ask(USUAL | {"gpu": "RTX 3060"}))
    assert "does not fit" in found.verdict and not found.ways and not found.summary
    fitting = [dict(way.changes) for way in found.changes if way.row.fits]
    assert fitting == [{"quantization": "nf4"}, {"loss": "chunked", "quantization": "nf4"}]


@pytest.mark.parametrize(
    "flags", [{}, {"upcast": False}, {"upcast": True}, {"gpu": "T4,L4", "batch": 4}, {"mean_seq_len": 300}]
)
def test_a_way_has_the_figures_of_the_plan_that_takes_it(flags):
    found = answer(ask(USUAL | flags))
    taken = dict(found.taken.changes) if found.taken else {}
    assert len(found.changes) == 3 + flags.get("upcast", 0)
    for way, earlier in [*((way, {}) for way in found.ways), *((way, taken) for way in found.changes)]:
        assert way.row == answer(ask(USUAL | flags | earlier | way.changes | {"gpu": way.row.gpu})).own


def test_the_time_goes_with_the_mean_length_and_memory_with_the_cap():
    budget = {"tokens": None, "examples": 1000, "epochs": 2, "mean_seq_len": 300}
    found, short, long = (answer(ask(USUAL | more)).own for more in (budget, {"seq_len": 300}, {}))
    assert (found.step_ms, found.peak_mib) == (short.step_ms, long.peak_mib)
    assert found.hours == pytest.approx(2000 / 4 * found.step_ms / 3.6e6)


def test_fits_leaves_room_for_the_context_on_the_drivers_capacity():
    longest = search.largest_setting(
        ask({"model": "Llama-3.1-8B", "preset": "qlora", "gpu": "T4"}), "seq_len"
    )
    edge = estimated(model="Llama-3.1-8B", preset="qlora", gpu="T4", seq_len=longest)
    assert edge.gpu.memory_mib == 15 * 1024 and edge.fits and edge.peak_mib < 14 * 1024


def test_a_preset_is_the_job_that_run_measures_and_an_upcast_is_counted_when_asked_for():
    for preset in PRESETS:
        flags = {"model": "Llama-3.1-8B", "preset": preset, "phase": "gradient"}
        assert ask(flags).job.workload == plan_for(Request(**flags), ANY_GPU).workload
    prepared, plain = (estimated(model="Llama-3.1-8B", preset="qlora", upcast=on) for on in (True, None))
    tables_mib = 2 * 128256 * 4096 * 2 / 2**20
    assert prepared.memory_mib["weights"] - plain.memory_mib["weights"] == pytest.approx(tables_mib)


def test_a_card_without_bf16_gets_a_time_in_fp16_and_stores_its_attention_scores():
    job = {
        "model": "Qwen2.5-1.5B",
        "preset": "typical",
        "precision": "bf16",
        "seq_len": 4096,
        "loss": "fused",
    }
    old, new = plan(gpu="T4", **job), plan(gpu="L4", **job)
    assert old.own.precision == "fp16" and old.own.step_ms and "Train in fp16" in " ".join(old.assumptions)
    assert old.own.peak_mib - new.own.peak_mib > 12 * 4096**2 * 4 / 2**20


def test_dpo_has_pairs_and_a_reference_pass():
    dpo, doubled = (
        estimated(preset="typical", impl="fused_reuse", **more)
        for more in ({"objective": "dpo"}, {"batch": 2})
    )
    assert doubled.peak_mib < dpo.peak_mib < 1.15 * doubled.peak_mib
    assert 1.1 * doubled.device_ms < dpo.device_ms < 1.4 * doubled.device_ms


@pytest.mark.parametrize(
    ("layout", "remedy"),
    [
        ({"num_gpus": 4, "zero": 3}, "--fsdp2, or --zero 0, 1 or 2"),
        ({"tp": 2}, "--tp 1"),
        ({"tp": 2, "zero": 3}, "--fsdp2, or --zero 0, 1 or 2 and --tp 1"),
    ],
)
def test_no_saving_is_promised_where_nothing_fuses(layout, remedy):
    found = answer(ask(USUAL | layout))
    assert [row.implementation for row in found.rows] == ["peft", "peft_tuned", "lora", "lora_tuned"]
    assert "FuseCallback" not in " ".join(found.summary)
    assert found.own == found.rows[0] and "Nothing fuses" in " ".join(found.assumptions)
    assert f"needs {remedy}." in " ".join(found.assumptions)


def test_several_gpus_mean_ddp_where_that_fits_and_fsdp2_fuses():
    ddp, zero, fsdp2 = (
        answer(ask(USUAL | {"num_gpus": 2} | more))
        for more in ({}, {"gpu": "RTX 4060 Ti"}, {"gpu": "RTX 4060 Ti", "fsdp2": True})
    )
    assert [each.question.job.layout.label() for each in (ddp, zero, fsdp2)] == [
        "2 GPUs",
        "2 GPUs, ZeRO-3",
        "2 GPUs, FSDP2",
    ]
    assert [each.own.implementation for each in (ddp, zero, fsdp2)] == ["fused_auto", "peft", "fused_auto"]
    assert fsdp2.timed.memory_mib["weights"] == ddp.timed.memory_mib["weights"] / 2
    assert ddp.own.layers_kept > 0 == fsdp2.own.layers_kept


@pytest.mark.parametrize("layout", [{"tp": 4}, {"pp": 2, "num_gpus": 4}, {"cp": 2}, {"num_gpus": 2}])
@pytest.mark.parametrize("mfu", [None, 0.4])
def test_the_hours_are_the_steps_times_a_step(layout, mfu):
    found = answer(ask(USUAL | layout | {"mfu": mfu, "method": "full", "gpu": "H200"}))
    job = found.question.job
    steps = 1e8 / (job.tokens * job.layout.num_gpus / job.layout.sharers)
    assert found.own.hours == pytest.approx(steps * found.own.step_ms / 3.6e6)
    assert 0.1 < found.fields()["tflops_per_gpu"] / 989 < 0.7


def test_lora_is_planned_and_run_against_lora():
    found = answer(ask(USUAL | {"method": "lora"}))
    assert [row.implementation for row in found.rows] == list(LINEUPS["lora"])
    assert found.summary[0].startswith("With plain LoRA") and found.own.implementation == "fused_lora_auto"
    request = Request(model="Llama-3.1-8B", preset="sft", method="lora")
    assert plan_for(request, ANY_GPU).implementations == LINEUPS["lora"]
    assert (
        plan_for(request | {"dropout": 0.0, "checkpointing": False}, ANY_GPU).implementations
        == (LINEUPS["lora"][:3])
    )


def test_a_model_known_only_by_its_size_gets_a_lower_bound():
    one = plan(model="Ling-Plus", gpu="H20", phase="inference").fields()
    assert (one["fits"], one["fewest_gpus"], one["peak_is_lower_bound"]) == (False, 8, True)
    assert one["activations_mib"] is None and one["weights_mib"] == pytest.approx(2 * 290e9 / 2**20)
    assert all(estimated(model="Ling-Plus", gpu="H20", **{ways: 8}).fits for ways in ("num_gpus", "tp"))
    assert "may fit" in plan(model="Ling-Lite", gpu="H20").verdict


def test_each_zero_stage_shards_one_more_part():
    stages = [estimated(impl="full", num_gpus=8, zero=stage) for stage in range(4)]
    names, whole = ("optimizer", "gradients", "weights"), stages[0].memory_mib
    parts = [[8 * stage.memory_mib[name] / whole[name] for name in names] for stage in stages]
    assert [pytest.approx(row) for row in parts] == [[8, 8, 8], [1, 8, 8], [1, 1, 8], [1, 1, 1]]
    assert sum(whole[name] for name in names) * 2**20 == pytest.approx(16 * stages[0].job.shape.params)


@pytest.mark.parametrize("sharding", ["tp", "pp", "ep"])
def test_sharding_divides_the_weights_and_is_unchecked(sharding):
    job = {"model": "Qwen3.5-VL-122B-A10B", "impl": "lora", "targets": ATTENTION}
    whole, split = (estimated(**job, **{sharding: ways}).memory_mib["weights"] for ways in (1, 4))
    assert 0.24 < split / whole < 0.29 and "Unchecked" in " ".join(plan(**job, **{sharding: 4}).assumptions)


def test_the_edges_are_the_last_values_that_fit():
    edges = plan(gpu="L40S").fields()
    for flag, edge in (("rank", edges["largest_rank"]), ("seq_len", edges["longest_seq_len"])):
        assert [estimated(gpu="L40S", **{flag: edge + more}).fits for more in (0, 1)] == [True, False]
    fewest = search.fewest_gpus(ask({"model": "Qwen3-VL-8B", "gpu": "L40S", "impl": "full"})).num_gpus
    assert [estimated(gpu="L40S", impl="full", num_gpus=n).fits for n in (fewest // 2, fewest)] == [
        False,
        True,
    ]


def test_the_longest_sequence_keeps_loss_tokens_that_equal_the_length():
    edges = [plan(gpu="L40S", seq_len=n, loss_tokens=512).fields()["longest_seq_len"] for n in (512, 1024)]
    assert edges[0] == edges[1] > plan(gpu="L40S", seq_len=512).fields()["longest_seq_len"]


def test_a_published_time_of_the_very_job_takes_the_estimates_place():
    found = with_the_store(model="Qwen3-VL-8B", gpu="H200", impl="peft_paper", preset="paper")
    assert found.own.time_source == "published" and found.own.step_ms == pytest.approx(13652.96)


@pytest.mark.parametrize(
    "name",
    [
        {"model": "meta-llama/Llama-3.1-8B-Instruct"},
        {"model": "./model", "shape": shape_text(catalog.configs()["Llama-3.1-8B"])},
    ],
)
def test_a_measurement_is_found_by_its_content_and_sets_its_own_row_only(name):
    before = with_the_store()
    store_usual("mine", {"peft": 1.3 * before.rows[0].step_ms}, **name)
    after = with_the_store()
    (stored, *others), estimated = after.rows, before.rows[0].step_ms
    assert (stored.time_source, stored.run_id, stored.estimated_ms) == ("measured", "mine", estimated)
    assert stored.step_ms == pytest.approx(1.3 * estimated) and others == before.rows[1:]
    assert "Run mine is of this job, without the optimizer." in after.assumptions
    assert with_the_store(zero=2).rows == after.rows
    assert with_the_store(rank=32).rows == answer(ask(USUAL | {"rank": 32})).rows


def test_a_saving_is_stated_between_rows_of_one_source():
    before = with_the_store()
    store_usual("stock", {"peft": 9000.0})
    assert with_the_store().summary[-1] == as_an_estimate(before.summary[-1])
    store_usual("both", {"peft": 9000.0, "fused_auto": 3000.0})
    assert re.search(r"\) saves .*: 3.0× as fast", with_the_store().summary[-1])


def test_a_padded_measurement_is_found_by_its_lengths():
    store_usual("padded", {"peft": 3000.0}, **vars(ask(USUAL | {"preset": "sft"}).job.workload))
    assert with_the_store(preset="sft").rows[0].step_ms == pytest.approx(3000)
    assert with_the_store(preset="sft", lengths="gsm8k").rows[0].run_id is None


def test_an_import_counts_unless_it_leaves_open_what_decides_the_time():
    imported = {"source": "imported", "phase": "step", "adapter_precision": None}
    for unknown in ("checkpointing", "dropout"):
        store_usual(unknown, {"dora": 9000.0}, **imported, **{unknown: None})
    for flags in ({}, {"checkpointing": False}, {"dropout": 0.0}):
        assert with_the_store(**flags).own.run_id is None
    store_usual("theirs", {"dora": 9000.0}, **imported)
    found = with_the_store()
    assert (found.rows[0].time_source, found.rows[0].step_ms) == ("imported", pytest.approx(9000))
    assert "Your imported DoRA is taken to be PEFT's." in found.assumptions


def test_estimates_keep_their_error_beside_stored_results():
    store_usual("stock", {"peft": with_the_store().rows[0].step_ms})
    assert "off by" in with_the_store().assumptions[-1]


def test_a_folder_of_the_same_name_and_another_shape_is_another_job(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(catalog.configs()["Llama-3.1-8B"]))
    tiny = shape_text(catalog.configs()["SmolLM2-135M"])
    store_usual("tiny", {"fused_reuse": 5000.0}, model=str(tmp_path), shape=tiny)
    assert with_the_store(model=str(tmp_path)).own == answer(ask(USUAL)).own


@pytest.mark.parametrize(("factor", "why"), [(0.1, "faster than the peak"), (20, "times slower")])
def test_an_implausible_measurement_is_passed_over_and_named(factor, why):
    before = with_the_store()
    store_usual("odd", {"fused_auto": factor * before.own.step_ms})
    after = with_the_store()
    assert after.rows == before.rows and any("Run odd" in note and why in note for note in after.assumptions)


def test_every_recipe_plans_and_vr200_has_no_measurement():
    for name, recipe in catalog.recipes().items():
        question = ask({"recipe": name})
        assert (question.gpu.name, question.job.layout.num_gpus) == (recipe["gpu"], int(recipe["num_gpus"]))
        assert 0 < estimate(question.job, question.gpu).peak_mib < 2 * question.gpu.memory_mib
    alias = next(name for name, recipe in catalog.recipes().items() if recipe["gpu"] == "VR200")
    notes = " ".join(answer(ask({"recipe": alias})).assumptions)
    assert "has no measurement" in notes and "vision tower" in notes


def test_a_config_file_is_planned_without_torch(tmp_path):
    config = {"text_config": catalog.configs()["Qwen3-VL-8B"]}
    (tmp_path / "config.json").write_text(json.dumps(config), encoding="utf-8-sig")
    flags = ["--model", str(tmp_path), "--gpu", "NVIDIA H200", "--format", "json"]
    result = json.loads(dorabench("plan", *flags, without=["torch"]).stdout)
    assert (result["peak_mib"], result["step_ms"]) == (plan().own.peak_mib, plan().own.step_ms)
    with pytest.raises(InputError, match="paste its config"):
        ask({"model": str(tmp_path), "gpu": "H200"}, may_read=False)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--gpu H2000", "Did you mean H200"),
        ("--model Gemma3-27", "Did you mean Gemma3-27B"),
        ("--model Qwen3-30B-A3B", "mixture of experts.*--targets q_proj"),
        ("--tp 3", "attention heads"),
        ("--ep 2", "without experts"),
        ("--tp 4 --num-gpus 6", "not a multiple"),
        ("--tp 0", "from 1 to"),
        ("--zero 4", "from 0 to 3"),
        ("--mfu 40", "fraction"),
        ("--tokens nan", "above 0"),
        ("--tokens 1B --examples 5", "either --tokens"),
        ("--mean-seq-len 9999", "exceeds --seq-len"),
        ("--gpu H100,L4 --price 2", "names each one"),
        ("--price H200=-1", "0 or more"),
        ("--price 2,500", "could be"),
        ("--objective grpo", "Unknown objective"),
        ("--objective dpo --impl full", "DPO is modelled only"),
        ("--impl full --rank 8", "does not apply"),
        ("--layers 99", "36 known layers"),
    ],
)
def test_what_cannot_be_planned_is_named(flags, cause):
    with pytest.raises(InputError, match=cause):
        invoke("plan", "--model", "Qwen3-VL-8B", "--gpu", "H200", *shlex.split(flags))
