"""From what the user asked for to a complete plan: flags over preset over the machine's defaults."""

import os
import re
import shlex
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from difflib import get_close_matches
from typing import Any

from perf import catalog
from perf.bench.workload import (
    IMPLEMENTATIONS,
    OPTIMIZERS,
    PHASES,
    PRECISIONS,
    PUBLISHED_IMPLEMENTATIONS,
    Workload,
    linear_features,
)
from perf.errors import InputError, unknown_name

PRESETS = ("paper",)
BACKENDS = ("auto", "torch")
CHOICES = {
    "precision": PRECISIONS,
    "adapter_precision": PRECISIONS,
    "phase": PHASES,
    "optimizer": OPTIMIZERS,
    "preset": PRESETS,
    "backend": BACKENDS,
}
COUNTS = ("layers", "rank", "seq_len", "batch", "grad_accum", "loss_tokens", "repeats")
MODEL_HINT = "A model is a catalog name, linear-<in>x<out>, a Hugging Face id or a folder."
HUB_ID = r"(\w[\w.-]{0,95}/)?\w[\w.-]{0,95}"

LARGE_GPU_MIB = 15_000
# Far beyond any real workload: they catch a slipped digit before it holds a device for days.
LIMITS = {"rank": 8192, "seq_len": 2**20, "batch": 2**16, "grad_accum": 2**12, "repeats": 10_000}
MOST_TOKENS = 2**24


@dataclass(frozen=True)
class Device:
    name: str  # as torch spells it: cpu, cuda:0
    gpu: str  # as results name it: CPU (AMD EPYC), H100
    memory_mib: int
    precision: str  # the default: the narrowest that it computes natively
    uuid: str | None = None  # a GPU's; under Slurm every job calls its own card cuda:0


@dataclass(frozen=True)
class Request:
    """The flags of `run`. None leaves the choice to the preset or the machine."""

    model: str | None = None
    layers: int | None = None
    rank: int | None = None
    seq_len: int | None = None
    batch: int | None = None
    grad_accum: int | None = None
    loss_tokens: int | None = None
    precision: str | None = None
    adapter_precision: str | None = None
    dropout: float | None = None
    checkpointing: bool | None = None
    phase: str | None = None
    optimizer: str | None = None
    preset: str | None = None
    impl: str | None = None
    backend: str | None = None
    repeats: int | None = None

    def __post_init__(self) -> None:
        for name, value in self.given().items():
            if name in CHOICES and value not in CHOICES[name]:
                raise unknown_name(name.replace("_", " "), value, CHOICES[name])
            if name in COUNTS and value < 1:
                raise InputError(f"{_flag(name)} must be at least 1, not {value}.")
            if name in LIMITS and value > LIMITS[name]:
                raise InputError(f"{_flag(name)} must be at most {LIMITS[name]:,}, not {value:,}.")
        if (tokens := (self.seq_len or 1) * (self.batch or 1) * (self.grad_accum or 1)) > MOST_TOKENS:
            raise InputError(
                f"--seq-len × --batch × --grad-accum must be at most {MOST_TOKENS:,} tokens, not {tokens:,}."
            )
        if self.dropout is not None and not 0 <= self.dropout < 1:
            raise InputError(f"--dropout must be at least 0 and below 1, not {self.dropout}.")
        if self.model is not None:
            object.__setattr__(self, "model", _model_name(self.model))
        if self.impl is not None:
            object.__setattr__(self, "impl", ",".join(_implementations(self.impl, self.phase)))

    def given(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if value is not None}


@dataclass(frozen=True)
class Plan:
    workload: Workload
    implementations: tuple[str, ...]
    backend: str
    repeats: int
    device: Device

    def arguments(self) -> list[str]:
        """Every setting spelled out, so that they mean the same on another machine."""
        values = {
            **asdict(self.workload),
            "impl": ",".join(self.implementations),
            "backend": None if self.backend == "auto" else self.backend,
            "repeats": self.repeats,
            "device": self.device.name,
        }
        return flags_of(values)

    def command(self) -> str:
        return shlex.join(["dorabench", "run", *self.arguments()])


def flags_of(values: Mapping[str, Any]) -> list[str]:
    words = []
    for name, value in values.items():
        if isinstance(value, bool):
            words.append(_flag(name if value else f"no_{name}"))
        elif value is not None:
            words += [_flag(name), str(value)]
    return words


