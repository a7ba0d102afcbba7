import csv
import io
import json
import shlex

import pytest

from tests.helpers import dorabench, invoke, store_run

DASHBOARD_PACKAGES = ["streamlit", "altair", "duckdb", "polars", "platformdirs"]
SMALL_RUN = shlex.split("run --model linear-64x32 --rank 4 --seq-len 8 --repeats 2 --device cpu")


def test_run_needs_no_dashboard_package_and_query_needs_no_torch():
    run = dorabench(*SMALL_RUN, "--format", "json", without=DASHBOARD_PACKAGES)
    assert run.returncode == 0, run.stderr
    assert "Round 2 of 2" in run.stderr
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
    assert "linear-64x32 on CPU (" in printed and "1.00x" in printed and "fused_reuse" in printed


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
