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
ON_L4 = ["--set=gpu=L4", "--set=model=m"]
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


def test_what_releases_stored_opens_whole_and_is_known_by_its_figures(data_dir):
    """Of its four files, the largest was written by 0.2 with the command below, and the others by 0.1."""
    shutil.copytree(RELEASED, data_dir)
    before = stored(IMPORTED)
    files = ("trainer_state.json", "trainer_log.jsonl", "torchtune.log", "blank_rows_counted_gpus.csv")
    paths = [*(FIXTURES / name for name in files), RELEASED / "megatron.txt"]
    said = invoke("import", *paths, "--set", "gpu=H200", "--set", "model=mine").stderr
    assert "9 results: 9 already stored" in said and stored(IMPORTED) == before
    assert len(before) == 11 + 9 - 1  # both releases stored one Megatron run alike


def console(seconds_a_step, steps=40):
    """The losses are those of one seed. Only the progress bar and the summary hold a time."""
    lines = [
        f"{n}%|#| {n}/40 [00:{n * seconds_a_step:02.0f}<00:09, {seconds_a_step:.2f}s/it]\r"
        f"{{'loss': {9 / n}, 'epoch': {n / 40}}}"
        for n in range(1, steps + 1)
    ]
    closing = {
        "train_runtime": 40 * seconds_a_step,
        "train_steps_per_second": 1 / seconds_a_step,
        "train_loss": 1,
    }
    return "\n".join([*lines, str(closing) if steps == 40 else ""])


@pytest.mark.parametrize("other", [[], ["--set=method=dora"], ["--set=checkpointing=on"], ["--replace"]])
def test_runs_of_one_seed_with_other_times_are_other_runs(other, bring):
    bring(console(1.4), flags=ON_L4)
    assert sorted(cells(bring(console(1.1), flags=[*ON_L4, *other]), "time_ms")) == [1100, 1400]


def test_runs_whose_times_part_only_late_are_other_runs(bring):
    beginning = "".join(f"step {n} loss 1 elapsed {n}s\n" for n in range(1, 9))
    bring(beginning + "step 9 loss 1 elapsed 9s\n", flags=ON_L4)
    assert len(bring(beginning + "step 9 loss 1 elapsed 12s\n", flags=[*ON_L4, "--replace"])) == 2


def test_a_failure_on_each_of_two_gpus_is_two_failures(bring):
    text = "step 1 | loss 2.0 | step time 9.1s\nCUDA out of memory.\n"
    for gpu in ("L4", "T4", "T4"):
        rows = bring(text, flags=["--set=model=m", f"--set=gpu={gpu}", "--replace"])
    assert sorted(cells(rows, "gpu")) == ["L4", "T4"]


def test_replacing_one_row_of_a_run_keeps_the_others(bring):
    header, *rows = f"{RUN}1,A,H100,lora,200\n".splitlines(keepends=True)
    bring("".join([header, *rows]))
    after = bring(header + rows[0], flags=["--set=precision=bf16", "--replace"])
    assert cells(after, "implementation", "precision") == [("fused", None), ("lora", None), ("peft", "bf16")]


@pytest.mark.parametrize("undone", [(2, 1), (1, 2)])
def test_replacing_adds_one_file_and_removing_it_brings_back_what_it_replaced(undone, bring, data_dir):
    """No earlier file changes, so there is no moment at which a killed import leaves both results or none."""
    states, files = [], {}
    for steps in (10, 20, 40):
        states.append(bring(console(1.4, steps), flags=[*ON_L4, "--replace"]))
        assert all(path.read_bytes() == content for path, content in files.items())
        files = {path: path.read_bytes() for path in data_dir.iterdir()}
    assert [cells(rows, "n") for rows in states] == [[9], [19], [39]] and len(files) == 3
    store = Store()  # as the dashboard has it: open all the while
    for place, left in zip(undone, (states[3 - undone[0]], states[0]), strict=True):
        invoke("import", "--remove", states[place][0]["import_id"])
        store.refresh()
        assert store.at(None).rows("FROM throughput WHERE import_id IS NOT NULL") == left