def plan_for(request: Request, device: Device) -> Plan:
    given = request.given()
    chosen = {**_default_model(device), **given} if request.model is None else given
    phase = chosen.get("phase", "gradient")
    linear = linear_features(chosen["model"]) is not None
    preset = _paper_protocol(phase, linear, given) if request.preset else {}
    values = {**_defaults(device, phase, linear), **preset, **chosen}

    inapplicable = {
        **({"layers": "a single layer", "loss_tokens": "a single layer"} if linear else {}),
        **({"optimizer": f"the {phase} phase"} if phase != "step" else {}),
        **({"checkpointing": "inference", "dropout": "inference"} if phase == "inference" else {}),
    }
    for name, subject in inapplicable.items():
        if given.get(name):
            raise InputError(f"{_flag(name)} does not apply to {subject}.")
        values[name] = {"checkpointing": False, "dropout": 0.0}.get(name)
    if not linear:
        if given.get("loss_tokens", 0) > values["seq_len"]:
            raise InputError(f"--loss-tokens {given['loss_tokens']} exceeds --seq-len {values['seq_len']}.")
        values["loss_tokens"] = min(values["loss_tokens"], values["seq_len"])
    if values["dropout"] and "matmuls" in values["impl"]:
        raise InputError("matmuls has no dropout. Leave out one of the two.")
    if values["adapter_precision"] not in ("fp32", values["precision"]):
        raise InputError(f"--adapter-precision must be fp32 or the base's precision, {values['precision']}.")

    workload = Workload(**{field.name: values.get(field.name) for field in fields(Workload)})  # type: ignore[arg-type]
    return Plan(workload, tuple(values["impl"].split(",")), values["backend"], values["repeats"], device)


def _default_model(device: Device) -> dict[str, Any]:
    if device.name != "cpu" and device.memory_mib >= LARGE_GPU_MIB:
        return {"model": "Qwen3-VL-8B", "layers": 4}
    # All 30 layers would take two CPU cores minutes.
    return {"model": "SmolLM2-135M", **({"layers": 4} if device.name == "cpu" else {})}


def _defaults(device: Device, phase: str, linear: bool) -> dict[str, Any]:
    if device.name == "cpu":
        sizes = {"rank": 64, "seq_len": 128, "grad_accum": 2, "loss_tokens": 64, "repeats": 5}
    else:
        sizes = {"rank": 384, "seq_len": 2048, "grad_accum": 4, "loss_tokens": 1024, "repeats": 10}
    if linear or phase == "inference":
        sizes["grad_accum"] = 1
    return {
        **sizes,
        "batch": 1,
        "precision": device.precision,
        "adapter_precision": "fp32",
        "dropout": 0.0,
        "checkpointing": device.name != "cpu" and not linear,
        "phase": phase,
        "optimizer": "adamw",
        "impl": f"peft,{'peft_cached,' if phase == 'inference' else ''}lora,factored,fused,fused_reuse",
        "backend": "auto",
    }


def _paper_protocol(phase: str, linear: bool, given: Mapping[str, Any]) -> dict[str, Any]:
    """The settings of arXiv:2603.22276: its layer benchmark for `step`, else its model benchmark."""
    shared = {"rank": 384, "precision": "bf16", "loss_tokens": 1024, "repeats": 20}
    if phase != "step":
        return {
            **shared,
            "seq_len": 4096,
            "grad_accum": 8 if phase == "gradient" else 1,
            "checkpointing": True,
        }
    return {
        **shared,
        "seq_len": 2048,
        "batch": 4,
        "grad_accum": 1,
        "adapter_precision": given.get("precision", "bf16"),
        "optimizer": "muon+adamw",
        "repeats": 200 if linear else 20,
    }


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _model_name(text: str) -> str:
    """The name as it is stored. What may be a Hugging Face id is left for the hub to judge."""
    name, known = text.strip(), {known.lower(): known for known in catalog.models()}
    if name.lower() in known:
        return known[name.lower()]
    if catalog.model_name(name) in catalog.configs().keys() - known.values():
        raise InputError(f"{name} can be planned for but not run. Choose from {', '.join(known.values())}.")
    if linear_features(name.lower()):
        return name.lower()
    if os.path.isdir(os.path.expanduser(name)):  # noqa: PTH111, PTH112  (pathlib raises on odd names)
        return name.rstrip("/") or name
    misspelt = "/" not in name and (
        name.lower().startswith("linear") or get_close_matches(name.lower(), known)
    )
    if misspelt or not re.fullmatch(HUB_ID, name):
        raise unknown_model(name)
    return name


def unknown_model(name: str, detail: str = "") -> InputError:
    return unknown_name("model", name, [*catalog.models(), "linear-4096x4096"], f"{MODEL_HINT} {detail}")


def _implementations(text: str, phase: str | None) -> list[str]:
    names = list(dict.fromkeys(name.strip() for name in text.split(",") if name.strip()))
    for name in names or [text]:
        if name in PUBLISHED_IMPLEMENTATIONS:
            raise InputError(
                f"{name} exists only in published results. Choose from {', '.join(IMPLEMENTATIONS)}."
            )
        if name not in IMPLEMENTATIONS:
            raise unknown_name("implementation", name, IMPLEMENTATIONS)
    if "peft_cached" in names and phase != "inference":
        raise InputError("peft_cached needs --phase inference: PEFT does not cache while training.")
    return names
