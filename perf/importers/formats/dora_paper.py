"""The model-level JSON that the benchmark script of arXiv:2603.22276 writes."""

import re
from collections.abc import Mapping
from datetime import datetime
from typing import Any

from perf import catalog
from perf.importers import values
from perf.importers.parsed import IDENTITY, WHERE, ParsedFile, frame_of
from perf.store.schema import time_columns
from perf.workload.settings import UNQUANTIZED
from perf.workload.shape import ALL_LINEAR

KIND = "the DoRA paper's model-level JSON"
CITATION = 'the benchmark script of Zelenin and Zhuravlyova, "Scaling DoRA", arXiv:2603.22276'
IMPLEMENTATIONS = {
    "baseline_hf_peft": "peft",
    "baseline_dense_ba": "dense",
    "dorafactors_eager": "factored",
    "dorafactors_fused_fwd": "paper_fused_fwd",
    "dorafactors_fused_bwd": "paper_fused_bwd",
    "dorafactors_fully_fused": "paper_fused",
}
# With the name of each one's timings.
PHASES = {"inference": ("inference", "step"), "grad_compute": ("gradient", "iter")}


def read(document: Any) -> ParsedFile:
    shared, records = _shared(document["meta"], document["args"]), []
    for place, entry in enumerate(document["benchmarks"]["models"], 1):
        result = _result(entry, document["args"])
        records.append(shared | result | {WHERE: f"result {place}", IDENTITY: repr(result).encode()})
    return ParsedFile(KIND, frame_of(records))


def _shared(meta: Mapping[str, Any], args: Mapping[str, Any]) -> dict[str, Any]:
    """The script always uses fp32 adapters without dropout, on every linear layer of a plain base."""
    stamp = re.search(r"\d{8}_\d{6}", args.get("json_out") or "")
    return {
        "run_id": "paper",  # its results are of one run, as the rows of a table may be
        "created_at": stamp and datetime.strptime(stamp[0], "%Y%m%d_%H%M%S"),
        "citation": CITATION,
        "gpu": meta.get("device_name") and catalog.gpu_name(meta["device_name"]),
        "device_name": meta.get("device_name"),
        "driver": meta.get("nvidia_driver"),
        "torch_version": meta.get("pytorch_version"),
        "python_version": meta.get("python_version", "").partition(" ")[0] or None,
        "num_gpus": 1 if args.get("device_map", "single") == "single" else meta["gpu_count"],
        "precision": values.setting("precision", args["dtype"]),
        "adapter_precision": "fp32",
        "dropout": 0.0,
        "quantization": UNQUANTIZED,
        "target_modules": ALL_LINEAR,
    }


def _result(result: Mapping[str, Any], args: Mapping[str, Any]) -> dict[str, Any]:
    (phase, timed), settings = PHASES[result["pass"]], {**args, **result}
    row = {
        "model": catalog.model_name(result["model"]),
        "implementation": IMPLEMENTATIONS[result["config"]],
        "phase": phase,
        "rank": settings["rank"],
        "seq_len": settings["seqlen"],
        "batch": settings["batch"],
        "loss_tokens": settings.get("loss_tokens") or None,
        "grad_accum": settings["grad_accum"] if phase == "gradient" else 1,
        "checkpointing": settings.get("gradient_checkpointing") if phase == "gradient" else None,
    }
    if error := result.get("error"):
        return row | {"status": "oom" if error == "OOM" else "error", "message": str(error)}
    samples = result.get("timings", {}).get(timed, {}).get("samples_ms")
    summary = {"time_ms": result["step_ms"], "std_ms": result.get("step_std_ms"), "n": result.get("repeats")}
    return row | (time_columns(samples) if samples else summary) | {"peak_mib": result.get("peak_vram_mb")}
