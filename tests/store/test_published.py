import csv
from pathlib import Path

import pytest

from perf.store.database import Store
from perf.store.published import published_results


@pytest.mark.parametrize("baseline", ["peft", "factored"])
def test_the_leaderboard_follows_from_the_published_times(baseline):
    with Path(__file__).with_name("leaderboard.csv").open() as file:
        expected = {(r["model"], r["gpu"]): float(r[f"vs_{baseline}"]) for r in csv.DictReader(file)}
    rows = Store().query(
        """SELECT model, gpu, speedup FROM speedups WHERE source = 'published' AND phase = 'gradient'
           AND rank = 384 AND implementation = 'paper_fused' AND baseline = $baseline""",
        {"baseline": baseline},
    )
    assert len(rows) == len(expected) == 16
    assert {(r["model"], r["gpu"]): round(r["speedup"], 2) for r in rows.to_pylist()} == expected


def test_published_rows_are_cited_and_have_no_invented_samples():
    rows = published_results().to_pylist()
    assert all(row["citation"] and row["samples_ms"] is None for row in rows)
    assert all(("arXiv:2603.22276" in row["citation"]) == (row["rank"] is not None) for row in rows)
    assert {row["time_ms"] for row in rows if row["status"] == "oom"} == {None}


def test_no_published_row_is_lost_as_a_duplicate():
    counted = Store().query("SELECT count(*) AS n FROM results WHERE source = 'published'")
    assert counted["n"][0].as_py() == len(published_results())


def test_run_ids_are_stable():
    assert "dora_models-2026-03-14-b200-r384" in published_results()["run_id"].to_pylist()


def test_shipped_results_are_whole_checked_measurements():
    store = Store()
    rows = store.query("FROM results WHERE shipped").to_pylist()
    assert rows and not store.problems
    for row in rows:
        assert (row["source"], row["status"]) == ("measured", "ok")
        assert len(row["samples_ms"]) == row["n"] and row["output_error"] is not None
