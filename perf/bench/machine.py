"""The devices of this machine, and the environment that a result records."""

import hashlib
import platform
import re
from importlib import metadata
from typing import Any

import torch

from perf import __version__, catalog
from perf.bench import hardware
from perf.cpu import cpu_emulates
from perf.errors import unknown_name
from perf.host import host_bytes
from perf.spec.request import Device


def devices() -> list[Device]:
    """The default comes first."""
    found = []
    for index in range(torch.cuda.device_count()):
        card = torch.cuda.get_device_properties(index)
        precision = hardware.half_precision(card.major)
        gpu = catalog.gpu_name(card.name)
        found.append(Device(f"cuda:{index}", gpu, card.total_memory >> 20, precision, str(card.uuid)))
    family = " ".join(
        re.sub(r"\((R|TM)\)|@.*|\b(CPU|Processor|[\d.]+GHz|\d+-Core)\b", " ", _cpu_name()).split()
    )
    precision = "fp32" if cpu_emulates(torch.bfloat16) else "bf16"
    return [*found, Device("cpu", f"CPU ({family})", host_bytes() >> 20, precision)]


def find_device(name: str | None) -> Device:
    found = {device.name: device for device in devices()}
    wanted = {None: next(iter(found)), "cuda": "cuda:0"}.get(name, name)
    if wanted not in found:
        raise unknown_name("device", str(name), found, "Only devices that PyTorch can use here are listed.")
    return found[wanted]


def environment(device: Device) -> dict[str, Any]:
    on_cpu = device.name == "cpu"
    identity = f"{platform.node()} {_cpu_name()} {host_bytes() >> 30}"
    return {
        "gpu": device.gpu,
        "machine_id": hashlib.sha256(identity.encode()).hexdigest()[:12],
        "device_name": _cpu_name() if on_cpu else torch.cuda.get_device_name(device.name),
        "driver": None if on_cpu else hardware.nvidia_driver(),
        "threads": torch.get_num_threads(),
        "python_version": platform.python_version(),
        **{
            f"{package}_version": _version(package) for package in ("torch", "triton", "peft", "transformers")
        },
        "dorabench_version": __version__,
    }


def _cpu_name() -> str:
    return str(torch.cpu.get_capabilities().get("cpu_name") or platform.machine())


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None
