import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pyarrow.parquet as pq

from perf.store.database import Store
from perf.store.files import replacing
from tests.helpers import store_run, stored

VERSION_1 = Path(__file__).with_name("fixtures") / "version-1.parquet"
WRITER = """
import sys
from tests.helpers import store_run
for index in range(40):
    store_run(f"{sys.argv[1]}-{index}", {"peft": [2.0], "fused": [1.0]})
    store_run("everyone's", {"peft": [2.0], "fused": [1.0]})
"""
# No file may grow beyond 4 kB, which is less than a result. Imports come first, since they may write caches.
ON_A_FULL_DISK = """
import resource
import perf.bench.runner
from perf.cli import main
resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))
main()
"""
KILLED_WHILE_WRITING = """
import os, pathlib, signal, sys
from perf.store.files import replacing
with replacing(pathlib.Path(sys.argv[1])):
    os.kill(os.getpid(), signal.SIGKILL)
"""


def test_a_file_of_format_version_1_opens_whole(data_dir, monkeypatch):
    monkeypatch.setattr("perf.paths.SHIPPED", data_dir / "no shipped results")
    data_dir.mkdir()
    shutil.copy(VERSION_1, data_dir)
    original = sorted(
        pq.read_table(VERSION_1).to_pylist(maps_as_pydicts="strict"), key=lambda r: r["implementation"]
    )
    opened = stored("FROM results WHERE source = 'measured' ORDER BY implementation")
    assert len(original) == 4 and [{name: row[name] for name in original[0]} for row in opened] == original
    assert len(stored("FROM speedups WHERE source = 'measured' AND speedup_low < speedup")) == 12


def test_four_processes_write_at_once_while_one_reads():
    store = Store()
    writers = [subprocess.Popen([sys.executable, "-c", WRITER, name]) for name in "abcd"]
    while any(writer.poll() is None for writer in writers):
        store.refresh()
        assert store.problems == {}
    store.refresh()
    assert [writer.returncode for writer in writers] == [0] * 4
    assert len(store.query("FROM results WHERE gpu = 'Test GPU'")) == 2 * (4 * 40 + 1)


def test_on_a_full_disk_a_run_is_printed_and_earlier_ones_survive(data_dir):
    earlier = store_run("a", {"peft": [1.0]})
    flags = "run --model linear-16x16 --rank 2 --seq-len 4 --repeats 2 --impl peft,fused --device cpu"
    result = subprocess.run(
        [sys.executable, "-c", ON_A_FULL_DISK, *flags.split()], capture_output=True, text=True
    )
    assert result.returncode == 2 and "could not be stored" in result.stderr
    assert [len(row["samples_ms"]) for row in json.loads(result.stdout)] == [2, 2]
    assert [path for path in data_dir.iterdir() if path.is_file()] == [earlier]


def test_the_next_write_removes_what_a_killed_writer_left_and_spares_a_live_one(data_dir):
    data_dir.mkdir()
    subprocess.run([sys.executable, "-c", KILLED_WHILE_WRITING, data_dir / "killed.parquet"])
    (left,) = data_dir.glob("*.partial")
    (of_another_machine := data_dir / "other.0123abcd-9-0123abcd.partial").touch()
    (long_ago := data_dir / "old.0123abcd-9-0123abcd.partial").touch()
    (not_ours := data_dir / "model.safetensors.partial").touch()
    for file in (long_ago, not_ours):
        os.utime(file, (0, 0))
    with replacing(data_dir / "slow.txt") as file:
        store_run("a", {"peft": [1.0]})
        file.write(b"whole")
    assert not left.exists() and set(data_dir.glob("*.partial")) == {of_another_machine, not_ours}
    assert (data_dir / "slow.txt").read_text() == "whole"
