"""`dorabench.json`: a list of runs, each with its settings and times.

The Trainer may push it to the hub, so it holds no training text, no path and nothing of the host's name.
"""

import json
import re
import warnings
from datetime import UTC, datetime
from pathlib import Path, PureWindowsPath
from typing import Any

import torch
from torch import nn

from perf import environment
from perf.dora.report import adapted_layers
from perf.record_format import RECORD_NAME, VERSION, VERSION_KEY, new_run_id

PRECISIONS = {torch.float32: "fp32", torch.bfloat16: "bf16", torch.float16: "fp16"}


def new_run(kind: str, model: Any, args: Any, steps: int) -> dict[str, Any]:
    started = datetime.now(UTC).replace(tzinfo=None)
    return {
        "kind": kind,
        "run_id": new_run_id(started),
        "started": started.isoformat(),
        "device": args.device.type,
        "environment": environment.describe(args.device),
        "job": _job(model, args) | {"steps": steps},
        # Only numbers and the architecture's name, from which its shape is known.
        "config": _numbers(model.config.to_dict())
        if hasattr(getattr(model, "config", None), "to_dict")
        else {},
    }


def _numbers(config: Any) -> dict[str, Any]:
    return {
        key: _numbers(value) if key == "text_config" else value
        for key, value in config.items()
        if isinstance(value, int) or (key in ("model_type", "layer_types", "text_config") and value)
    }


def _job(model: Any, args: Any) -> dict[str, Any]:
    layers = adapted_layers(model)
    active = [(layer, name) for layer in layers.values() for name in layer.active_adapters if name in layer.r]
    trained = next((weight for weight in model.parameters() if weight.requires_grad), None)
    computed = (getattr(layer.get_base_layer(), "compute_dtype", None) for layer in layers.values())
    floats = (weight.dtype for weight in model.parameters() if weight.dtype in PRECISIONS)
    loaded = next(floats, torch.float64)
    stored = PRECISIONS.get(next(filter(None, computed), None) or loaded)
    autocast = "bf16" if args.bf16 else "fp16" if args.fp16 else None
    stacks = [
        len(each) for each in model.modules() if isinstance(each, nn.ModuleList) and adapted_layers(each)
    ]
    liger = bool(args.use_liger_kernel)
    return {
        "model": _without_path(str(getattr(model, "name_or_path", "") or type(model).__name__)),
        "depth": stacks[0] if len(stacks) == 1 else None,
        "precision": autocast or stored,
        "autocast": bool(autocast) or stored == "fp32",
        "upcast": bool(autocast) and loaded is torch.float32,
        "adapter_precision": None if trained is None else PRECISIONS.get(trained.dtype),
        "quantization": _quantization(model),
        "is_dora": any(name in layer.lora_magnitude_vector for layer, name in active),
        "rank": max((layer.r[name] for layer, name in active), default=None),
        "dropout": max((getattr(layer.lora_dropout[name], "p", 0.0) for layer, name in active), default=0.0),
        "target_modules": sorted({name.rpartition(".")[2] for name in layers}),
        "checkpointing": any(getattr(module, "gradient_checkpointing", False) for module in model.modules()),
        "loss": "fused" if liger else "chunked" if _has_chunked_loss(model, args) else "plain",
        "liger": liger,
        "grad_accum": args.gradient_accumulation_steps,
        "optim": getattr(args.optim, "value", args.optim),
        "sharding": "fsdp" if args.fsdp else "deepspeed" if args.deepspeed else None,
        "num_gpus": args.world_size * max(1, args.n_gpu),
    }


def _without_path(name: str) -> str:
    """A model's id on the hub, or the name of its folder."""
    if cached := re.search(r"models--(.+?)--(.+?)[/\\]snapshots", name):
        return "/".join(cached.groups())
    if Path(name).is_dir():
        return Path(name).resolve().name
    return name if re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name) else PureWindowsPath(name).name


def _quantization(model: Any) -> str:
    if kind := next(
        (weight.quant_type for weight in model.parameters() if hasattr(weight, "quant_type")), None
    ):
        return str(kind)
    method = getattr(model, "quantization_method", "none")
    return "int8" if getattr(model, "is_loaded_in_8bit", False) else str(getattr(method, "value", method))


def _has_chunked_loss(model: Any, args: Any) -> bool:
    """TRL names it in its config, or since 1.20 puts a forward of its own on the model."""
    forwards = (vars(module).get("forward") for module in model.modules())
    return "chunked" in str(getattr(args, "loss_type", "")) or any(
        "fused_lm_head" in getattr(getattr(each, "__code__", None), "co_varnames", ()) for each in forwards
    )


def save(folder: str, run: dict[str, Any]) -> Path | None:
    """Beside the runs that the file holds. Training matters more than its record, so a failure only warns."""
    path = Path(folder, RECORD_NAME)
    try:
        record: Any = json.loads(path.read_bytes()) if path.exists() else {VERSION_KEY: VERSION, "runs": []}
        if record[VERSION_KEY] != VERSION:
            raise ValueError(f"it has format version {record[VERSION_KEY]}")
        record["runs"] = [*(other for other in record["runs"] if other["run_id"] != run["run_id"]), run]
        for each in record["runs"]:  # an earlier release's too
            each["environment"].pop("machine_id", None)
            each["job"]["model"] = _without_path(each["job"]["model"])
        path.parent.mkdir(parents=True, exist_ok=True)
        # The Trainer pushes its folder to the hub in the background, but for names that begin so.
        partial = path.with_name(f"_{RECORD_NAME}.partial")
        partial.write_text(json.dumps(record), encoding="utf-8")
        return partial.replace(path)
    except (OSError, ValueError, KeyError, TypeError) as error:
        warnings.warn(f"{path} is left as it is, and this run is not recorded: {error!r}", stacklevel=2)
        return None
