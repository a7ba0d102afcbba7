"""From what the user asked for to a complete plan: flags over preset over the machine's defaults."""

import shlex
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any

from perf import catalog
from perf.errors import InputError
from perf.workload import numbers
from perf.workload.implementations import DORA, IMPLEMENTATIONS, LINEUPS, RUNNABLE, distinct, runnable_list
from perf.workload.models import linear_features
from perf.workload.presets import PRESETS, preset_settings
from perf.workload.setting import Setting, declared_in, flag, flags_of
from perf.workload.settings import (
    ADAMW_BF16,
    FUSED_LOSS,
    SAME_AS_BASE,
    SINGLE_LAYER,
    UNQUANTIZED,
    WORKLOAD_SETTINGS,
    Workload,
)

LARGE_GPU_MIB = 15_000
MAX_TOKENS = 2**24
MOST_REPEATS_UNTIL = 50
# What `run` measures when it is told nothing about the job. The loss is cut with the layers.
SMALL_SFT = {"preset": "sft", "model": "SmolLM2-135M", "layers": 1, "loss_tokens": 6}
SMALL_SFT_ON_A_GPU = {"preset": "sft", "model": "Llama-3.1-8B", "layers": 4, "loss_tokens": 24}


def _share(text: str) -> str:
    percent = numbers.real(text.strip().removesuffix("%"))
    if not text.strip().endswith("%") or not 0 < percent <= 100:
        raise InputError(f"--until takes a percentage such as 3%, not {text!r}.")
    return f"{percent:g}%"


class RunOptions:
    """The flags of `run` that are not part of the workload."""

    preset: Annotated[
        str,
        Setting(
            "Preset",
            " ".join(f"{name}: {preset.meaning}." for name, preset in PRESETS.items()),
            choices=tuple(PRESETS),
            prominent=True,
        ),
    ]
    method: Annotated[
        str,
        Setting(
            "Method",
            "dora or lora: what you train. It picks the contenders and the baseline.",
            choices=tuple(LINEUPS),
            prominent=True,
        ),
    ]
    impl: Annotated[
        str,
        Setting(
            "Implementations",
            f"Comma-separated, of {', '.join(RUNNABLE)}.",
            choices=RUNNABLE,
            several=True,
            parse=runnable_list,
            prominent=True,
        ),
    ]
    backend: Annotated[
        str,
        Setting(
            "Back end",
            "auto, or torch to keep fused DoRA on plain PyTorch.",
            default="auto",
            choices=("auto", "torch"),
        ),
    ]
    repeats: Annotated[
        int,
        Setting(
            "Repeats",
            "Timed samples of each implementation. More give a narrower interval.",
            default=5,
            gpu_default=10,
            maximum=10_000,
            prominent=True,
        ),
    ]
    until: Annotated[
        str | None,
        Setting(
            "Until",
            "Add rounds until every speedup is known to within this, such as 3%, or until --repeats, which "
            f"is then {MOST_REPEATS_UNTIL} by default.",
            parse=_share,
        ),
    ]


SETTINGS = WORKLOAD_SETTINGS | declared_in(RunOptions)


@dataclass(frozen=True)
class Device:
    name: str  # as torch spells it: cpu, cuda:0
    gpu: str  # as results name it: CPU (AMD EPYC), H100
    memory_mib: int
    precision: str  # the default: the narrowest that it computes natively
    uuid: str | None = None  # a GPU's; under Slurm every job calls its own card cuda:0

    @property
    def lock_name(self) -> str:
        return self.uuid or self.name


ANY_GPU = Device("cuda", "a GPU", LARGE_GPU_MIB, "bf16")


def gpu_device(name: str) -> Device:
    """A GPU on whichever machine has it. If the catalog lacks it, only that machine can refuse a run."""
    if not (known := catalog.gpus().get(catalog.gpu_name(name))):
        return Device("cuda", name, sys.maxsize, "bf16")
    return Device("cuda", known.name, known.memory_mib, known.half_precision)


