import pytest
import torch
from hypothesis import settings

from perf.jobs import queue
from tests.server import Server

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def data_dir(tmp_path, monkeypatch):
    """Every test has its own store and locks, and so do the processes that it starts."""
    folder = tmp_path / "results"
    monkeypatch.setenv("DORABENCH_DATA", str(folder))
    monkeypatch.setenv("DORABENCH_LOCKS", str(tmp_path))
    return folder


@pytest.fixture
def server(data_dir):
    started = Server()
    started.start()
    yield started
    started.stop()
    for job in queue.jobs():
        queue.cancel(job)
