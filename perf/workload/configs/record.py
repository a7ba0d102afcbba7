"""The job that `measure` or the callback saw, from the latest run in dorabench.json."""

import json
from collections.abc import Mapping
from typing import Any

from perf import catalog
from perf.errors import InputError
from perf.record_format import VERSION, VERSION_KEY
from perf.workload.configs.file import Choice, ConfigFile, Omission
from perf.workload.configs.other_keys import NOT_NF4
from perf.workload.configs.sharding import SHARDING_FLAGS, has_fp32_weights, plan_for_several, take_sharding
from perf.workload.lengths import FULL_LENGTH
from perf.workload.settings import NF4, SAME_AS_BASE, UNQUANTIZED
from perf.workload.shape import layers_if_cut

TITLE = "dorabench"
UNDER_THEIR_OWN_NAMES = (
    *("precision", "adapter_precision", "autocast", "upcast", "rank", "dropout"),
    *("batch", "checkpointing", "loss", "liger"),
)


def read(name: str, record: Mapping[str, Any]) -> ConfigFile:
    if record[VERSION_KEY] != VERSION:
        raise InputError(f"{name} has format version {record[VERSION_KEY]!r}, which needs a newer dorabench.")
    try:
        run = max(reversed(record["runs"]), key=lambda run: run["started"])
        return _read_run(name, run["job"], run["config"])
    except InputError:
        raise
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise InputError(
            f"{name} holds no whole job ({error!r}). `measure`, or a step with FuseCallback, records one."
        ) from error


def _read_run(name: str, job: Mapping[str, Any], config: Mapping[str, Any]) -> ConfigFile:
    file = ConfigFile(name, job)
    file.tool = TITLE
    file.state("model", catalog.find(job["model"]) or job["model"], "model")
    if config and not catalog.config_of(job["model"]):
        file.model_config = json.dumps(config)
    if layers := layers_if_cut(job, config):
        file.state("layers", layers, "the model's depth")

    for setting in UNDER_THEIR_OWN_NAMES:
        file.take(setting, setting)
    # `measure` counts the micro-batches of its own samples under the second name.
    file.take("grad_accum", "accumulation", "grad_accum")
    file.take_method("is_dora", has_adapter=file.is_on("rank"))
    if file.is_on("target_modules"):
        file.take_targets("target_modules")
    if (stored := file.word("quantization", UNQUANTIZED)) in (UNQUANTIZED, NF4, "fp4"):  # which is as large
        file.state("quantization", UNQUANTIZED if stored == UNQUANTIZED else NF4, "quantization")
    else:
        file.leave_out("quantization", NOT_NF4, "refused", "quantization")
    file.take_optimizer("optim")

    take_sharding(file)
    if file.word("sharding") == "fsdp":  # its version is not recorded, and the Trainer's default is 2
        plan_for_several(file, "fsdp2", True, "sharding")
    elif file.is_on("sharding"):
        file.leave_out("sharding", "the ZeRO stage is not recorded", "refused", *SHARDING_FLAGS)
    if file.word("adapter_precision", "fp32") != "fp32":  # so that it follows another GPU's half precision
        file.state("adapter_precision", SAME_AS_BASE, "adapter_precision")
        if not has_fp32_weights(file):
            file.keep_no_fp32_weights("the weights' dtype")

    micro_batch = _take_lengths(file, job)
    if (steps := job.get("steps") or 0) > 0:
        micro_batches = steps * job.get("accumulation", job["grad_accum"]) * job.get("num_gpus", 1)
        file.planned["tokens"] = Choice(micro_batches * micro_batch, f"{steps:,} steps", _has_no_other_budget)
    return file


def _take_lengths(file: ConfigFile, job: Mapping[str, Any]) -> int:
    """Returns the real tokens of a micro-batch."""
    if "padding" not in job:
        file.state("seq_len", job["seq_len"], "seq_len")
        file.state("lengths", FULL_LENGTH, "seq_len")
        why = "the padding is unknown, so every sequence has the mean padded length"
        file.not_modelled.append(Omission("padding, which is not recorded", why))
        return int(job["batch"] * job["seq_len"])
    file.state("seq_len", job["longest"], "longest")
    if set(job["lengths"]) == {job["longest"]}:
        file.state("lengths", FULL_LENGTH, "lengths")
    else:
        file.state("lengths", ",".join(map(str, job["lengths"])), "the mean micro-batch")
        file.planned["longest_is_seq_len"] = Choice(True, "longest")
    return int(sum(job["lengths"]))


def _has_no_other_budget(flags: Mapping[str, Any]) -> bool:
    return "examples" not in flags
