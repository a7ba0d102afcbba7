"""The names that other tools give this project's columns."""

import re
from difflib import get_close_matches

from perf.errors import InputError
from perf.spec.workload import IMPLIED
from perf.store.schema import SCHEMA

FIGURES = ("time_ms", "tokens_per_s_per_gpu", "reported_tflops_per_gpu", "samples_per_s")
SET_BY_THE_STORE = ("schema_version", "source", "shipped", "stored_at", "import_id", "workload_id", "tags")
COLUMNS = tuple(name for name in SCHEMA.names if name not in SET_BY_THE_STORE)
OTHER_NAMES = {
    "model": ("model_size", "model_name"),
    "gpu": ("gpu_type", "gpu_name"),
    "precision": ("dtype", "params_dtype"),
    "num_gpus": ("world_size", "ngpus", "n_gpus", "gpus"),
    "seq_len": ("seq_length", "sequence_length", "seqlen"),
    "batch": ("micro_batch_size", "micro_batch"),
    "global_batch": ("global_batch_size",),
    "grad_accum": ("gradient_accumulation_steps",),
    "rank": ("lora_r", "lora_rank"),
    "checkpointing": ("checkpoint_activations", "gradient_checkpointing"),
    "status": ("state",),
    "created_at": ("created", "date"),
    "time_ms": ("mean_ms", "step_time_ms", "iteration_time_ms"),
    "reported_tflops_per_gpu": ("throughput/tflops", "tflops", "tflops_per_gpu"),
    "tokens_per_s_per_gpu": ("tokens_per_sec_per_gpu", "throughput/tokens_per_gpu_per_sec"),
    "samples_per_s": ("throughput/samples_per_sec", "samples_per_second"),
}
# In other people's configs these mean something else: `rank` is the process's, `layers` the model's depth.
ONLY_WHEN_MAPPED = ("rank", "layers", "shape", "command", "backend", "optimizer", "dropout", "n", *IMPLIED)
BY_NAME = {name: name for name in COLUMNS} | {o: name for name, others in OTHER_NAMES.items() for o in others}
TAG_PREFIX = "tag:"


def plain(header: str) -> str:
    return re.sub(r"[\s-]+", "_", header.strip().lower())


def column_for(header: str, is_benchmark: bool = False) -> str | None:
    """`is_benchmark`: the table names implementations, so its words are this project's."""
    name = plain(header).removeprefix("args.").removeprefix("config.")
    return None if name in ONLY_WHEN_MAPPED and not is_benchmark else BY_NAME.get(name)


def target(name: str, flag: str) -> str:
    """What the left side of --set or --map stands for: a column, or tag:<name>."""
    if name.startswith(TAG_PREFIX):
        return name
    if column := BY_NAME.get(plain(name)):
        return column
    if plain(name) in SET_BY_THE_STORE:
        raise InputError(f"{flag} cannot give {name}, which the store sets itself.")
    if close := get_close_matches(plain(name), BY_NAME, 1, cutoff=0.8):
        raise InputError(
            f"{flag} names no column {name!r}. Did you mean {BY_NAME[close[0]]}, or {TAG_PREFIX}{name}?"
        )
    return TAG_PREFIX + name
