"""What can be learnt of this machine without PyTorch, which takes seconds to load."""

import os
import runpy
from importlib.util import find_spec
from pathlib import Path

from perf import catalog
from perf.host import host_bytes
from perf.workload.request import Device

CPU_FEATURES = Path("/proc/cpuinfo")


def likely_device(name: str | None) -> Device | None:
    """The device that PyTorch will take for `name`, or a larger one. None where that cannot be told."""
    built_for = _torch_build()
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if name != "cpu" and built_for.get("hip") and not hidden:
        return None
    cards = _nvidia_cards() if name != "cpu" and built_for.get("cuda") and not hidden else []
    if cards or name not in (None, "cpu"):
        return max(cards, key=lambda card: card.memory_mib, default=None)
    native = not CPU_FEATURES.exists() or "bf16" in CPU_FEATURES.read_text()
    return Device("cpu", "this machine", host_bytes() >> 20, "bf16" if native else "fp32")


def _torch_build() -> dict[str, object]:
    spec = find_spec("torch")
    return runpy.run_path(str(Path(spec.origin).with_name("version.py"))) if spec and spec.origin else {}


def _nvidia_cards() -> list[Device]:
    import pynvml

    try:
        pynvml.nvmlInit()
        return [
            Device(
                "cuda",
                catalog.gpu_name(pynvml.nvmlDeviceGetName(card)),
                pynvml.nvmlDeviceGetMemoryInfo(card).total >> 20,
                half_precision(pynvml.nvmlDeviceGetCudaComputeCapability(card)[0]),
            )
            for card in map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
        ]
    except pynvml.NVMLError:
        return []


def half_precision(compute_capability: int) -> str:
    return "bf16" if compute_capability >= 8 else "fp16"


def nvidia_driver() -> str | None:
    import pynvml

    try:
        pynvml.nvmlInit()
        return str(pynvml.nvmlSystemGetDriverVersion())
    except pynvml.NVMLError:
        return None
