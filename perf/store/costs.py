"""The two lookup tables behind the `throughput` view: FLOPs per token, and GPUs' peaks."""

from collections.abc import Iterable, Mapping
from typing import Any

import pyarrow as pa

from perf import catalog
from perf.estimate.flops import deepspeed_flops_per_token, flops_per_token
from perf.workload.settings import Workload
from perf.workload.shape import known_shape, target_names

INPUTS = (
    "model",
    "layers",
    "phase",
    "rank",
    "seq_len",
    "loss_tokens",
    "checkpointing",
    "target_modules",
    "lengths",
    "batch",
    "grad_accum",
)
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
    if unknown := target_names(row["target_modules"]) - shape.layer_names:
        return {"unknown": f"the size of {', '.join(sorted(unknown))} is unknown"}
    try:
        work = Workload.of(row).without_padding()
    except (ValueError, ZeroDivisionError):
        return {"unknown": "its examples' lengths are unknown"}
    settings = row["phase"], work.seq_len, row["rank"], work.loss_tokens, row["layers"]
    flops = flops_per_token(shape, *settings, row["target_modules"])
    cost = {"model_flops": flops.model, "recomputed_flops": flops.recomputed}
    if shape.hidden and row["checkpointing"] is not None:
        cost["deepspeed_flops"] = deepspeed_flops_per_token(shape, row["seq_len"], row["checkpointing"])
    return cost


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