class Request(dict[str, Any]):
    """The flags of `run` that were given, each checked by itself."""

    def __init__(self, **flags: Any) -> None:
        given = {name: value for name, value in flags.items() if value is not None}
        super().__init__({name: SETTINGS[name].checked(value) for name, value in given.items()})
        if (tokens := self.get("seq_len", 1) * self.get("batch", 1) * self.get("grad_accum", 1)) > MAX_TOKENS:
            raise InputError(
                f"--seq-len × --batch × --grad-accum must be at most {MAX_TOKENS:,} tokens, not {tokens:,}."
            )


@dataclass(frozen=True)
class Plan:
    workload: Workload
    implementations: tuple[str, ...]
    backend: str
    repeats: int
    device: Device
    given: frozenset[str] = frozenset()  # the flags that the user chose
    notes: tuple[str, ...] = ()  # what the user should know before it starts
    until: str | None = None

    def flags(self) -> dict[str, Any]:
        options = {"impl": ",".join(self.implementations), "backend": self.backend, "repeats": self.repeats}
        return self.workload.flags() | options | {"until": self.until}

    def arguments(self) -> list[str]:
        """Every setting spelled out, so that they mean the same on another machine."""
        # These defaults are the same everywhere, and a model's own quantization may replace one.
        unsaid = {name: s.default for name, s in SETTINGS.items() if s.added_later or name == "backend"}
        flags = {name: value for name, value in self.flags().items() if value != unsaid.get(name)}
        return flags_of(flags | {"device": self.device.name})

    def command(self) -> str:
        return shlex.join(["dorabench", "run", *self.arguments()])


def plan_for(given: Mapping[str, Any], device: Device) -> Plan:
    """`given` is a `Request`."""
    is_bare = not given.keys() & {"preset", *WORKLOAD_SETTINGS}
    chosen = (
        given
        if "model" in given
        else {**(_small_sft(device) if is_bare else _default_model(device)), **given}
    )
    phase = chosen.get("phase", "gradient")
    single_layer = linear_features(chosen["model"]) is not None
    lacks_bf16 = device.precision == "fp16"
    preset = preset_settings(chosen["preset"], phase, single_layer, lacks_bf16) if "preset" in chosen else {}
    values = {**_defaults(device, phase, single_layer), **preset, **chosen}
    if "until" in given:
        values["repeats"] = given.get("repeats", MOST_REPEATS_UNTIL)

    for name, workload_kind in inapplicable(chosen).items():
        if given.get(name) and given[name] != SETTINGS[name].unused_value():
            raise InputError(f"{flag(name)} does not apply to {workload_kind}.")
        values[name] = SETTINGS[name].unused_value()
    if not single_layer:
        if given.get("loss_tokens", 0) > values["seq_len"]:
            raise InputError(f"--loss-tokens {given['loss_tokens']} exceeds --seq-len {values['seq_len']}.")
        values["loss_tokens"] = min(values["loss_tokens"], values["seq_len"])
    if values["optimizer"] == ADAMW_BF16:
        if "fp32" in (values["precision"], given.get("adapter_precision")):
            raise InputError(f"--optimizer {ADAMW_BF16} needs half precision, for the adapters too.")
        values["adapter_precision"] = given.get("adapter_precision", SAME_AS_BASE)
    if values["liger"] and phase != "inference":
        if given.get("loss", FUSED_LOSS) != FUSED_LOSS:
            raise InputError(f"--liger brings its own loss, which is {FUSED_LOSS}, not {given['loss']}.")
        values["loss"] = FUSED_LOSS
    if values["precision"] == "fp32":  # nothing is cast either way, so it is one workload
        values |= {"autocast": True, "upcast": False}
    if values["upcast"] and not values["autocast"]:
        raise InputError("--upcast needs autocast. Without it the job is in fp32: give --precision fp32.")
    if values["upcast"] and values["quantization"] == UNQUANTIZED:  # the base's precision is then fp32
        values["adapter_precision"] = "fp32"
    if values["adapter_precision"] == SAME_AS_BASE:
        values["adapter_precision"] = values["precision"]
    if values["adapter_precision"] not in ("fp32", values["precision"]):
        raise InputError(f"--adapter-precision must be fp32 or the base's precision, {values['precision']}.")

    workload = Workload(**{setting.column: values[name] for name, setting in WORKLOAD_SETTINGS.items()})
    implementations = tuple(values["impl"].split(","))
    if "impl" not in given:
        implementations = _usual_implementations(implementations, given.get("method", DORA), workload)
    require_runnable(implementations, workload)
    return Plan(
        workload,
        implementations,
        values["backend"],
        values["repeats"],
        device,
        frozenset(given),
        until=values["until"],
    )


