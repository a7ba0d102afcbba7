import json

import pytest
import torch
from transformers import TrainerCallback

from perf.dora import FuseCallback, measure
from perf.errors import InputError
from tests.dora.helpers import dora_llama, padded_batch
from tests.dora.test_trainer import trainer_of
from tests.helpers import invoke, store_run, stored
from tests.importers.helpers import cells
from tests.ui.helpers import answer, cards, points, table_rows, text

OWN = "FROM results WHERE import_id IS NOT NULL ORDER BY phase, implementation"


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """The folder of a script that measures and then trains, and what it measured."""
    folder = tmp_path_factory.mktemp("out")
    trainer = trainer_of(dora_llama(lora_dropout=0.05), folder, FuseCallback(dropout="adapter"))
    found = measure(trainer, seconds=0)
    trainer.train()
    trainer.save_model()
    trainer.save_state()
    return folder, found


def edited(job, folder, change):
    record = json.loads((job[0] / "dorabench.json").read_text())
    change(record)
    (path := folder / "dorabench.json").write_text(json.dumps(record))
    return path


def test_an_output_folder_needs_no_flag_and_a_fused_run_is_not_stored_as_pefts(job):
    invoke("import", job[0])
    rows = stored(OWN)
    assert cells(rows, "phase", "implementation", "source") == [
        ("gradient", "fused_adapter_dropout", "measured"),
        ("gradient", "fused_auto", "measured"),
        ("gradient", "fused_reuse", "measured"),
        ("gradient", "peft", "measured"),
        ("step", "fused_adapter_dropout", "imported"),
    ]
    assert set(cells(rows, "rank", "batch", "seq_len", "target_modules")) == {(4, 2, 9, "all-linear")}
    assert all(
        row["gpu"].startswith("CPU (") and json.loads(row["shape"])["hidden_size"] == 32 for row in rows
    )
    invoke("import", job[0])
    assert len(stored(OWN)) == 5


def test_the_store_gives_the_speedup_and_interval_that_measure_printed(job):
    folder, found = job
    invoke("import", folder)
    (row,) = stored(
        "FROM speedups WHERE import_id IS NOT NULL AND baseline = 'peft' AND implementation = 'fused_reuse'"
    )
    assert (row["speedup"], row["speedup_low"], row["speedup_high"]) == pytest.approx(
        found.speedup(found.fused[0])
    )


def test_a_training_run_that_has_grown_replaces_itself_and_leaves_the_measurement(job, tmp_path):
    invoke(
        "import", edited(job, tmp_path, lambda record: record["runs"][1]["results"][0]["samples_ms"].pop())
    )
    invoke("import", job[0], "--replace")
    assert cells(stored(OWN), "n") == [5, 5, 5, 5, 3]


def test_a_measurement_shows_on_the_home_page_beside_the_estimate_for_its_job(job, tmp_path, visitor):
    def on_a_t4(record):
        (run := record["runs"][0]).update(device="cuda")
        run["environment"]["device_name"] = "Tesla T4"
        for result, ms in zip(run["results"], (30.0, 20.0, 10.0, 8.0), strict=True):
            result["samples_ms"] = [ms, 1.01 * ms, 1.02 * ms]

    invoke("import", edited(job, tmp_path, on_a_t4))
    drawn = visitor.open("/")
    measured, estimated = [point for point in points(drawn) if "rank 4, " in point["settings"]]
    assert (measured["value"], estimated["source"]) == ("3.75× yours", "estimated")
    assert measured["label"] == estimated["label"] and cards(drawn)[0][0] == "3.75×"
    assert estimated["figure"] in answer(visitor.open(estimated["url"]))
    assert "did not run" not in text(drawn) and "not part of" not in text(drawn)

    result = visitor.open(measured["url"])
    speed, same, saved = cards(result)
    assert speed[0] == "3.75×" and "stock PEFT's" in same[1] and saved[1] == "saved over this training"
    assert "layers ran fused" in text(result) and "no correctness check" not in text(result)
    assert sum(bool(row["Open"]) for row in table_rows(visitor.open("/throughput?origin=imported"))) == 5


def as_release_0_3_wrote_it(record):
    for run in record["runs"]:
        for key in ("padding", "lengths", "longest", "depth", "upcast", "steps", "optim", "sharding"):
            del run["job"][key]
        run["environment"]["machine_id"] = "0123456789ab"
        run["job"]["model"] = "/home/someone/gone/my-llama"
        run["results"] = run["results"][:3]
        for result in run["results"]:
            del result["skip_padding"], result["recompute"]


def test_a_record_without_its_padding_gives_times_and_no_token_rate(job, tmp_path):
    invoke("import", edited(job, tmp_path, as_release_0_3_wrote_it))
    rows = stored(OWN.replace("results", "throughput"))
    assert len(rows) == 4 and all(row["time_ms"] and "were padding" in row["why_blank"] for row in rows)
    assert set(cells(rows, "tokens_per_s_per_gpu")) == {None}


def test_a_rate_that_an_earlier_import_stored_with_its_padding_is_not_shown():
    store_run("old", {"peft": [5.0]}, tokens_per_s_per_gpu=99.0, tags={"from": "training"})
    assert cells(stored("FROM results WHERE run_id = 'old'"), "tokens_per_s_per_gpu") == [None]


