"""Where a reading is a guess it is refused, nothing is lost, and the preview is what the store has."""

import io
import json
from pathlib import PurePath

import pytest

from perf.errors import InputError
from perf.importers import questions, sources, staging
from perf.importers.parsed import Options
from tests.helpers import invoke, printed_json, stored
from tests.importers.helpers import FIXTURES, cells

ON_L4 = ["--set=gpu=L4", "--set=model=m"]
STEPS = (FIXTURES / "step_times.jsonl").read_text().splitlines(True)
IMPORTED = "FROM results WHERE source = 'imported'"


def test_a_mean_since_the_start_is_not_a_steps_time(read):
    assert cells(read(FIXTURES / "swift-running-mean.log")[0], "time_ms") == [10_000]


def test_a_running_mean_with_no_clock_beside_it_is_refused_with_the_flag(read):
    log = "".join(f"step {n} loss 1.5 avg_step_time_s {(120 + 10 * n) / n:.2f}\n" for n in range(1, 14))
    with pytest.raises(InputError, match="--map"):
        read(log)


def test_a_table_with_units_of_steps_in_its_cells_has_a_result_for_each_row(read):
    rows, _ = read(FIXTURES / "table-s-per-step.md")
    assert cells(rows, "time_ms", "peak_mib") == [(2000, 8192), (2000, 14336), (3500, 12288)]


def test_a_line_number_is_never_offered_as_a_time(read):
    try:
        rows, said = read(FIXTURES / "llamaboard-running-log.txt", ["method=lora"])
        assert cells(rows, "time_ms") == [3000]
    except InputError as error:
        said = str(error)
    assert ".py" not in said


@pytest.mark.parametrize("as_table", [False, True])
def test_a_summary_of_a_run_that_stopped_early_goes_by_the_steps_that_ran(read, as_table):
    summary = {"train_runtime": 200, "train_steps_per_second": 2, "train/global_step": 100, "train_loss": 1.2}
    table = f"Name,{','.join(summary)}\nearly,{','.join(map(str, summary.values()))}\n"
    assert cells(read(table if as_table else json.dumps(summary))[0], "time_ms") == [2000]


def test_a_column_of_memory_with_an_unusual_name_is_asked_about(read):
    rows, said = read("model,time_ms,footprint\nA,100,12 GB\n")
    assert cells(rows, "peak_mib") == [None] and "'footprint' is not read" in said and "--map" in said
    mapped, _ = read("model,time_ms,footprint\nA,100,12 GB\n", mapping=["peak_mib=footprint"])
    assert cells(mapped, "peak_mib") == [12288]


def test_a_name_is_offered_only_as_what_it_can_be():
    asked = questions.figure("?", ["a/samples_per_second", "b/samples_per_second"])
    assert [list(answer.mapping) for answer in asked.answers.values()] == [["samples_per_s"]] * 2


def test_two_uploaded_folders_of_one_name_are_two_runs_with_their_own_configs():
    def folder(batch, rank, seconds):
        config = {"peft_type": "LORA", "base_model_name_or_path": "m", "r": rank}
        steps = "step,loss,elapsed_seconds\n" + "".join(f"{n},1.5,{n * seconds}\n" for n in range(1, 9))
        for name, text in (("adapter_config.json", json.dumps(config)), ("steps.csv", steps)):
            yield sources.File(PurePath("outputs", name), True, io.BytesIO(text.encode()), batch)

    prepared, _ = staging.prepare_all([*folder(1, 8, 2), *folder(2, 64, 3)], Options({"gpu": "L4"}))
    assert [one.rows.select("rank", "time_ms").row(0) for one in prepared] == [(8, 2000), (64, 3000)]
    with pytest.raises(InputError, match="several runs"):
        staging.prepare_all([*folder(1, 8, 2), *folder(1, 64, 3)], Options({"gpu": "L4"}))


@pytest.mark.parametrize("flags", [[], ["--replace"]])
def test_a_shorter_copy_of_a_stored_log_is_that_run(bring, flags):
    bring("".join(STEPS), flags=ON_L4)
    assert cells(bring("".join(STEPS[:5]), flags=[*ON_L4, *flags]), "n") == [6]


def test_so_is_one_that_comes_with_it_but_not_one_that_only_begins_alike(bring):
    assert cells(bring("".join(STEPS[:5]), "".join(STEPS), flags=ON_L4), "n") == [6]
    assert len(bring("".join([*STEPS[:4], STEPS[5].replace("0.6", "0.7")]), flags=ON_L4)) == 2


def test_replace_keeps_what_was_corrected_unless_it_is_set_again(bring):
    (row,) = bring("".join(STEPS[:5]), flags=ON_L4)
    invoke("import", "--correct", row["import_id"], "--set=num_gpus=8", "--set=gpu=T4")
    invoke("import", "--correct", row["import_id"], "--set=method=dora")
    columns = ("n", "num_gpus", "implementation", "gpu")
    assert cells(bring("".join(STEPS[:6]), flags=[*ON_L4, "--replace"]), *columns) == [(5, 8, "dora", "L4")]
    assert cells(bring("".join(STEPS), flags=[*ON_L4, "--replace"]), *columns) == [(6, 8, "dora", "L4")]


def test_the_preview_is_what_the_store_has():
    folder = FIXTURES / "file-then-folder"

    def imported(*arguments):
        shown = printed_json("import", *arguments, "--set=gpu=L4", "--set=model=Qwen/Qwen3-4B")
        assert cells(shown, "implementation", "rank") == cells(stored(IMPORTED), "implementation", "rank")
        return shown[0]["implementation"]

    assert imported(folder / "steps.csv") == "full"
    with pytest.raises(InputError, match="Give --replace"):
        imported(folder)
    assert imported(folder, "--replace") == "lora"
    assert imported(folder / "steps.csv") == "lora"