def _usual_implementations(for_dora: Sequence[str], method: str, workload: Workload) -> tuple[str, ...]:
    """Another method has its own in their places. Of ours, those that run the same code here run once."""
    places = dict(zip(LINEUPS[DORA], LINEUPS[method], strict=True))
    names = [places.get(name, name) for name in for_dora]
    names = [name for name in names if method in (DORA, IMPLEMENTATIONS[name].method)]
    return tuple(distinct(names, workload, [name for name in names if not IMPLEMENTATIONS[name].own_backend]))


def inapplicable(flags: Mapping[str, Any]) -> dict[str, str]:
    """The settings that have no meaning beside these flags, each with the reason."""
    kinds = [f"the {flags.get('phase', 'gradient')} phase"]
    kinds += [SINGLE_LAYER] if linear_features(flags.get("model", "")) else []
    return {name: kind for name, setting in SETTINGS.items() for kind in kinds if kind in setting.not_for}


def with_loss_in_the_sequence(flags: Mapping[str, Any]) -> dict[str, Any]:
    """For flags whose length was shortened after their loss tokens were chosen."""
    if "seq_len" in flags and flags.get("loss_tokens", 0) > flags["seq_len"]:
        return {**flags, "loss_tokens": flags["seq_len"]}
    return dict(flags)


def require_runnable(implementations: tuple[str, ...], workload: Workload) -> None:
    for name in implementations:
        if workload.phase not in (phases := IMPLEMENTATIONS[name].phases):
            raise InputError(f"{name} needs --phase {' or '.join(phases)}.")
    for name in (name for name in implementations if IMPLEMENTATIONS[name].is_bare_products):
        if workload.dropout or workload.quantization != UNQUANTIZED:
            raise InputError(f"{name} has no dropout and no quantization. Leave out {name}, or those.")
        if workload.upcast or not workload.autocast:
            raise InputError(
                f"{name} multiplies in half precision. Leave it out, or --upcast and --no-autocast."
            )


def _small_sft(device: Device) -> dict[str, Any]:
    if device.name == "cpu":
        return SMALL_SFT | {"precision": device.precision}
    return (
        SMALL_SFT_ON_A_GPU
        if device.memory_mib >= LARGE_GPU_MIB
        else SMALL_SFT_ON_A_GPU | {"model": "Llama-3.2-1B"}
    )


def _default_model(device: Device) -> dict[str, Any]:
    if device.name != "cpu" and device.memory_mib >= LARGE_GPU_MIB:
        return {"model": "Qwen3-VL-8B", "layers": 4}
    # All 30 layers would take two CPU cores minutes.
    return {"model": "SmolLM2-135M", **({"layers": 4} if device.name == "cpu" else {})}


def _defaults(device: Device, phase: str, single_layer: bool) -> dict[str, Any]:
    values = {name: setting.default for name, setting in SETTINGS.items()}
    if device.name != "cpu":
        values |= {name: setting.gpu_default for name, setting in SETTINGS.items() if setting.gpu_default}
    if single_layer:
        values["checkpointing"] = False
    if single_layer or phase == "inference":
        values["grad_accum"] = 1
    usual = [name for name, entry in IMPLEMENTATIONS.items() if entry.by_default and phase in entry.phases]
    return values | {"precision": device.precision, "impl": ",".join(usual)}
