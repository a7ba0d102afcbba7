"""Whatever happens to the files or to the cache, a store gives what reading every file would."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa
import pytest

from perf.store import files, folder
from perf.store.database import Store
from tests.helpers import store_run

RUNS = ["a", "b", "c", "d"]


@pytest.fixture(autouse=True)
def cache(data_dir, monkeypatch):
    """Of a store of four files."""
    monkeypatch.setattr(folder, "FILES_WORTH_CACHING", 3)
    monkeypatch.setattr(folder, "FILES_AT_ONCE", 3)
    monkeypatch.setattr(folder, "SETTLING_SECONDS", 0)
    for run in RUNS:
        store_run(run, {"peft": [2.0], "fused": [1.0]}, tags={"of": run})
    opened(data_dir)
    return data_dir / folder.CACHE_NAME


def opened(data_dir):
    problems = {}
    tables = folder.read_through_cache(folder.find(data_dir), data_dir / folder.CACHE_NAME, problems)
    return sorted((row for table in tables for row in table.to_pylist()), key=str), problems


@pytest.fixture
def files_read(data_dir, monkeypatch):
    """Opens the store, checks it against the files themselves, and gives the names of those that it read."""

    def check():
        problems, names, read_run = {}, [], files.read_run
        truth = pa.concat_tables(folder.read(list(folder.find(data_dir)), problems)).to_pylist()
        with monkeypatch.context() as patch:
            patch.setattr(files, "read_run", lambda path, **k: names.append(path.stem) or read_run(path, **k))
            assert opened(data_dir) == (sorted(truth, key=str), problems)
        return sorted(names)

    return check


def test_the_second_opening_reads_no_file_and_the_cache_is_no_result(files_read, data_dir, cache):
    assert files_read() == []
    assert set(data_dir.iterdir()) - set(data_dir.rglob("*.parquet")) == {cache}


def test_added_deleted_and_torn_files_are_followed(files_read, data_dir):
    store_run("e", {"peft": [3.0]})
    (data_dir / "a.parquet").unlink()
    (data_dir / "b.parquet").write_bytes(b"PAR1")
    assert files_read() == ["b", "e"]
    assert files_read() == ["b"]


def test_a_file_overwritten_with_its_size_and_time_kept_is_read_again(files_read, data_dir):
    path = data_dir / "a.parquet"
    before = path.stat()
    shutil.copyfile(data_dir / "b.parquet", path)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert path.stat().st_size == before.st_size and files_read() == ["a"]


def test_a_file_written_just_now_is_not_cached(files_read, cache, monkeypatch):
    monkeypatch.setattr(folder, "SETTLING_SECONDS", 3600)
    cache.unlink()
    assert files_read() == files_read() == RUNS


@pytest.mark.parametrize(
    "damage", [lambda b: b"", lambda b: b[:-200], lambda b: b[:-200] + bytes([b[-200] ^ 1]) + b[-199:]]
)
def test_a_damaged_cache_is_made_anew(files_read, cache, damage):
    cache.write_bytes(damage(cache.read_bytes()))
    assert files_read() == RUNS and files_read() == []


def test_the_cache_of_a_version_that_reads_files_otherwise_is_not_used(files_read, monkeypatch):
    monkeypatch.setitem(folder.IMPLIED, "quantization", "another default")
    assert files_read() == RUNS


def test_a_cache_that_cannot_be_written_is_done_without(files_read, cache, data_dir):
    cache.unlink()
    cache.mkdir()
    assert files_read() == files_read() == RUNS and not list(data_dir.glob("*.partial"))


def test_many_may_open_and_write_the_cache_at_once(files_read, cache, data_dir):
    cache.unlink()
    with ThreadPoolExecutor(4) as pool:
        assert [len(rows) for rows, _ in pool.map(opened, [data_dir] * 8)] == [8] * 8
    assert files_read() == []


def test_a_colleagues_whole_folder_merges_with_its_cache_in_it(data_dir, tmp_path, monkeypatch):
    mine = tmp_path / "mine"
    shutil.copytree(data_dir, mine, ignore=shutil.ignore_patterns("a.*"))
    shutil.copy(mine / "b.parquet", mine / "b again.parquet")
    monkeypatch.setenv("DORABENCH_DATA", str(mine))
    for store in (Store(), Store()):
        (mine / "d.parquet").unlink(missing_ok=True)
        store.refresh()
        runs = store.query("SELECT run_id FROM speedups WHERE gpu = 'Test GPU' AND baseline = 'peft'")
        assert sorted(runs["run_id"].to_pylist()) == ["b", "c"]
