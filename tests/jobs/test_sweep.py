import subprocess
import sys
import threading
from pathlib import Path

import pytest

from perf.errors import InputError
from perf.jobs import grid, sweep, worker
from perf.store.published import published_results
from perf.workload.request import Device, plan_for
from tests.helpers import dorabench, eventually, invoke, printed_json, stored
from tests.jobs.helpers import SMALL_GRID, has_ended, runs_started_by

DASHBOARD_PACKAGES = ["streamlit", "altair", "duckdb", "polars", "distributed", "torch"]
SETTINGS = ("model", "phase", "precision", "rank", "seq_len", "batch", "grad_accum", "loss_tokens")


def test_lists_are_axes_but_implementations_meet_in_every_cell():
    cells = grid.parse(
        SMALL_GRID + 'rank = [2, 4, 4]\nprecision = ["bf16", "fp32"]\ngpu = "nvidia h200"', "s"
    )
    assert {(c.request["rank"], c.request["precision"]) for c in cells} == {
        (r, p) for r in (2, 4) for p in ("bf16", "fp32")
    }
    assert len(cells) == 4 and {(c.request["impl"], c.gpu) for c in cells} == {("peft,fused", "H200")}


def test_the_papers_sweep_is_the_published_table():
    plans = [plan_for(cell.request, grid.ANY_GPU).workload for cell in grid.load(Path("paper"))]
    published = [row for row in published_results().to_pylist() if row["rank"]]
    assert {tuple(getattr(w, n) for n in SETTINGS) for w in plans} == {
        tuple(r[n] for n in SETTINGS) for r in published
    }


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("ranks = [1]", "Did you mean rank"),
        ('rank = "8"', "whole number"),
        ("rank = []", "whole number"),
        ("rank = true", "whole number"),
        ("rank = [8, 0]", "--rank 0.*at least 1"),
        ('model = "linear-8x8"\nlayers = 2', "does not apply"),
        ("rank = ", "not TOML"),
        ("", "sets nothing"),
        ("grid = 3", r"\[\[grid\]\]"),
        (f"rank = {list(range(1, 99))}\nseq_len = {list(range(1, 99))}", "9,604 cells"),
    ],
)
def test_a_bad_file_is_refused_before_anything_runs(text, cause):
    with pytest.raises(InputError, match=cause):
        grid.parse(text, "s")


def test_a_preview_shows_the_size_and_needs_no_dashboard_package(data_dir):
    result = dorabench("sweep", "laptop", "--preview", without=DASHBOARD_PACKAGES)
    assert "6 cells: 0 finished, 6 to run" in result.stderr and not data_dir.exists()


def test_a_killed_sweep_resumes_and_a_failed_cell_stops_no_other(tmp_path, data_dir):
    file = tmp_path / "my sweep.toml"
    grids = ["rank = 2", 'gpu = "B200"', "rank = 3"]
    file.write_text(SMALL_GRID + "".join(f"[[grid]]\n{line}\n" for line in grids), encoding="utf-8-sig")
    with subprocess.Popen([sys.executable, "-m", "perf", "sweep", file]) as first:
        (finished,) = eventually(lambda: list(data_dir.glob("*.parquet")))
        (interrupted,) = eventually(lambda: runs_started_by(first.pid))
        first.kill()
    eventually(lambda: has_ended(interrupted))
    before = finished.read_bytes()

    lines = printed_json("sweep", file)
    assert [line["outcome"] for line in lines] == ["stored earlier", "failed", "stored"]
    assert "has no B200" in lines[1]["message"] and finished.read_bytes() == before
    assert stored(
        "SELECT rank, count(*) AS n FROM results WHERE tags['sweep'] = 'my sweep' GROUP BY 1 ORDER BY 1"
    ) == [
        {"rank": 2, "n": 2},
        {"rank": 3, "n": 2},
    ]
    assert invoke("sweep", file).exit_code == 1
    assert {line["outcome"] for line in printed_json("sweep", file, "--name", "again", "--preview")} == {
        "to run"
    }


def test_every_local_gpu_takes_one_cell_at_a_time(monkeypatch):
    cards = [Device(f"cuda:{i}", "H100", 80_000, "bf16", f"test-card-{i}") for i in range(2)]
    both_busy, busy = threading.Barrier(2, timeout=60), set()

    def run(arguments, *_):
        device = arguments[-1]
        alone = device not in busy
        busy.add(device)
        both_busy.wait()
        busy.discard(device)
        return f"{device} {alone}"

    monkeypatch.setattr(worker, "devices", lambda: [*cards, Device("cpu", "CPU (Test)", 16_000, "fp32")])
    monkeypatch.setattr(worker, "_run", run)
    outcomes = [outcome for _, outcome in sweep.locally(grid.parse("rank = [1, 2, 3, 4]", "s"))]
    assert sorted(outcomes) == ["cuda:0 True"] * 2 + ["cuda:1 True"] * 2
