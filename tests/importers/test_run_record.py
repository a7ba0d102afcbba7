import json

import pytest

from perf.dora import FuseCallback, measure
from perf.errors import InputError
from tests.dora.helpers import dora_llama
from tests.dora.test_trainer import trainer_of
from tests.helpers import invoke, stored
from tests.importers.helpers import cells
from tests.ui.helpers import answer, cards, points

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
    assert (measured["value"], estimated["source"]) == ("3.00× yours", "estimated")
    assert measured["label"] == estimated["label"] and cards(drawn)[0][0] == "3.00×"
    assert estimated["figure"] in answer(visitor.open(estimated["url"]))


@pytest.mark.parametrize("padding", [0.6, None])
def test_a_rate_counts_real_tokens_where_the_record_knows_its_padding(padding, job, tmp_path):
    def padded(record):
        for run in record["runs"]:
            run["job"] |= {"padding": padding}
            for result in run["results"] if padding is None else ():  # as release 0.3 wrote it
                del result["skip_padding"], result["recompute"]
            run["results"] = run["results"][:3]

    invoke("import", edited(job, tmp_path, padded))
    for row in stored(OWN):
        tokens = 2 * 9 * row["grad_accum"] * (1 - (padding or 0))
        assert row["padding"] == padding and row["tokens_per_s_per_gpu"] == pytest.approx(
            1000 * tokens / row["time_ms"]
        )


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
