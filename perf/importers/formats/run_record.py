"""dorabench.json, which `measure` and `FuseCallback` leave in an output folder."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict
from datetime import datetime
from typing import Any

import polars as pl

from perf import catalog
from perf.errors import InputError
from perf.importers.formats import model_configs, own
from perf.importers.parsed import ParsedFile, assumed
from perf.options import BARE
from perf.record_format import VERSION, VERSION_KEY
from perf.store.schema import ENVIRONMENT, WORKLOAD, time_columns, to_table
from perf.workload.implementations import DORA, IMPLEMENTATIONS, LINEUPS, LORA
from perf.workload.shape import layers_if_cut

KIND = "dorabench's record of measure and FuseCallback"
TAGGED = ("blocks", "skip_padding", "recompute")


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
        if result["status"] == "ok" and not result["samples_ms"]:  # every step so far has compiled
            continue
        name, options = _implementation(job, result)
        # The options that its name does not tell.
        usual = asdict(IMPLEMENTATIONS[name].options) if options else {}
        other = {key: str(options[key]).lower() for key in TAGGED if usual and options[key] != usual[key]}
        facts = {
            "ran": options and (result.get("ran") or run.get("ran")),
            "micro_batches": job.get("steps", 0) * job.get("accumulation", job["grad_accum"]),
        }
        yield shared | {
            "implementation": name,
            "backend": result["backend"] or "peft",
            "status": result["status"],
            **time_columns(result["samples_ms"]),
            "peak_mib": result["peak_mib"],
            "tags": {"from": run["kind"], **other, **{key: str(fact) for key, fact in facts.items() if fact}},
            "output_error": run.get("loss_difference") if options else None,
            "gradient_error": run.get("gradient_difference") if options else None,
        }


def _implementation(job: Mapping[str, Any], result: Mapping[str, Any]) -> tuple[str, dict[str, Any]]:
    """Its name, and if it ran fused its options. Without dropout both formulas are the same code."""
    lineup = LINEUPS[DORA if job["is_dora"] else LORA]
    if not result["fused"]:
        return lineup.stock, {}
    options = {key: result.get(key, usual) for key, usual in asdict(BARE).items()}
    if options["dropout"] == "peft" and job["dropout"]:
        return lineup.bare, options
    if options["recompute"] == "auto":
        return lineup.line, options
    return lineup.bare if job["is_dora"] and not job["dropout"] else lineup.adapter_dropout, options
