import os
import shutil
import subprocess
import sys
from contextlib import closing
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


@pytest.fixture(autouse=True)
def main_module(monkeypatch):
    """Streamlit's AppTest leaves its script as `__main__`, which a spawned process would then run again."""
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])


@pytest.fixture
def bitsandbytes(monkeypatch):
    """On a CPU it would compile its operators anew for every shape, here and in child processes."""
    monkeypatch.setenv("TORCH_COMPILE_DISABLE", "1")
    with torch.compiler.set_stance("force_eager"):
        yield pytest.importorskip("bitsandbytes")


@pytest.fixture
def skipping_always_pays(monkeypatch):
    """The tests' models are so small that it would not."""
    monkeypatch.setattr("perf.keeping.MIN_SECONDS_SAVED", 0)


@pytest.fixture(scope="session")
def shared_server(tmp_path_factory):
    """It takes longer to start, and to find the devices, than most tests take."""
    # Here, because the library's tests also run where only a training stack is installed.
    from tests.server import Server

    folders = {name: tmp_path_factory.mktemp("server") for name in ("DORABENCH_DATA", "DORABENCH_LOCKS")}
    with Server(environment=folders, stdout=subprocess.DEVNULL) as started:
        yield started


@pytest.fixture
def server(shared_server, data_dir, monkeypatch):
    """The dashboard, on this test's store."""
    from perf.jobs import queue

    store = shared_server.environment["DORABENCH_DATA"]
    data_dir.symlink_to(store)
    monkeypatch.setenv("DORABENCH_LOCKS", str(shared_server.environment["DORABENCH_LOCKS"]))
    yield shared_server
    for job in queue.jobs():
        queue.cancel(job)
    for path in store.iterdir():
        shutil.rmtree(path) if path.is_dir() else path.unlink()


@pytest.fixture
def visitor(server):
    from scripts.visitor import Visitor

    with closing(Visitor(server.url)) as opened:
        yield opened
