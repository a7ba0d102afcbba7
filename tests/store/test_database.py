import shutil
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from perf.errors import InputError
from perf.store.database import Store
from perf.store.files import write_run
from perf.store.schema import workload_id
from tests.helpers import WORKLOAD, made_up_run, store_run

PAIR = {"peft": [20.0, 21.0, 19.0], "fused": [10.0, 9.5, 10.5]}


def own(store, view="results", where="true"):
    return store.query(f"FROM {view} WHERE gpu = 'Test GPU' AND {where}").to_pylist()


def test_a_speedup_is_the_ratio_of_medians_inside_its_interval():
    store_run("a", PAIR)
    (row,) = own(Store(), "speedups", "baseline = 'peft'")
    assert row["speedup_low"] < row["speedup"] == 2.0 < row["speedup_high"]


def test_rows_pair_only_within_a_run_and_a_workload():
    store_run("a", {"peft": PAIR["peft"]})
    store_run("b", {"fused": PAIR["fused"]})
    one, other = made_up_run("c", {"peft": [2.0]}), made_up_run("c", {"fused": [1.0]}, layers=1)
    write_run(pa.concat_tables([one, other]), store_run("c", PAIR).parent)
    assert own(Store(), "speedups") == []


def test_rows_of_one_run_on_two_gpus_are_neither_a_pair_nor_duplicates(data_dir):
    for run, other in (("apart", "fused"), ("alike", "peft")):
        rows = [
            made_up_run(run, {"peft": [300.0]}, gpu="A100"),
            made_up_run(run, {other: [100.0]}, gpu="H200"),
        ]
        write_run(pa.concat_tables(rows), data_dir)
    store, where = Store(), "WHERE run_id IN ('apart', 'alike')"
    assert len(store.query(f"FROM results {where}")) == 4 and not store.query(f"FROM speedups {where}")


@pytest.mark.parametrize("status", ["oom", "mismatch", "error"])
def test_a_row_that_is_not_ok_has_no_speedup(status):
    store_run("a", {"peft": status, "fused": [1.0]})
    store = Store()
    assert len(own(store)) == 2 and own(store, "speedups") == []


def test_one_sample_gives_no_interval():
    store_run("a", {"peft": [2.0], "fused": [1.0]})
    assert {(row["speedup_low"], row["speedup_high"]) for row in own(Store(), "speedups")} == {(None, None)}


def test_workload_ids_tell_unknown_from_known_and_ignore_spelling():
    assert workload_id(WORKLOAD) == workload_id({**WORKLOAD, "dropout": 0, "layers": None})
    assert workload_id(WORKLOAD) != workload_id({**WORKLOAD, "dropout": None})
    assert workload_id({"rank": 8}) != workload_id({"layers": 8})


def test_refresh_follows_added_and_removed_files():
    store = Store()
    path = store_run("a", PAIR)
    store.refresh()
    assert len(own(store)) == 2
    path.unlink()
    store.refresh()
    assert own(store) == []


def test_a_run_copied_in_twice_counts_once(data_dir):
    path = store_run("a", PAIR)
    (data_dir / "from a colleague").mkdir()
    shutil.copy(path, data_dir / "from a colleague" / "copy [1].parquet")
    assert len(own(Store())) == 2


def test_bad_files_are_named_and_hide_nothing(data_dir):
    good = store_run("a", PAIR)
    (data_dir / "torn.parquet").write_bytes(good.read_bytes()[:500])
    pq.write_table(pa.table({"x": [1]}), data_dir / "foreign.parquet")
    pq.write_table(made_up_run("b", PAIR, schema_version=99), data_dir / "newer.parquet")
    store = Store()
    problems = {path.stem: why for path, why in store.problems.items()}
    assert problems.keys() == {"torn", "foreign", "newer"}
    assert "not a dorabench result" in problems["foreign"] and "version 99" in problems["newer"]
    assert len(own(store)) == 2


