"""How a config spreads its job over GPUs. Only a plan models that."""

import re
from collections.abc import Mapping
from typing import Any

from perf.workload.configs.file import Choice, ConfigFile, Omission, is_on

SHARDING_FLAGS = ("zero", "fsdp2")
ONE_DEVICE = "one device is measured"
OFFLOADED = "everything is counted on the GPU, so leave it out to plan for that"
WAYS = {
    "tp": ("tensor_parallel_size", "tensor_parallel_dim"),
    "cp": ("context_parallel_size", "sequence_parallel_degree", "sequence_parallel_size"),
    "ep": ("expert_parallel_size",),
    "num_gpus": ("global_world_size", "num_gpus"),
}
# transformers reads fsdp_config's keys with this prefix or without.
FSDP_CONFIG = ("fsdp_config.", "fsdp_config.fsdp_")


def take_sharding(file: ConfigFile) -> None:
    for name, keys in WAYS.items():
        if (key := file.first(*keys)) and (count := file.word(key)).isdecimal() and int(count) > 1:
            plan_for_several(file, name, int(count), key)
    if is_on(file.document.get("deepspeed")):
        _deepspeed(file, file.document["deepspeed"])
    # Only axolotl turns FSDP on by its config alone.
    elif file.is_on("fsdp") or (file.tool == "axolotl" and file.document.get("fsdp_config")):
        _fsdp(file)
    file.unread -= {key for key in file.unread if re.fullmatch(r"deepspeed(\..*)?|fsdp(_config.*)?", key)}


def has_fp32_weights(file: ConfigFile) -> bool:
    """DeepSpeed, and FSDP under accelerate, keep what they train in fp32, however it was loaded."""
    return is_on(file.document.get("deepspeed")) or any(name in file.planned for name in SHARDING_FLAGS)


def plan_for_several(file: ConfigFile, name: str, value: int, key: str) -> None:
    file.planned[name] = Choice(value, key)
    file.leave_out(key, ONE_DEVICE, "modelled")


def _deepspeed(file: ConfigFile, given: Any) -> None:
    """Its own file is not opened, but those that the tools ship are named after what they do."""
    if isinstance(given, Mapping):
        zero = given.get("zero_optimization")
        zero = zero if isinstance(zero, Mapping) else {}
        offloads = [zero.get(f"offload_{what}") for what in ("optimizer", "param")]
        is_offloaded = any(isinstance(each, Mapping) and is_on(each.get("device")) for each in offloads)
        name = f"zero{zero.get('stage', 0)}"
    else:
        name = file.word("deepspeed").rpartition("/")[2]
        is_offloaded = "offload" in name
    if is_offloaded:
        file.not_modelled.append(Omission("DeepSpeed's offloading", OFFLOADED, "refused"))
    if stage := re.search(r"(?:zero|z|stage)[_-]?([0-3])", name):
        plan_for_several(file, "zero", int(stage[1]), "deepspeed")
    else:
        file.leave_out("deepspeed", "it does not tell its ZeRO stage", "refused", *SHARDING_FLAGS)


def _fsdp(file: ConfigFile) -> None:
    def option(*names: str) -> str | None:
        return file.first(*(prefix + name for name in names for prefix in FSDP_CONFIG))

    # Version 2 is every tool's default. axolotl's list under `fsdp` is from when it was 1.
    version_key = file.first("fsdp_version") or option("version")
    by_default = "1" if file.tool == "axolotl" and file.is_on("fsdp") else "2"
    version = file.word(version_key) if version_key else by_default
    name, value = ("fsdp2", True) if version == "2" else ("zero", 3)
    plan_for_several(file, name, value, version_key or "fsdp")

    if (key := option("activation_checkpointing")) and file.is_on(key):
        file.state("checkpointing", True, key)
    if (key := option("offload_params", "cpu_offload")) and file.is_on(key):
        file.leave_out(key, OFFLOADED, "refused")
    if "offload" in file.word("fsdp"):
        file.leave_out("fsdp", OFFLOADED, "refused")
    for key in ("fsdp", option("reshard_after_forward", "sharding_strategy")):
        if key and re.search("shard_grad_op|no_shard|hybrid|^false$", file.word(key)):
            file.leave_out(key, "only FSDP's full sharding is modelled", "refused", *SHARDING_FLAGS)
