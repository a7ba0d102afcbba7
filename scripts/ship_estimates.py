"""Regenerates the shipped dry runs, and the error that is stated with them: `make estimates`.

With models' names as arguments, only those are traced again, and the error stays.
"""

import json
import sys

import pyarrow as pa
import pyarrow.compute as pc

from perf import catalog
from perf.bench.dry import accuracy, dry_runs
from perf.estimate import jobs
from perf.estimate.record import Job
from perf.store import estimates
from perf.workload.request import Request


def shipped_jobs(model: str) -> dict[Job, str]:
    """Each with its preset."""
    return {
        job: preset
        for preset in jobs.SHIPPED_PRESETS
        for gpu in jobs.priced_gpus()
        for job in jobs.jobs_for(Request(model=model, preset=preset), gpu)
    }


def ship(model: str) -> None:
    presets = shipped_jobs(model)
    fresh, old = estimates.as_table(dry_runs(list(presets)), presets), estimates.read(estimates.SHIPPED)
    others = old.filter(pc.field("model").isin(list(catalog.models().keys() - {model})))
    estimates.write(pa.concat_tables([others, fresh]).sort_by("model"), estimates.SHIPPED)


def ship_errors() -> None:
    accuracy.write(accuracy.checks())
    errors = accuracy.stated_errors(accuracy.shipped())
    estimates.CHECKED_ERRORS.write_text(f"{json.dumps(errors, indent=2)}\n", encoding="utf-8")


def main() -> None:
    for model in sys.argv[1:] or catalog.models():
        print(model, flush=True)
        ship(model)
    if not sys.argv[1:]:
        ship_errors()


if __name__ == "__main__":
    main()
