import errno
import json
import os
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from perf.errors import InputError
from perf.jobs import queue, worker
from perf.jobs.queue import RECORD
from perf.workload.request import Device, Request, plan_for
from tests.helpers import eventually
from tests.jobs.helpers import runs_started_by

CPU = Device("cpu", "CPU (Test)", 16_000, "fp32")
ENDLESS = {"repeats": 10_000, "grad_accum": 4096}


def submit(**flags):
    small = {"model": "linear-32x32", "rank": 4, "seq_len": 8, "repeats": 2, "impl": "peft,fused"}
    return queue.submit(plan_for(Request(**small | flags), CPU), "A run")


def wait_for(job, *states):
    deadline = time.monotonic() + 180
    while job.state() not in states:
        assert time.monotonic() < deadline, f"still {job.state()}:\n{job.log()}"
        time.sleep(0.1)
    return job.state()


@pytest.fixture(autouse=True)
def no_job_outlives_its_test(data_dir):
    yield
    for job in queue.jobs():
        queue.cancel(job)


def test_jobs_take_turns_and_a_cancelled_one_stores_nothing(data_dir):
    first, second, third = submit(**ENDLESS), submit(rank=2), submit(rank=3)
    wait_for(first, "running")
    time.sleep(1)
    assert [job.state() for job in queue.jobs()] == ["queued", "queued", "running"]

    queue.cancel(second)
    assert (second.state(), third.state()) == ("cancelled", "queued")
    queue.cancel(first)
    assert first.state() == "cancelled"
    assert wait_for(third, "finished", "failed") == "finished", third.log()
    assert [path.stem for path in data_dir.glob("*.parquet")] == [third.rows()[0]["run_id"]]
    assert "Round 2 of 2" in third.log() and third.error() is None


def test_the_same_plan_is_queued_once():
    with ThreadPoolExecutor(4) as pool:
        ids = set(pool.map(lambda _: submit(**ENDLESS).id, range(4)))
    assert len(ids) == len(queue.jobs()) == 1


def test_a_killed_job_has_failed_and_frees_its_device():
    killed, following = submit(**ENDLESS), submit(rank=2, **ENDLESS)
    killed.process().kill()
    assert wait_for(killed, "failed", "cancelled", "finished") == "failed"
    assert wait_for(following, "running", "failed") == "running"


def test_a_reused_pid_is_not_taken_for_the_job():
    job = submit()
    queue.cancel(job)
    record = job.folder / RECORD
    record.write_text(json.dumps({**json.loads(record.read_text()), "pid": os.getppid()}))
    assert queue.active_jobs() == []


def test_a_refusal_is_reported_in_its_own_words():
    job = submit(model="linear-4000000x4000000")
    assert wait_for(job, "finished", "failed") == "failed"
    assert "cannot fit" in job.error() and "Try: dorabench run" in job.error()


def test_devices_are_detected_from_any_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cpu = worker.devices.__wrapped__()[-1]
    assert cpu.name == "cpu" and cpu.gpu.startswith("CPU (") and cpu.memory_mib > 0


def test_a_full_queue_refuses(monkeypatch):
    monkeypatch.setattr(queue, "MAX_ACTIVE_JOBS", 1)
    first = submit(**ENDLESS)
    assert submit(**ENDLESS) == first
    with pytest.raises(InputError, match="queue is full"):
        submit(rank=2)


def test_a_job_whose_record_cannot_be_written_does_not_run_unseen(monkeypatch):
    def full_disk(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "write_text", full_disk)
    with pytest.raises(InputError, match="No space left"):
        submit(**ENDLESS)
    assert queue.jobs() == []
    eventually(lambda: not runs_started_by(os.getpid()))


def test_a_record_of_the_first_release_still_opens():
    job = submit()
    queue.cancel(job)
    record = {"pid": job.pid, "title": "A run", "device": "cpu", "arguments": ["--rank", "4"]}
    (job.folder / RECORD).write_text(json.dumps(record))
    assert [(job.title, job.state()) for job in queue.jobs()] == [("A run", "cancelled")]
