"""The two lookup tables behind the `throughput` view: FLOPs per token, and GPUs' peaks."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import lru_cache
from typing import Any

import pyarrow as pa

from perf import catalog
from perf.estimate.flops import deepspeed_flops_per_token, flops_per_token
from perf.workload.shape import Shape, known_shape, target_names

INPUTS = ("model", "layers", "phase", "rank", "seq_len", "loss_tokens", "checkpointing", "target_modules")
COSTS = pa.schema(
    {
        **dict.fromkeys(("workload_id", "shape", "unknown"), pa.string()),
        **dict.fromkeys(("model_flops", "recomputed_flops", "deepspeed_flops"), pa.float64()),
    }
)


def costs(workloads: Iterable[Mapping[str, Any]]) -> pa.Table:
    rows = [{"workload_id": row["workload_id"], "shape": row["shape"], **_cost(row)} for row in workloads]
    return pa.Table.from_pylist(rows, COSTS)


def _cost(row: Mapping[str, Any]) -> dict[str, Any]:
    shape = known_shape(row["model"], row["shape"])
    if shape is None or not shape.blocks:
        return {"unknown": f"the shape of {row['model']} is unknown"}
    if not row["seq_len"]:
        return {"unknown": "seq_len is unknown"}
    layer_names, parts = _parts(row["model"], row["shape"], row["layers"])
    if unknown := target_names(row["target_modules"]) - layer_names:
        return {"unknown": f"the size of {', '.join(sorted(unknown))} is unknown"}
    cost = {"model_flops": 0.0, "recomputed_flops": 0.0}
    settings = row["phase"], row["seq_len"], row["rank"], row["loss_tokens"]
    for part, count in parts:
        flops = flops_per_token(part, *settings, targets=row["target_modules"])
        cost["model_flops"] += count * flops.model
        cost["recomputed_flops"] += count * flops.recomputed
    if shape.hidden and row["checkpointing"] is not None:
        cost["deepspeed_flops"] = deepspeed_flops_per_token(shape, row["seq_len"], row["checkpointing"])
    return cost


@lru_cache(maxsize=1024)
def _parts(model: str, stored: str | None, layers: int | None) -> tuple[set[str], list[tuple[Shape, int]]]:
    """A model's layer names, and its head and each kind of block with their numbers.

    A store may hold thousands of workloads of one model, and this spares each a walk through every block.
    """
    shape = known_shape(model, stored) or Shape()
    blocks = [(Shape((block,)), count) for block, count in Counter(shape.blocks[:layers]).items()]
    return shape.layer_names, [(replace(shape, blocks=()), 1), *blocks]


def peaks() -> pa.Table:
    return pa.Table.from_pylist(
        [
            {"gpu": name, "precision": precision, "peak_tflops": peak}
            for gpu in catalog.gpus().values()
            # A card that was measured before the catalog knew it is stored under the driver's name.
            for name in {gpu.name, gpu.device_name or gpu.name}
            for precision, peak in gpu.peak_tflops.items()
        ]
    )
