"""`dorabench estimate`."""

import sys
from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Any

from typer import Option

from perf import catalog, locks
from perf.bench.dry import dry_runs
from perf.bench.progress import Progress
from perf.commands.options import ConfigOption, FormatOption, with_configs, with_flags
from perf.errors import InputError
from perf.estimate import accuracy, pricing
from perf.estimate.admission import as_stored
from perf.estimate.job import find_gpus
from perf.estimate.record import DryRun
from perf.formats import Format, print_rows
from perf.workload.implementations import (
    BASELINES,
    DORA,
    IMPLEMENTATIONS,
    LINEUPS,
    LORA,
    PAPERS_BASELINE,
    distinct,
)
from perf.workload.lengths import FULL_LENGTH
from perf.workload.models import folder_of, own_config
from perf.workload.request import SETTINGS, Request, gpu_device, plan_for
from perf.workload.setting import Row
from perf.workload.settings import Workload, model_label, settings_labels


@with_flags({name: setting for name, setting in SETTINGS.items() if name != "until"})
def estimate(
    gpu: Annotated[str | None, Option(help="Comma-separated names of the catalog. By default all.")] = None,
    config: ConfigOption = None,
    check: Annotated[bool, Option("--check", help="Print the error against measurements instead.")] = False,
    form: FormatOption = Format.table,
    **flags: Any,
) -> None:
    """Estimate a workload's time and memory on GPUs that you do not have, from a dry run of the real code."""
    from perf.store.estimates import listed

    for_programs = form in (Format.json, Format.csv)
    if check:
        if gpu or config or any(value is not None for value in flags.values()):
            raise InputError("--check has workloads of its own, and takes only --format.")
        cases = [
            one._asdict() | {"traits": one.traits._asdict(), "error_percent": one.error_percent}
            for one in accuracy.checks()
        ]
        rows = cases if for_programs else accuracy.summary()
        print_rows(list(rows[0]), rows, form)
        return
    request = Request(**with_configs(flags, config))
    if "model" not in request:
        raise InputError("An estimate needs --model, or a --config that names one.")
    every = [card for card in pricing.priced_gpus() if request.get("precision", "fp32") in card.peak_tflops]
    wanted = [
        (card, job) for card in (every if gpu is None else find_gpus(gpu)) for job in _jobs(request, card)
    ]
    records = _follow(list(dict.fromkeys(job for _, job in wanted)))
    found = [records[job].on(card) for card, job in wanted]
    rows = [listed(one, versions=records[job].versions) for one, (_, job) in zip(found, wanted, strict=True)]
    if for_programs:
        print_rows(["kind", *rows[0]], [{"kind": "estimate", **row} for row in rows], form)
        return
    settings = ", ".join(settings_labels({**rows[0], "precision": None}))
    print(f"Estimate: {model_label(rows[0])}, {rows[0]['phase']} phase: {settings}", end="\n\n")
    print_rows(list(_brief(rows)[0]), _brief(rows), form)
    print(f"\n{rows[0]['basis']} {accuracy.error_of(found[0])}")


def _jobs(request: Request, gpu: catalog.Gpu) -> list[tuple[Workload, str]]:
    if not pricing.can_price(gpu):
        raise InputError(f"No time can be estimated for {gpu.name}: {gpu.note}.")
    if request.get("backend") == "torch":
        raise InputError("A dry run follows the Triton kernels, so --backend torch does not apply.")
    plan = plan_for({"precision": gpu.half_precision, **request}, gpu_device(gpu.name))
    if (precision := plan.workload.precision) not in gpu.peak_tflops:
        raise InputError(f"{gpu.name} lacks {precision}. Give --precision {gpu.half_precision}.")
    if plan.workload.lengths != FULL_LENGTH:
        raise InputError(
            f"A dry run has no values, and so no padding. Use plan, or give --lengths {FULL_LENGTH}."
        )
    # A dry run has no weights, so a model and its -Instruct twin are one job. Two folders never are.
    model, folder = plan.workload.model, folder_of(plan.workload.model)
    workload = as_stored(plan, own_config(model)).workload
    workload = replace(workload, model=str(folder.resolve()) if folder else catalog.find(model) or model)
    lineup, papers = (
        LINEUPS[request.get("method", DORA)],
        [PAPERS_BASELINE] * (request.get("preset") == "paper"),
    )
    usual = distinct(
        [lineup.stock, lineup.bare, lineup.adapter_dropout, LINEUPS[LORA].stock, *papers], workload
    )
    for name in (chosen := plan.implementations if "impl" in request else usual):
        if IMPLEMENTATIONS[name].compiled or IMPLEMENTATIONS[name].needs_gpu:
            raise InputError(f"{name} cannot be dry-run: its kernels are made on a real device.")
        if IMPLEMENTATIONS[name].options.recompute == "auto":
            raise InputError(f"{name} cannot be dry-run: what it does depends on a real device's memory.")
    return [(workload, name) for name in chosen]


def _follow(jobs: Sequence[tuple[Workload, str]]) -> dict[tuple[Workload, str], DryRun]:
    """A dry run keeps a core busy, which would spoil a benchmark of the CPU."""
    from perf.store.estimates import keep

    records, coming = {}, dry_runs(jobs)
    with Progress() as progress, locks.holding(["cpu"], progress.waiting):
        progress.total = len(jobs)
        for job in jobs:
            progress.stage(f"Following {IMPLEMENTATIONS[job[1]].title}", 1)
            records[job] = next(coming)
    try:
        for record in records.values():
            keep(record)
    except OSError as error:
        print(f"The dry runs could not be stored: {error.strerror}.", file=sys.stderr)
    return records


def _speedups(row: Row, rows: Sequence[Row]) -> dict[str, str | None]:
    times = {other["implementation"]: other["time_ms"] for other in rows if other["gpu"] == row["gpu"]}
    return {f"vs_{name}": f"{times[name] / row['time_ms']:.2f}x" for name in BASELINES if name in times}


def _brief(rows: Sequence[Row]) -> list[dict[str, Any]]:
    return [
        {column: row[column] for column in ("gpu", "precision", "implementation", "time_ms")}
        | _speedups(row, rows)
        | {
            "peak_mib": row["peak_mib"],
            "fits": "yes" if row["fits"] else "no",
            "operations": row["operations"],
        }
        | {"bound_by": "host" if row["host_ms"] > row["device_ms"] else "GPU"}
        for row in rows
    ]
