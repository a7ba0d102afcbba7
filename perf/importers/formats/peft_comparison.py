"""A result of PEFT's method comparison suite, as its run.py writes it."""

import statistics
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from perf.errors import InputError
from perf.importers import steady, values
from perf.importers.formats import model_configs
from perf.importers.parsed import IDENTITY, TAG_PREFIX, WHERE, ParsedFile, Record, assumed, frame_of
from perf.store.schema import time_columns
from perf.workload.settings import NF4

KIND = "a result of PEFT's method comparison"
NOTE = (
    'Columns: time_ms from "train time" over the steps between evaluations, tokens_per_s_per_gpu from '
    '"tokens / sec", which counts no padding, seq_len from the mean number of tokens in a sequence, peak_mib '
    "from the most memory that was reserved (bytes ÷ 2²⁰)."
)


def read(document: Mapping[str, Any]) -> ParsedFile:
    return ParsedFile(KIND, frame_of([_record(document)]), [NOTE])


def _record(document: Mapping[str, Any]) -> Record:
    run, train = document["run_info"], document["train_info"]
    config, system = run["train_config"], document.get("meta_info", {}).get("system_info", {})
    record = model_configs.describe(run["peft_config"]) if run.get("peft_config") else {}
    dtype, device = str(config.get("dtype")), system.get("accelerator") or system.get("gpu")
    # Older versions say cuda where newer ones say accelerator.
    reserved = train.get("accelerator_memory_max") or train.get("cuda_memory_max")
    timed = [entry for entry in train["metrics"] if "train time" in entry]
    record |= {
        WHERE: "its result",
        IDENTITY: "".join([str(run.get("created_at")), *(f"|{e['train time']}|" for e in timed)]).encode(),
        f"{TAG_PREFIX}name": str(run.get("experiment_name", "")),
        "model": values.setting("model", config["model_id"]),
        "gpu": device and values.setting("gpu", device),
        "device_name": device,
        "num_gpus": 1,
        "phase": "step",
        "precision": values.PRECISIONS.get(dtype),
        "quantization": {"int4": NF4, "int8": "int8"}.get(dtype),
        **dict.fromkeys(("batch", "global_batch"), config.get("batch_size")),
        "grad_accum": 1,
        "checkpointing": config.get("use_gc"),
        "peak_mib": reserved and reserved / 2**20,
    }
    with suppress(InputError):
        record["created_at"] = values.setting("created_at", run.get("created_at") or "")
    if not timed and (cause := str(run.get("error_msg") or "")):
        return record | {"status": "oom" if "out of memory" in cause else "error", "message": cause[:500]}
    if not timed:
        raise InputError(f'it is {KIND} that has neither a "train time" nor an error')
    ends = [0, *(entry["step"] for entry in timed)]
    times_ms = [1000 * entry["train time"] / (entry["step"] - ends[i]) for i, entry in enumerate(timed)]
    rates = [entry["tokens / sec"] for entry in timed]
    record |= time_columns(steady.after_warm_up(times_ms) or times_ms)
    record["tokens_per_s_per_gpu"] = rate = statistics.median(steady.after_warm_up(rates) or rates)
    record["message"] = "Its memory is what was reserved, which is more than what was allocated."
    batch = config.get("batch_size")
    return record | assumed(seq_len=round(rate * record["time_ms"] / 1000 / batch) or None if batch else None)
