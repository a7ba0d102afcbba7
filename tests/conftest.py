import os
from pathlib import Path

import pytest
import torch
from hypothesis import settings

# No test asks the hub, or finds a model that its developer has downloaded.
os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_CACHE=str(Path(__file__).with_name("no models")))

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
def bitsandbytes(monkeypatch):
    """On a CPU it would compile its operators anew for every shape, here and in child processes."""
    monkeypatch.setenv("TORCH_COMPILE_DISABLE", "1")
    with torch.compiler.set_stance("force_eager"):
        yield pytest.importorskip("bitsandbytes")


@pytest.fixture
def server(data_dir):
    # Here, because the library's tests also run where only a training stack is installed.
    from perf.jobs import queue
    from tests.server import Server

    started = Server()
    started.start()
    yield started
    started.stop()
    for job in queue.jobs():
        queue.cancel(job)
