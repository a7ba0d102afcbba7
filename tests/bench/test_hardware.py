import sys
from types import SimpleNamespace

import pytest

from perf.bench import hardware, machine
from tests.dora.helpers import DEVICES


@pytest.mark.parametrize("name", DEVICES)
def test_the_device_is_foreseen_without_torch(name):
    likely, real = hardware.likely_device(name), machine.find_device(name)
    assert likely.memory_mib >= real.memory_mib and likely.precision == real.precision


@pytest.mark.parametrize(
    ("build", "visible", "asked", "expected"),
    [
        ({"cuda": "13.0"}, "0", None, "RTX 4090"),
        ({"cuda": "13.0"}, "0", "cpu", "this machine"),
        ({"cuda": "13.0"}, "", None, "this machine"),
        ({"cuda": None}, "0", None, "this machine"),
        ({"cuda": None}, "0", "cuda", None),
        ({"hip": "7.0"}, "0", None, None),
    ],
)
def test_of_several_cards_the_largest_stands_in(build, visible, asked, expected, monkeypatch):
    cards = [("Tesla T4", 15, 7), ("NVIDIA GeForce RTX 4090", 24, 8)]
    nvml = SimpleNamespace(
        nvmlInit=lambda: None,
        nvmlDeviceGetCount=cards.__len__,
        nvmlDeviceGetHandleByIndex=cards.__getitem__,
        nvmlDeviceGetName=lambda card: card[0],
        nvmlDeviceGetMemoryInfo=lambda card: SimpleNamespace(total=card[1] << 30),
        nvmlDeviceGetCudaComputeCapability=lambda card: (card[2], 5),
    )
    monkeypatch.setitem(sys.modules, "pynvml", nvml)
    monkeypatch.setattr(hardware, "_torch_build", lambda: build)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert getattr(hardware.likely_device(asked), "gpu", None) == expected
