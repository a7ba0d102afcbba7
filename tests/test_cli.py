import csv
import io
import json
import re
import shlex

import pytest

from perf.bench import breakdown, contenders
from perf.errors import InputError
from perf.store.files import read_run
from tests.bench.helpers import saved_llama
from tests.helpers import EXAMPLE_CONFIGS, dorabench, invoke, small_config, store_run

DASHBOARD_PACKAGES = ["streamlit", "altair", "duckdb", "polars", "platformdirs"]
SMALL_RUN = shlex.split("run --model linear-64x32 --rank 4 --seq-len 8 --repeats 2 --device cpu")


def test_a_piped_run_is_quiet_and_needs_no_dashboard_package_and_query_needs_no_torch(tmp_path):
    cut_short = ["--model", saved_llama(tmp_path), "--layers", "1"]
    run = dorabench(*SMALL_RUN, *cut_short, "--format", "json", without=DASHBOARD_PACKAGES)
    assert run.returncode == 0, run.stderr
    assert [line.split()[0] for line in run.stderr.splitlines()] == ["To", "Stored"]
    printed = {row["implementation"]: row["time_ms"] for row in json.loads(run.stdout)}

    sql = "SELECT * FROM results WHERE source = 'measured' AND NOT shipped"
    query = dorabench("query", sql, "--format", "json", without=["torch"])
    assert (query.returncode, query.stderr) == (0, "")
    assert {row["implementation"]: row["time_ms"] for row in json.loads(query.stdout)} == printed


def test_the_stored_command_repeats_the_workload():
    first = json.loads(invoke(*SMALL_RUN, "--phase", "step", "--format", "json").stdout)[0]
    again = json.loads(invoke(*shlex.split(first["command"])[1:], "--format", "json").stdout)[0]
    assert again["workload_id"] == first["workload_id"] and again["run_id"] != first["run_id"]


@pytest.mark.parametrize("form", ["table", "markdown"])
def test_a_run_prints_its_hardware_and_speedups(form):
    printed = invoke(*SMALL_RUN, "--format", form).stdout
    assert "linear-64x32 on CPU (" in printed and re.search(
        r"fused_reuse.* \d\.\d\d× \(\d\.\d\d–[\d.]+\)", printed
    )


def test_a_wrong_name_is_refused_before_torch_loads(data_dir):
    result = dorabench("run", "--model", "Gemma3-27", without=["torch"])
    assert (result.returncode, result.stdout) == (2, "")
    assert "Did you mean Gemma3-27B" in result.stderr and "Traceback" not in result.stderr
    assert list(data_dir.glob("*.parquet")) == []


def test_an_unwritable_store_is_refused_before_the_run(data_dir):
    data_dir.write_text("a file, not a folder")
    result = dorabench(*SMALL_RUN, without=["torch"])
    assert result.returncode == 2 and "DORABENCH_DATA" in result.stderr


def test_text_stays_text_in_every_format():
    model = "=SUM(A1) | [bold]x"
    store_run("a", {"peft": [1.0]}, model=model)

    def printed(form):
        return invoke("query", "SELECT model FROM results WHERE run_id = 'a'", "--format", form).stdout

    assert json.loads(printed("json")) == [{"model": model}]
    assert list(csv.reader(io.StringIO(printed("csv")))) == [["model"], [f"'{model}"]]
    assert printed("markdown").splitlines()[2] == r"| =SUM(A1) \| \[bold\]x |"
    assert model in printed("table")


@pytest.mark.parametrize(
    "flags", ["--rank 8193", "--seq-len 2000000", "--repeats 10001", "--seq-len 1000000 --batch 17"]
)
def test_a_run_beyond_the_limits_is_refused_before_torch_loads(flags):
    result = dorabench("run", *flags.split(), without=["torch"])
    assert result.returncode == 2 and "must be at most" in result.stderr


def test_a_job_that_cannot_fit_is_refused_with_its_layers_before_torch_loads():
    flags = (
        "--model meta-llama/Llama-3.1-8B-Instruct --preset typical --batch 4096 --grad-accum 1 --device cpu"
    )
    result = dorabench("run", *flags.split(), without=["torch", "transformers", "huggingface_hub"])
    assert (result.returncode, result.stdout) == (2, "") and "of its 32 layers would fit" in result.stderr


@pytest.mark.parametrize("name", sorted(path.name for path in EXAMPLE_CONFIGS.iterdir()))
def test_each_tools_config_is_measured_against_pefts_dora_and_lora(name, tmp_path, bitsandbytes):
    short = ["--seq-len", 8, "--repeats", 1, "--device", "cpu", "--format", "json"]
    result = invoke("run", "--config", small_config(name, tmp_path), *short)
    rows = json.loads(result.stdout)
    expected = ["peft", "lora", "fused_reuse", *["fused_adapter_dropout"] * (rows[0]["dropout"] > 0)]
    assert result.exit_code == 0 and [row["implementation"] for row in rows] == expected
    assert rows[0]["model"] == str(tmp_path / "tiny") and rows[2]["backend"] != "peft"
    assert "Taken:" in result.stderr and "Assumed:" in result.stderr


def test_the_trace_has_each_implementation_and_its_norm(tmp_path):
    invoke(*SMALL_RUN, "--impl", "peft,fused", "--trace", file := tmp_path / "trace.json")
    events = json.loads(file.read_text())["traceEvents"]
    spans, arrows = [e for e in events if e["ph"] == "X"], [e["id"] for e in events if e["ph"] == "s"]
    assert len(set(arrows)) == len(arrows) > 0  # or Perfetto reports lost data
    for name in ("peft", "fused"):
        (whole,) = [span for span in spans if span["name"] == name]
        inside = {span["name"] for span in spans if 0 <= span["ts"] - whole["ts"] <= whole["dur"]}
        assert {"dorabench: norm", "aten::mm" if name == "peft" else "FusedUnit"} <= inside
    with pytest.raises(InputError, match="not a file that can be written"):
        invoke(*SMALL_RUN, "--trace", tmp_path / "missing" / "trace.json")


def test_times_are_stored_before_the_profile_which_then_joins_them(data_dir, monkeypatch):
    before, profiled = [], breakdown.profiled

    def looking(*arguments):
        before.extend(read_run(file, shipped=False) for file in data_dir.glob("*.parquet"))
        return profiled(*arguments)

    monkeypatch.setattr(breakdown, "profiled", looking)
    invoke(*SMALL_RUN, "--impl", "fused")
    (early,), (final,) = before, [read_run(file, shipped=False) for file in data_dir.glob("*.parquet")]
    explained = ["profile_ms", "operators", "matmul_tflops"]
    assert early.drop_columns(explained) == final.drop_columns(explained) and early["time_ms"].null_count == 0
    assert (early["profile_ms"].null_count, final["profile_ms"].null_count) == (1, 0)


def test_a_baseline_that_runs_out_of_memory_is_stored_and_fails_the_command(data_dir, monkeypatch):
    install = contenders.install

    def exhausted(name, *arguments):
        if name == "peft":
            raise MemoryError
        return install(name, *arguments)

    monkeypatch.setattr(contenders, "install", exhausted)
    result = invoke(*SMALL_RUN, "--impl", "peft,fused")
    assert (
        result.exit_code == 1 and "peft: oom" in result.stderr and len(list(data_dir.glob("*.parquet"))) == 1
    )
