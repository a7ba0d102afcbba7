"""`dorabench estimate`."""

import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from perf.bench.progress import Progress, ProgressState
from perf.commands.options import ConfigOption, FormatOption, with_configs, with_flags
from perf.errors import InputError
from perf.estimate import jobs, wording
from perf.estimate.record import Job
from perf.formats import Format, print_rows, warn_of_skipped
from perf.workload.request import SETTINGS, Request
from perf.workload.setting import Row
from perf.workload.settings import model_label, settings_labels

if TYPE_CHECKING:
    from perf.store.database import Store


@with_flags(SETTINGS)
def estimate(
    gpu: Annotated[str | None, Option(help="Comma-separated names of the catalog. By default all.")] = None,
    config: ConfigOption = None,
    check: Annotated[
        bool, Option("--check", help="Print the error against measurements instead. It takes minutes.")
    ] = False,
    form: FormatOption = Format.table,
    **flags: Any,
) -> None:
    """Estimate a workload's time and memory on GPUs that you do not have, from a dry run."""
    from perf.store.database import Store
    from perf.store.evidence import StoredEvidence

    if check:
        if gpu or config or any(value is not None for value in flags.values()):
            raise InputError("--check has workloads of its own, and takes only --format.")
        _print_accuracy(form)
        return
    request = Request(**with_configs(flags, config))
    if "model" not in request:
        raise InputError("An estimate needs --model, or a --config that names one.")
    if gpu is None:
        gpus = [card for card in jobs.priced_gpus() if request.get("precision", "fp32") in card.peak_tflops]
    else:
        gpus = [jobs.find_gpu(name) for name in gpu.split(",") if name.strip()] or [jobs.find_gpu(gpu)]
    wanted = {card.name: jobs.jobs_for(request, card) for card in gpus}

    store = Store()
    warn_of_skipped(store.problems)
    follow_in_view([job for own in wanted.values() for job in own], list(wanted), store)
    evidence = StoredEvidence(store.at(None))
    rows = [row for name, own in wanted.items() for job in own if (row := evidence.estimate(job, name))]
    if form in (Format.json, Format.csv):
        print_rows(["kind", *rows[0]], [{"kind": "estimate", **row} for row in rows], form)
        return
    settings = ", ".join(settings_labels({**rows[0], "precision": None}))
    print(f"Estimate: {model_label(rows[0])}, {rows[0]['phase']} phase: {settings}", end="\n\n")
    print_rows(list(_brief(rows)[0]), _brief(rows), form)
    print("", *_notes(rows), sep="\n")


def follow_in_view(wanted: Sequence[Job], gpus: Sequence[str], store: "Store") -> None:
    from perf.jobs.dry_runs import follow

    with Progress() as progress:

        def show(state: ProgressState) -> None:
            if state.fraction:
                progress.stage(state.stage, 1)
            else:
                progress.waiting()

        progress.total = len(set(wanted))
        notes = follow(wanted, gpus, store, show)
    for note in notes:
        print(note, file=sys.stderr)


def _brief(rows: Sequence[Row]) -> list[dict[str, Any]]:
    times = {(row["gpu"], row["implementation"]): row["time_ms"] for row in rows}
    baselines = [name for name in ("peft", "peft_paper", "lora") if (rows[0]["gpu"], name) in times]
    return [
        {column: row[column] for column in ("gpu", "precision", "implementation", "time_ms")}
        | {f"vs_{name}": f"{times[row['gpu'], name] / row['time_ms']:.2f}x" for name in baselines}
        | {
            "peak_mib": row["peak_mib"],
            "fits": "yes" if row["fits"] else "no",
            "operations": row["operations"],
        }
        | {"bound_by": "host" if row["host_ms"] > row["device_ms"] else "GPU"}
        for row in rows
    ]


def _notes(rows: Sequence[Row]) -> list[str]:
    by_basis: dict[str, dict[str, None]] = {}
    for row in rows:
        by_basis.setdefault(row["basis"], {})[row["gpu"]] = None
    notes = [f"{', '.join(gpus)}: {basis}" for basis, gpus in by_basis.items()]
    notes += [
        f"{row['implementation']} has been measured on {row['gpu']}, in run {row['measured_run_id']}."
        for row in rows
        if row["measured_run_id"]
    ]
    peaks = {row["implementation"]: row["peak_mib"] for row in rows}
    return [*notes, wording.checked_error(rows[0]), *wording.memory_saved(peaks, rows[0])]


def _print_accuracy(form: Format) -> None:
    from perf.bench.dry import accuracy

    with Progress() as progress:

        def show(done: int, total: int) -> None:
            progress.total = total
            progress.stage(f"{done} of {total} dry runs are done", 1)

        found = accuracy.checks(show)
    if form in (Format.json, Format.csv):
        rows = [check._asdict() | {"error_percent": check.error_percent} for check in found]
    else:
        rows = accuracy.summary(found)
    print_rows(list(rows[0]), rows, form)
