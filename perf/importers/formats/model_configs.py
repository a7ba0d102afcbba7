"""PEFT's adapter_config.json and transformers' config.json, which say what a run trained."""

import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from perf.errors import InputError
from perf.importers import values
from perf.importers.parsed import Record
from perf.workload.families import LLAMAS_NAMES
from perf.workload.settings import NF4
from perf.workload.shape import ALL_LINEAR, shape_of, shape_text


def recognises(document: Any) -> bool:
    return isinstance(document, Mapping) and any(key in document for key in ("peft_type", "model_type"))


def describe(config: Mapping[str, Any]) -> Record:
    return _adapter(config) if "peft_type" in config else _model(config)


def _adapter(config: Mapping[str, Any]) -> Record:
    """The method and the model give way to --set: the DoRA may be fused, and the model a path."""
    kind, rank, dropout = str(config["peft_type"]).lower(), config.get("r"), config.get("lora_dropout")
    columns = {
        "rank": rank if isinstance(rank, int) else None,
        "dropout": float(dropout) if isinstance(dropout, int | float) else None,
        "target_modules": targets(config.get("target_modules")),
    }
    model = str(config.get("base_model_name_or_path") or "")
    assumed = {
        "implementation": "peft" if kind == "lora" and config.get("use_dora") else kind,
        "model": values.setting("model", model),
        "quantization": NF4 if "bnb-4bit" in model.lower() else None,
    }
    return Record("adapter_config.json", columns, assumed=assumed)


def targets(given: Any) -> str | None:
    """None for a regular expression. PEFT saves all-linear as the names that it came to."""
    if not isinstance(given, list):
        return ALL_LINEAR if given == ALL_LINEAR else None
    layers = {str(path).rpartition(".")[2] for path in given}
    if not layers or not all(re.fullmatch(r"\w+", name) for name in layers):
        return None
    return ALL_LINEAR if layers == set(LLAMAS_NAMES) else ",".join(sorted(layers))


def _model(config: Mapping[str, Any]) -> Record:
    record = Record("config.json", {})
    record.assumed["model"] = values.setting("model", str(config.get("_name_or_path") or ""))
    with suppress(InputError):  # too little for a shape
        text_config = config.get("text_config")
        shape_of(config)
        record.columns["shape"] = shape_text(
            {**config, **(text_config if isinstance(text_config, dict) else {})}
        )
    quantized = config.get("quantization_config")
    if isinstance(quantized, Mapping) and (quantized.get("load_in_4bit") or quantized.get("load_in_8bit")):
        four_bits = str(quantized.get("bnb_4bit_quant_type", NF4))
        record.columns["quantization"] = four_bits if quantized.get("load_in_4bit") else "int8"
    # Weights in fp32 say nothing of autocast.
    stored = values.VOCABULARIES["precision"].get(str(config.get("dtype") or config.get("torch_dtype")))
    record.assumed["precision"] = None if stored == "fp32" else stored
    return record
