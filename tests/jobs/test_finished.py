import pytest

from perf.jobs import grid, sweep, worker
from perf.store import folder
from perf.store.files import write_run
from perf.workload.request import Device, plan_for
from tests.helpers import made_up_run

CPU = Device("cpu", "CPU (Test)", 16_000, "fp32")
H100 = Device("cuda:1", "H100", 81_000, "bf16", "a card")
GRID = 'model = "SmolLM2-135M"\nseq_len = 8\nrank = [2, 4]\n'


@pytest.fixture(autouse=True)
def only_a_cpu(monkeypatch):
    monkeypatch.setattr(worker, "devices", lambda: [CPU])


def finish(text, device=CPU):
    for cell in (cells := grid.parse(GRID + text, "s")):
        file, command = cell.file(), plan_for(cell.request, device).command()
        run = made_up_run(file.stem, {"peft": [1.0]}, gpu=device.gpu, command=command, tags={"sweep": "s"})
        write_run(run, file.parent)
    return cells


def left_to_run(text, name="s"):
    return sum(line["outcome"] == sweep.WAITING for line in sweep.listing(grid.parse(GRID + text, name)))


@pytest.mark.parametrize(
    ("before", "device", "after", "left"),
    [
        ("", CPU, 'precision = "fp32"', 0),
        ('precision = "fp32"', CPU, "", 0),
        ("", CPU, 'gpu = "cpu"\nlayers = 30\nrepeats = 5\ndropout = 0\ntargets = "all-linear"', 0),
        ('impl = ["peft", "fused"]', CPU, 'impl = ["fused", "peft"]', 0),
        ("", H100, 'precision = "bf16"', 0),
        ("", H100, 'gpu = ["H100", "H200"]', 2),
        ("", CPU, 'precision = ["fp32", "bf16"]', 2),
        ('precision = "bf16"', CPU, "", 2),
        ("", CPU, "repeats = 6", 2),
        ("", CPU, 'gpu = "H100"', 2),
    ],
)
def test_a_cell_is_finished_by_what_it_means_however_it_is_written(before, device, after, left):
    finish(before, device)
    assert left_to_run(after) == left


def test_a_cpus_run_finishes_no_cell_of_another_sweep_or_that_would_go_to_a_gpu(monkeypatch):
    finish('gpu = "cpu"')
    assert (left_to_run(""), left_to_run("", name="another")) == (0, 2)
    monkeypatch.setattr(worker, "devices", lambda: [H100, CPU])
    assert left_to_run("") == 2


@pytest.mark.parametrize("kept_bytes", [0, 2000])
@pytest.mark.parametrize("worth_caching", [1, 50])
def test_a_cell_whose_file_is_cut_short_runs_again(kept_bytes, worth_caching, monkeypatch):
    monkeypatch.setattr(folder, "FILES_WORTH_CACHING", worth_caching)
    monkeypatch.setattr(folder, "SETTLING_SECONDS", 0)
    file = finish("")[0].file()
    assert left_to_run("") == 0
    file.write_bytes(file.read_bytes()[:kept_bytes])
    assert left_to_run("") == 1
