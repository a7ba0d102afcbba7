import shlex
import shutil

import pytest

from perf.errors import InputError
from perf.importers import sources, staging
from perf.importers.parsed import Options
from perf.store.database import Store
from tests.helpers import invoke, stored
from tests.importers.helpers import FIXTURES, cells

RUN = "run_id,model,gpu,implementation,time_ms\n1,A,H100,peft,300\n1,A,H100,fused,100\n"
SPEEDUPS = (
    "SELECT implementation, speedup FROM speedups WHERE source = 'imported' AND baseline = 'peft' ORDER BY 1"
)
IMPORTED = "FROM results WHERE source = 'imported' ORDER BY time_ms"
RELEASED = FIXTURES / "released"


def test_one_run_id_on_two_gpus_is_two_runs(bring):
    rates = "run_id,model,gpu,tokens_per_s_per_gpu\ne,A,H100,1000\ne,A,H200,2000\n"
    assert len(bring(RUN.replace("H100,peft", "A100,peft"), rates)) == 4 and stored(SPEEDUPS) == []


def test_a_row_that_is_added_to_a_run_joins_it(bring):
    bring(RUN)
    header, *rows = RUN.splitlines(keepends=True)
    assert len(bring("".join([header, "1,A,H100,lora,150\n", *reversed(rows)]))) == 3
    assert cells(stored(SPEEDUPS), "implementation", "speedup") == [("fused", 3), ("lora", 2)]
    assert len(bring(RUN.replace("00", "01"))) == 5  # another table's run 1


def test_an_edited_figure_needs_replace(bring):
    bring(RUN)
    with pytest.raises(InputError, match=r"differs in time_ms\. Give --replace"):
        bring(RUN.replace("fused,100", "fused,150"))
    assert cells(bring(RUN.replace("fused,100", "fused,150"), flags=["--replace"]), "time_ms") == [150, 300]


def test_a_log_that_has_grown_replaces_only_itself(bring):
    lines, flags = (
        (FIXTURES / "step_times.jsonl").read_text().splitlines(True),
        ["--set=gpu=L4", "--set=model=m"],
    )
    bring("".join(lines[:5]), RUN, flags=flags)
    assert sorted(cells(bring("".join(lines), flags=[*flags, "--replace"]), "n"), key=str) == [6, None, None]


def test_two_imports_at_once_end_as_one_after_the_other():
    store, files = Store(), sources.on_disk([FIXTURES / "torchtune.log"])
    first, same, other = (
        staging.stage(staging.prepare_all(files, Options({"model": "m", "gpu": gpu}))[0], store)
        for gpu in ("L4", "L4", "T4")
    )
    assert staging.commit(first, store)[1] and staging.commit(same, store)[1] is None
    with pytest.raises(InputError, match="already imported, with other settings"):
        staging.commit(other, store)
    assert cells(stored(IMPORTED), "gpu") == ["L4"]


def test_a_correction_works_out_the_rates_again():
    invoke(
        "import",
        FIXTURES / "trainer_log.jsonl",
        FIXTURES / "seconds_and_gb.csv",
        "--set=gpu=L4",
        "--set=model=m",
    )
    before = stored(IMPORTED)
    invoke("import", "--correct", before[0]["import_id"], "--set", "gpu=2x H200", "--set", "grad_accum=4")
    after = stored(IMPORTED)
    assert cells(after, "tokens_per_s_per_gpu") == [6400, 8192, 5120, 6400, 2560]
    assert set(cells(after, "gpu", "num_gpus")) == {("H200", 2)}
    assert cells(after, "run_id", "tags", "samples_ms") == cells(before, "run_id", "tags", "samples_ms")
    assert not set(cells(after, "workload_id")) & set(cells(before, "workload_id"))


def test_what_the_first_release_stored_is_still_already_stored(data_dir, monkeypatch):
    """It wrote the Parquet files there, with the commands of commands.txt."""
    shutil.copytree(RELEASED, data_dir)
    monkeypatch.chdir(RELEASED)
    before = stored(IMPORTED)
    commands = [shlex.split(line) for line in (RELEASED / "commands.txt").read_text().splitlines()]
    said = [invoke(*command).stderr for command in commands]
    assert len(before) == 11 and stored(IMPORTED) == before and all("already stored" in text for text in said)

    assert "differ from this reading in time_ms" in said[-1].replace("num_gpus, ", "")
    invoke(*commands[-1], "--replace")
    assert (
        len(after := stored(IMPORTED)) == 11
        and 1500 in cells(after, "time_ms")
        and 1.5 not in cells(after, "time_ms")
    )
