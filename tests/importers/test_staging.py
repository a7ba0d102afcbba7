import json
import statistics

import pytest
from typer.testing import CliRunner

from perf import paths
from perf.cli import app
from perf.errors import InputError
from perf.importers.recognise import MAX_LOG_BYTES
from perf.store.files import write_run
from tests.helpers import invoke, made_up_run, printed_json, store_run, stored

TABLE = "model,gpu,time_ms\nmine,H20,12.5\n"
SAMPLES = paths.ROOT.parent / "shared" / "samples"


def papers_json(*results):
    arguments = {
        "dtype": "bf16",
        "rank": 384,
        "batch": 1,
        "seqlen": 4096,
        "grad_accum": 8,
        "loss_tokens": 1024,
    }
    shared = {"model": "Qwen/Qwen3-VL-8B-Instruct", "pass": "grad_compute"}
    document = {
        "meta": {"device_name": "NVIDIA H200"},
        "args": arguments | {"gradient_checkpointing": True},
        "benchmarks": {"models": [shared | result for result in results]},
    }
    return json.dumps(document)


def test_importing_twice_changes_nothing_and_an_import_can_be_removed(bring, data_dir):
    (row,) = bring(TABLE)
    files = {path: path.read_bytes() for path in data_dir.iterdir()}
    assert bring(TABLE, TABLE) == [row] and {path: path.read_bytes() for path in data_dir.iterdir()} == files
    assert [entry["import_id"] for entry in printed_json("import", "--list")] == [row["import_id"]]
    with pytest.raises(InputError, match="Unknown import"):
        invoke("import", "--remove", "../x")
    invoke("import", "--remove", row["import_id"])
    assert stored("FROM results WHERE source = 'imported'") == []


def test_a_preview_and_a_failed_import_store_nothing(bring, data_dir):
    assert bring(TABLE, flags=["--preview"]) == []
    with pytest.raises(InputError, match="file 1 cannot be imported"):
        bring(TABLE, "nonsense")
    assert not data_dir.exists()


def test_a_file_past_the_limit_is_refused_unread(tmp_path):
    with (tmp_path / "huge.log").open("wb") as file:
        file.truncate(MAX_LOG_BYTES + 1)
    with pytest.raises(InputError, match="limit for any file is 1,024 MiB"):
        invoke("import", tmp_path / "huge.log")


def test_published_tables_are_not_counted_again(bring):
    assert bring(*(path.read_bytes() for path in paths.PUBLISHED.glob("*.csv"))) == []


def test_the_rest_of_a_published_run_keeps_its_baseline(bring):
    published = {"config": "baseline_hf_peft", "step_ms": 13652.96}
    (row,) = bring(papers_json(published, {"config": "dorafactors_fused_fwd", "step_ms": 6826.48}))
    assert (row["implementation"], row["source"], row["model"]) == (
        "paper_fused_fwd",
        "imported",
        "Qwen3-VL-8B",
    )
    assert stored("SELECT speedup FROM speedups WHERE source = 'imported' AND baseline = 'peft'") == [
        {"speedup": 2}
    ]


def test_a_repeat_of_a_published_run_is_a_run_of_its_own(bring):
    timed = {
        "config": "baseline_hf_peft",
        "step_ms": 13660,
        "timings": {"iter": {"samples_ms": [13650, 13670]}},
    }
    failed, repeat = bring(papers_json(timed, {"config": "baseline_dense_ba", "error": "OOM"}))
    assert (failed["status"], repeat["n"]) == ("oom", 2) and repeat["run_id"].startswith("imported-")


@pytest.mark.parametrize("form", ["csv", "parquet"])
def test_our_own_files_come_back_whole(form, bring):
    columns = {"model": '=odd, "name"', "tags": {"k": "v"}, "profile_ms": {"norm": 0.125}}
    file = store_run("a", {"peft": [2.125, 3.0], "fused": "oom"}, **columns)
    sql = "SELECT * EXCLUDE (import_id, stored_at) FROM results WHERE run_id = 'a' ORDER BY implementation"
    before = stored(sql)
    content = invoke("query", sql, "--format", "csv").stdout if form == "csv" else file.read_bytes()
    assert bring(content) == []
    file.unlink()
    assert len(bring(content)) == 2 and stored(sql) == before


def test_a_file_cannot_pass_itself_off_as_published(bring, tmp_path):
    file = write_run(made_up_run("a", {"peft": [1.0]}, source="published"), tmp_path / "elsewhere")
    assert [row["source"] for row in bring(file.read_bytes())] == ["imported"]


@pytest.mark.skipif(not SAMPLES.is_dir(), reason="other people's files are not in the repository")
def test_real_files_give_their_known_answers(bring):
    logs = [
        (SAMPLES / "megatron" / name).read_bytes()
        for name in ("bridge_step_time.log", "deepspeed_three_runs.log", "megatron_lm_gh200.log")
    ]
    bridge, *deepspeed, plain = bring(*logs, flags=["--set", "gpu=GB300", "--set", "model=any"])
    assert (bridge["time_ms"], round(bridge["reported_tflops_per_gpu"]), bridge["n"]) == (14180, 1265, 4)
    assert bridge["tflops_per_gpu"] == pytest.approx(1265, rel=0.01)
    assert [(row["seq_len"], row["n"]) for row in deepspeed] == [(65536, 4), (131072, 4), (262144, 4)]
    assert (plain["time_ms"], plain["reported_tflops_per_gpu"]) == pytest.approx((7480, 356), rel=0.002)

    results = printed_json("import", SAMPLES / "dora-paper" / "rtx6000_models.json")
    assert (len(results), [row["status"] for row in results].count("oom")) == (72, 12)
    assert [row["outcome"] for row in results].count("already published") == 48
    flags = [
        "--map",
        "samples_per_s=train/aug_on_aug_test_samples_per_second",
        "--set",
        "model=m",
        "--set",
        "gpu=g",
    ]
    runs = printed_json("import", SAMPLES / "wandb" / "runs_export.csv", *flags)
    assert statistics.median(row["samples_per_s"] for row in runs) == 162.771


@pytest.mark.parametrize("form", ["table", "markdown", "json"])
def test_escape_sequences_in_a_name_do_not_reach_the_terminal(form, tmp_path):
    (file := tmp_path / "a\x1b[2J.csv").write_text("model,gpu,time_ms,x\x1b[1m\nm\x1b]0;hi\x07\x9b,L4,1,y\n")
    sql = "SELECT model, tags, 1 AS \"\x1b\" FROM results WHERE source = 'imported'"
    for command in (("import", file), ("import", "--list"), ("query", sql)):
        printed = CliRunner().invoke(app, [*map(str, command), "--format", form], color=True).output
        assert "1b" in printed and not set(printed) & set("\x1b\x07\x9b")
