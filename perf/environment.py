"""The hardware and the versions that a result records."""

import hashlib
import platform
from importlib import metadata
from typing import Any

import torch

from perf import __version__
from perf.host import host_bytes


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    if device.type != "cpu":
        return device.type.upper()
    capabilities: dict[str, Any] = getattr(torch.cpu, "get_capabilities", dict)()  # older releases lack it
    return str(capabilities.get("cpu_name") or platform.machine())


def describe(device: torch.device) -> dict[str, Any]:
    identity = f"{platform.node()} {device_name(torch.device('cpu'))} {host_bytes() >> 30}"
    return {
        "machine_id": hashlib.sha256(identity.encode()).hexdigest()[:12],
        "device_name": device_name(device),
        "threads": torch.get_num_threads(),
        "python_version": platform.python_version(),
        **{
            f"{package}_version": _version(package) for package in ("torch", "triton", "peft", "transformers")
        },
        "dorabench_version": __version__,
    }


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None
