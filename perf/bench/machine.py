"""The devices of this machine, and the environment that a result records."""

from typing import Any

import torch

from perf import catalog
from perf.bench import hardware
from perf.cpu import cpu_emulates
from perf.environment import describe, device_name
from perf.errors import unknown_name
from perf.host import host_bytes
from perf.workload.request import Device


def devices() -> list[Device]:
    """The default comes first."""
    found = []
    for index in range(torch.cuda.device_count()):
        card = torch.cuda.get_device_properties(index)
        precision = hardware.half_precision(card.major)
        gpu = catalog.gpu_name(card.name)
        found.append(Device(f"cuda:{index}", gpu, card.total_memory >> 20, precision, str(card.uuid)))
    precision = "fp32" if cpu_emulates(torch.bfloat16) else "bf16"
    return [
        *found,
        Device("cpu", catalog.cpu_name(device_name(torch.device("cpu"))), host_bytes() >> 20, precision),
    ]


def find_device(name: str | None) -> Device:
    found = {device.name: device for device in devices()}
    wanted = {None: next(iter(found)), "cuda": "cuda:0"}.get(name, name)
    if wanted not in found:
        raise unknown_name("device", str(name), found, "Only devices that PyTorch can use here are listed.")
    return found[wanted]


def environment(device: Device) -> dict[str, Any]:
    driver = None if device.name == "cpu" else hardware.nvidia_driver()
    return {"gpu": device.gpu, "driver": driver, **describe(torch.device(device.name))}