def test_a_failed_write_leaves_nothing(data_dir, monkeypatch):
    def fill_the_disk(table, file, **_):
        file.write(b"PAR1")
        raise OSError("No space left on device")

    monkeypatch.setattr(pq, "write_table", fill_the_disk)
    with pytest.raises(OSError, match="No space"):
        store_run("a", PAIR)
    assert list(data_dir.iterdir()) == []


@pytest.mark.parametrize(
    "sql",
    [
        "DELETE FROM stored",
        "DROP VIEW results",
        "SELECT 1; DELETE FROM stored",
        "COPY results TO '{folder}/out.csv'",
        "SELECT * FROM '{folder}/a.parquet'",
        "SET enable_external_access = true",
        "SELEC 1",
        "",
    ],
)
def test_a_query_only_reads_the_views(sql, data_dir):
    store_run("a", PAIR)
    store = Store()
    with pytest.raises(InputError):
        store.query(sql.format(folder=data_dir))
    assert len(own(store)) == 2
    assert [path.name for path in data_dir.iterdir()] == ["a.parquet"]


def test_columns_with_one_name_both_arrive():
    (row,) = Store().query("SELECT 1 AS time_ms, 2 AS time_ms").to_pylist()
    assert list(row.values()) == [1, 2]


def test_threads_get_their_own_answers():
    store = Store()
    with ThreadPoolExecutor(8) as pool:
        answers = pool.map(lambda n: store.query("SELECT $n AS n", {"n": n})["n"][0].as_py(), range(100))
    assert list(answers) == list(range(100))


def test_a_cut_off_hides_what_was_stored_later_even_if_it_started_earlier():
    store_run("early", PAIR)
    store_run("slow", PAIR, stored_at=datetime(2026, 6, 3))
    sql, store = "SELECT DISTINCT run_id FROM speedups WHERE gpu = 'Test GPU'", Store()
    assert store.at(datetime(2026, 6, 2)).rows(sql) == [{"run_id": "early"}]
    assert len(store.query(sql)) == 2


def test_a_copy_takes_over_when_the_original_is_deleted(data_dir):
    path = store_run("a", PAIR)
    shutil.copy(path, data_dir / "b.parquet")
    store = Store()
    path.unlink()
    store.refresh()
    assert len(own(store)) == 2


def test_absurd_times_in_one_file_hide_nothing():
    store_run("a", PAIR)
    store_run("b", {"peft": [0.0, 0.0], "fused": [-1.0, 1e308], "lora": [1e-300, 1e300]})
    assert len(own(Store(), "speedups", "run_id = 'a'")) == 2 < len(own(Store(), "speedups"))


def test_a_run_from_before_a_setting_had_its_default_and_an_import_is_unknown(data_dir):
    for source in ("measured", "imported"):
        write_run(
            made_up_run(source, PAIR, source=source).drop_columns(["quantization", "target_modules"]),
            data_dir,
        )
    assert {(row["source"], row["quantization"], row["target_modules"]) for row in own(Store())} == {
        ("measured", "none", "all-linear"),
        ("imported", None, None),
    }
    assert workload_id(WORKLOAD) == workload_id(
        WORKLOAD | {"quantization": "none", "target_modules": "all-linear"}
    )
    assert workload_id(WORKLOAD) != workload_id(WORKLOAD | {"quantization": "nf4"})


def test_only_adapted_layers_count_in_the_flops():
    for run, targets in enumerate(("all-linear", "q_proj", "unheard_of")):
        store_run(str(run), {"peft": [1.0]}, model="meta-llama/Llama-3.1-8B", target_modules=targets)
    every, one, unknown = sorted(own(Store(), "throughput"), key=lambda row: row["run_id"])
    others = 2 * (4096 + 1024) + 2 * 4096 + 3 * (4096 + 14336)
    saved = 1e12 * (every["tflops_per_gpu"] - one["tflops_per_gpu"]) / one["tokens_per_s_per_gpu"]
    assert saved == pytest.approx(6 * 32 * 8 * others) and "unheard_of" in unknown["why_blank"]
