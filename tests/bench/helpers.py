from perf.bench import machine, runner
from perf.bench.progress import Progress
from perf.spec.request import Request, plan_for

SMALL = {"model": "linear-96x64", "rank": 8, "seq_len": 24, "repeats": 2, "precision": "fp32"}


def measure(device="cpu", **flags):
    """The rows of one small run, by implementation."""
    plan = plan_for(Request(**SMALL | flags), machine.find_device(device))
    rows = runner.run(plan, Progress()).to_pylist(maps_as_pydicts="strict")
    return {row["implementation"]: row for row in rows}


def failures(rows):
    return {name: (row["status"], row["message"]) for name, row in rows.items() if row["status"] != "ok"}
