import json
import os
import subprocess
import sys
from contextlib import ExitStack

import psutil
import pytest

from tests.helpers import dorabench, eventually, stored
from tests.jobs.helpers import SMALL_GRID, has_ended, runs_started_by

LOOPBACK = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]


@pytest.fixture
def start():
    with ExitStack() as stack:

        def started(*arguments, **options):
            process = stack.enter_context(
                subprocess.Popen([sys.executable, "-m", *map(str, arguments)], **options)
            )
            stack.callback(process.kill)
            return process

        yield started


def test_every_cell_is_stored_once_though_a_worker_is_killed_mid_cell(start, tmp_path):
    announcement = tmp_path / "scheduler.json"
    start("dask", "scheduler", *LOOPBACK, "--port", 0, "--scheduler-file", announcement)
    eventually(lambda: announcement.exists() and announcement.read_text().endswith("}"))
    address = json.loads(announcement.read_text())["address"]
    # Each worker has a disk of its own, as on another machine.
    disks = [tmp_path / name for name in ("one", "two")]
    workers = []
    for disk, nanny in zip(disks, ("--no-nanny", "--nanny"), strict=True):
        disk.mkdir()
        environment = os.environ | {"DORABENCH_DATA": str(disk), "DORABENCH_LOCKS": str(disk)}
        workers.append(start("dask", "worker", address, *LOOPBACK, nanny, "--nthreads", 4, env=environment))

    file = tmp_path / "team.toml"
    file.write_text(SMALL_GRID + '[[grid]]\nrank = [2, 3, 4]\ngpu = "cpu"\n[[grid]]\ngpu = "VR200"')
    flags = ["--scheduler", address, "--wait", 20, "--format", "json"]
    caller = start("perf", "sweep", file, *flags, stdout=subprocess.PIPE)
    (interrupted,) = eventually(lambda: runs_started_by(workers[0].pid))
    workers[0].kill()
    eventually(lambda: has_ended(interrupted))

    def survivor_runs_one_at_most_until_the_end():
        assert len(runs_started_by(workers[1].pid)) <= 1
        return caller.poll() is not None

    eventually(survivor_runs_one_at_most_until_the_end, 600)
    *served, unserved = json.loads(caller.stdout.read())
    assert [line["outcome"] for line in served] == ["stored"] * 3 and caller.returncode == 1
    assert "No worker offered VR200" in unserved["message"]
    sql = """SELECT rank, count(*) AS n, count(DISTINCT run_id) AS runs FROM stored
             WHERE tags['sweep'] = 'team' GROUP BY 1 ORDER BY 1"""
    assert stored(sql) == [{"rank": rank, "n": 2, "runs": 1} for rank in (2, 3, 4)]
    # The survivor has a nanny, which limits its children to one thread.
    threads = stored("SELECT DISTINCT threads FROM results WHERE tags['sweep'] = 'team'")
    assert [row["threads"] > 1 for row in threads] == [psutil.cpu_count(logical=False) > 1]
    assert not any(list(disk.glob("*.parquet")) for disk in disks)


def test_without_dask_the_extra_is_named():
    result = dorabench("sweep", "laptop", "--scheduler", "tcp://127.0.0.1:1", without=["distributed"])
    assert result.returncode == 2 and "pip install distributed" in result.stderr
