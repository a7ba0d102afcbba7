"""What a run trained: PEFT's adapter_config.json, transformers' config.json, and ms-swift's args.json."""

import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from perf.errors import InputError
from perf.importers import values
from perf.importers.parsed import Record, assumed
from perf.workload.families import LLAMAS_NAMES
from perf.workload.models import own_quantization
from perf.workload.settings import NF4
from perf.workload.shape import ALL_LINEAR, shape_of, shape_text

# Each with a key that marks it. The adapter's counts first, since it names the model as the user did.
FILES = {"adapter_config.json": "peft_type", "args.json": "global_world_size", "config.json": "model_type"}
COUNTS = {"per_device_train_batch_size": "batch", "gradient_accumulation_steps": "grad_accum"}
COUNTS |= {"global_world_size": "num_gpus"}


def kind(document: Any) -> str:
    """The usual name of such a file. Empty for any other."""
    return next((name for name, key in FILES.items() if isinstance(document, dict) and key in document), "")


def describe(config: Mapping[str, Any]) -> Record:
    reader = {"adapter_config.json": _adapter, "args.json": arguments}.get(kind(config), _model)
    return {column: value for column, value in reader(config).items() if value is not None}


def _adapter(config: Mapping[str, Any]) -> Record:
    """The method and the model give way to --set: the DoRA may be fused, and the model a path."""
    method, rank, dropout = str(config["peft_type"]).lower(), config.get("r"), config.get("lora_dropout")
    model = str(config.get("base_model_name_or_path") or "")
    return {
        "rank": rank if isinstance(rank, int) else None,
        "dropout": float(dropout) if isinstance(dropout, int | float) else None,
        "target_modules": targets(config.get("target_modules")),
    } | assumed(
        implementation="peft" if method == "lora" and config.get("use_dora") else method,
        model=values.setting("model", model),
        quantization=NF4 if "bnb-4bit" in model.lower() else None,
    )


def targets(given: Any) -> str | None:
    """None for a regular expression. PEFT saves all-linear as the names that it came to."""
    if not isinstance(given, list):
        return ALL_LINEAR if given == ALL_LINEAR else None
    layers = {str(path).rpartition(".")[2] for path in given}
    if not layers or not all(re.fullmatch(r"\w+", name) for name in layers):
        return None
    return ALL_LINEAR if layers == set(LLAMAS_NAMES) else ",".join(sorted(layers))


def arguments(given: Mapping[str, Any]) -> Record:
    """The Trainer's, to which ms-swift adds its own."""
    record = {column: given[key] for key, column in COUNTS.items() if isinstance(given.get(key), int)}
    record["checkpointing"] = bool(given.get("gradient_checkpointing")) or None
    record["precision"] = next((name for name in ("bf16", "fp16") if given.get(name)), _half_precision(given))
    record["quantization"] = (
        NF4 if given.get("quant_bits") == 4 and given.get("quant_method") == "bnb" else None
    )
    return record | assumed(model=values.setting("model", str(given.get("model") or "")))


def _model(config: Mapping[str, Any]) -> Record:
    model = values.setting("model", str(config.get("_name_or_path") or ""))
    record, inner = assumed(model=model, precision=_half_precision(config)), config.get("text_config")
    with suppress(InputError):  # too little for a shape
        shape_of(config)
        record["shape"] = shape_text({**config, **(inner if isinstance(inner, dict) else {})})
    return record | {"quantization": own_quantization(config)}


def _half_precision(config: Mapping[str, Any]) -> str | None:
    """Weights in fp32 say nothing of autocast."""
    return {"bfloat16": "bf16", "float16": "fp16"}.get(str(config.get("dtype") or config.get("torch_dtype")))
