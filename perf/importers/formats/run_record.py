"""dorabench.json, which `measure` and `FuseCallback` leave in an output folder."""

from collections.abc import Iterator, Mapping
from datetime import datetime
from typing import Any

import polars as pl

from perf import catalog
from perf.errors import InputError
from perf.importers.formats import model_configs, own
from perf.importers.parsed import ParsedFile, assumed
from perf.record_format import VERSION, VERSION_KEY
from perf.store.schema import ENVIRONMENT, WORKLOAD, time_columns, to_table
from perf.workload.shape import layers_if_cut

KIND = "dorabench's record of measure and FuseCallback"
# By whether it is DoRA, and then by the dropout formula of a fused run.
IMPLEMENTATIONS = {
    True: {None: "peft", "peft": "fused_reuse", "adapter": "fused_adapter_dropout"},
    False: {None: "lora", "peft": "fused_lora_peft_dropout", "adapter": "fused_lora"},
}
RECOMPUTING_AS_NEEDED = {True: "fused_auto", False: "fused_lora_auto"}


def read(document: Mapping[str, Any]) -> ParsedFile:
    if document[VERSION_KEY] != VERSION:
        raise InputError(f"it has format version {document[VERSION_KEY]!r}, which needs a newer dorabench")
    if not (rows := [row for run in document["runs"] for row in _rows(run)]):
        raise InputError("it has no step yet whose time is free of compiling")
    parsed = own.from_parquet(to_table(rows))
    # Unlike a measurement, a training run may have grown when it is imported again, and may join another run.
    training, measurement = (pl.when(phase=phase).then("run_id") for phase in ("step", "gradient"))
    parsed.rows = parsed.rows.with_columns(measurement, content_id=training, **assumed(run_id=training))
    parsed.format = KIND
    parsed.notes.append("A folder with this record is read by it alone. Name another file to import that.")
    return parsed


def _rows(run: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    job, environment = run["job"], run["environment"]
    name_of = catalog.cpu_name if run["device"] == "cpu" else catalog.gpu_name
    shared = {
        **{column: job.get(column) for column in WORKLOAD},
        **{column: environment.get(column) for column in ENVIRONMENT},
        "run_id": run["run_id"],
        "created_at": datetime.fromisoformat(run["started"]),
        "source": "measured" if run["kind"] == "measure" else "imported",
        "gpu": name_of(environment["device_name"]),
        "model": catalog.find(job["model"]) or job["model"],
        "shape": model_configs.describe(run["config"]).get("shape"),
        "target_modules": model_configs.targets(job["target_modules"]),
        "phase": "gradient" if run["kind"] == "measure" else "step",
        "loss_tokens": job.get("seq_len"),
        "layers": layers_if_cut(job, run["config"]),
        "lengths": ",".join(map(str, job["lengths"])) if job.get("padding") and "lengths" in job else None,
        "padding": job.get("padding"),
    }
    for result in run["results"]:
        samples, formula = result["samples_ms"], result["dropout"] if result["fused"] else None
        if result["status"] == "ok" and not samples:  # every step so far has compiled
            continue
        is_auto = (
            bool(formula)
            and result.get("recompute") == "auto"
            and (formula == "adapter" or not job["dropout"])
        )
        if formula and not job["dropout"]:  # both formulas are then the same code
            formula = "peft" if job["is_dora"] else "adapter"
        # The options that its name does not tell.
        usual = {"blocks": True, "skip_padding": bool(formula), "recompute": "auto" if is_auto else "always"}
        tags = {"from": run["kind"]} | {
            name: str(result[name]).lower() for name in usual if result.get(name, usual[name]) != usual[name]
        }
        yield shared | {
            "implementation": RECOMPUTING_AS_NEEDED[job["is_dora"]]
            if is_auto
            else IMPLEMENTATIONS[job["is_dora"]][formula],
            "backend": result["backend"] or "peft",
            "status": result["status"],
            **time_columns(samples),
            "peak_mib": result["peak_mib"],
            "tags": tags,
        }