@pytest.mark.parametrize("compiled", [False, True])
def test_a_padded_training_is_recorded_in_real_tokens_and_steady_steps(compiled, tmp_path):
    torch.compiler.reset()
    batch = padded_batch((12, 3))
    data = [{name: batch[name][row] for name in ("input_ids", "attention_mask", "labels")} for row in (0, 1)]
    options = {"torch_compile_backend": "aot_eager"} if compiled else {}
    options |= {"gradient_checkpointing": False, "gradient_accumulation_steps": 1, "label_names": ["labels"]}
    trainer_of(dora_llama(), tmp_path, FuseCallback(), data=data, **options).train()
    (run,) = json.loads((tmp_path / "dorabench.json").read_text())["runs"]
    assert (run["job"]["lengths"], run["job"]["longest"], run["results"][0]["tokens"]) == ([12, 3], 12, 60)
    invoke("import", tmp_path)
    (row,) = stored(OWN)
    assert row["lengths"] == "12,3" and row["tokens_per_s_per_gpu"] == pytest.approx(15_000 / row["time_ms"])


def test_a_step_that_compiles_is_no_sample(tmp_path):
    class Compile(TrainerCallback):
        def on_pre_optimizer_step(self, args, state, *_, **__):
            if state.global_step == 2:
                torch.compile(lambda x: x + 1, backend="eager")(torch.ones(1))

    trainer_of(dora_llama(), tmp_path, FuseCallback(), Compile()).train()
    (result,) = json.loads((tmp_path / "dorabench.json").read_text())["runs"][0]["results"]
    assert (result["steps"], len(result["samples_ms"])) == (4, 2)


@pytest.mark.parametrize(
    ("given", "name"),
    [
        ("/home/someone/gone/my-llama/", "my-llama"),
        ("../someone/my-llama", "my-llama"),
        ("~/my-llama", "my-llama"),
        (r"C:\Users\someone\my-llama", "my-llama"),
        ("/home/someone/.cache/hub/models--Qwen--Qwen2.5-7B/snapshots/0a1b", "Qwen/Qwen2.5-7B"),
        ("Qwen/Qwen2.5-7B", "Qwen/Qwen2.5-7B"),
    ],
)
def test_the_file_tells_neither_a_path_nor_the_host_even_of_earlier_runs(given, name, job, tmp_path):
    path, model = edited(job, tmp_path, as_release_0_3_wrote_it), dora_llama()
    model.get_base_model().name_or_path = given
    trainer_of(model, tmp_path, FuseCallback(), max_steps=1).train()
    assert [run["job"]["model"] for run in json.loads(path.read_text())["runs"]] == [*["my-llama"] * 2, name]
    assert "someone" not in path.read_text() and "machine_id" not in path.read_text()


@pytest.mark.parametrize(("name", "in_config"), [("HuggingFaceTB/SmolLM2-135M", 2), ("my-llama", 30)])
def test_a_model_that_was_cut_says_so(name, in_config, job, tmp_path):
    def cut(record):
        for run in record["runs"]:
            run["job"]["model"], run["config"]["num_hidden_layers"] = name, in_config

    invoke("import", edited(job, tmp_path, cut))
    assert set(cells(stored(OWN), "layers")) == {2}


def test_a_run_id_pairs_the_training_runs_of_two_records(job, tmp_path):
    def of_lora(record):
        (run := record["runs"].pop()).update(run_id="another")
        run["job"]["is_dora"], record["runs"] = False, [run]
        run["results"][0]["samples_ms"] = [time_ms / 2 for time_ms in run["results"][0]["samples_ms"]]

    invoke("import", job[0], edited(job, tmp_path, of_lora), "--set", "run_id=mine")
    paired = stored("SELECT speedup FROM speedups WHERE phase = 'step' AND implementation = 'fused_lora'")
    assert paired == [{"speedup": 2}]


def test_a_gpus_record_of_lora_whose_stock_run_did_not_fit(job, tmp_path):
    def on_a_t4(record):
        (run := record["runs"][0]).update(device="cuda")
        run["environment"]["device_name"] = "Tesla T4"
        run["job"] |= {"is_dora": False, "model": "meta-llama/Llama-3.1-8B-Instruct"}
        run["results"][0] |= {"status": "oom", "samples_ms": [], "peak_mib": None}
        del record["runs"][1]

    invoke("import", edited(job, tmp_path, on_a_t4))
    assert cells(stored(OWN), "model", "gpu", "implementation", "status") == [
        ("Llama-3.1-8B", "T4", "fused_lora", "ok"),
        ("Llama-3.1-8B", "T4", "fused_lora_auto", "ok"),
        ("Llama-3.1-8B", "T4", "fused_lora_peft_dropout", "ok"),
        ("Llama-3.1-8B", "T4", "lora", "oom"),
    ]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda record: record.update(dorabench_record=2), "needs a newer dorabench"),
        (lambda record: record["runs"][0].pop("job"), "damaged"),
        (lambda record: record["runs"][0]["job"].update(rank="high"), "damaged"),
    ],
)
def test_a_record_that_is_not_understood_is_refused(change, cause, job, tmp_path, read):
    with pytest.raises(InputError, match=cause):
        read(edited(job, tmp_path, change))
