"""One stored result, as Result, Why faster and Compare choose it and draw its samples."""

from collections.abc import Sequence
from dataclasses import dataclass

import altair as alt
import polars as pl

from perf.store import runs
from perf.store.comparisons import Selection
from perf.ui import comparisons
from perf.ui.kit import charts, filters, link
from perf.ui.kit.data import snapshot
from perf.ui.kit.plot import Plot, design
from perf.ui.kit.text import described
from perf.workload.implementations import BASELINES, implementation
from perf.workload.setting import Row

PARAMETERS = ("run", "workload", "hardware")
MAX_DOTS = 150
SPEEDUP_COLUMNS = pl.Schema(dict.fromkeys(("implementation", "baseline", "interval"), pl.String))
SPEEDUP_COLUMNS |= dict.fromkeys(("speedup", "speedup_low", "speedup_high"), pl.Float64())


@dataclass(frozen=True)
class Result:
    """The implementations of one run that belong side by side."""

    rows: Sequence[Row]  # of the view `throughput`
    compared: Sequence[Row]  # each other implementation against the baseline
    headline: Row | None  # the one of those that the link is about

    @property
    def query(self) -> Row:
        return self.headline["target"][1] if self.headline else link.of_result(self.rows[0])

    def with_speedups(self, frame: pl.DataFrame) -> pl.DataFrame:
        lines = [[row[column] for column in SPEEDUP_COLUMNS] for row in self.compared]
        speedups = pl.DataFrame(lines, SPEEDUP_COLUMNS, orient="row")
        return frame.join(speedups, on="implementation", how="left", maintain_order="left")


def run_options(timed: bool = False, also: Sequence[str] = ()) -> dict[str, str]:
    """Labels for the newest runs that pass the filters, and for the link's. A narrow box cuts their ends."""
    labels = {}
    for row in runs.newest(snapshot(), filters.chosen(), [*link.values("run"), *also], timed):
        moment = f"{row['moment']:%b %d %H:%M}" if row["moment"] else "Undated"
        what = f"{row['size']} results on {row['gpu']}" if row["mixed"] else described(row)
        labels[row["run_id"]] = f"{moment} · {what} · {comparisons.origin(row)} · {row['run_id']}"
    return labels


def choose(options: dict[str, str]) -> Result:
    """There is a control only where there is a choice. An imported run may have one workload on two GPUs."""
    of_the_method = [
        name for name in comparisons.FUSED if implementation(name).method in link.values(link.METHOD)
    ]
    usual = runs.most_telling(snapshot(), filters.chosen(), list(options), of_the_method)
    run = link.select(
        "run", "Run", options, usual, resets=["workload", "hardware", "implementation", "baseline"]
    )
    rows = runs.with_rates(snapshot(), run)
    workload = choose_workload(rows)
    rows = [row for row in rows if row["workload_id"] == workload]
    gpus = {row["gpu"] or "unknown": row["gpu"] for row in _offered(rows, "gpu", "hardware")}
    name = link.select("hardware", "Hardware", {g: g for g in gpus}) if len(gpus) > 1 else next(iter(gpus))
    rows = [row for row in rows if row["gpu"] == gpus[name]]

    names = sorted((row["implementation"] for row in rows), key=comparisons.preference)
    own = implementation(names[0])
    fair = [name for name in BASELINES if implementation(name).method == own.method and own.fused]
    baseline = next(
        name for name in (*link.values("baseline"), *fair, *BASELINES, names[-1]) if name in names
    )
    where = {"run_id": [run], "workload_id": [workload], "gpu": [gpus[name]]}
    compared = comparisons.stored(Selection([name for name in names if name != baseline], [baseline], where))
    result = Result(rows, compared, next(iter(comparisons.of_ours(compared)), None))
    link.about(result.query)
    return result


def choose_workload(rows: Sequence[Row]) -> str:
    offered = _offered(rows, "workload_id", "workload")
    labels = {row["workload_id"]: f"{described(row)} · {row['workload_id'][:6]}" for row in offered}
    return link.select("workload", "Workload", labels) if len(labels) > 1 else str(next(iter(labels)))


def _offered(rows: Sequence[Row], column: str, parameter: str) -> Sequence[Row]:
    """Those that pass the filters, and the link's. Training comes before inference."""
    named, chosen = link.values(parameter), filters.chosen()
    passing = [row for row in rows if filters.passes(row, chosen) or row[column] in named]
    return sorted(passing or rows, key=lambda row: row["phase"] == "inference")


def named_rows() -> Sequence[Row]:
    """Of the result that the link names, for a page without the controls."""
    rows: Sequence[Row] = runs.with_rates(snapshot(), run) if (run := link.one("run", str)) else []
    for column, parameter in (("workload_id", "workload"), ("gpu", "hardware")):
        wanted = link.values(parameter) or [row[column] for row in _offered(rows, column, parameter)[:1]]
        rows = [row for row in rows if row[column] in wanted] or rows
    return rows


def samples_chart(series: Sequence[tuple[str, str, Sequence[float] | None]]) -> Plot:
    """A line of dots for each label, group and list of samples. Of a long list, evenly spaced ones."""
    dots = [
        (charts.row_label(place, label), group, index + 1, samples[index], middle)
        for place, (label, group, samples) in enumerate(series)
        if samples
        for middle in [pl.Series(samples).median()]
        for index in range(0, len(samples), -(-len(samples) // MAX_DOTS))
    ]
    frame = pl.DataFrame(dots, schema=["label", "group", "sample", "ms", "median"], orient="row")
    return charts.rows_plot(_samples_design(), frame, **charts.palette(frame["group"]))


@design
def _samples_design() -> alt.TopLevelMixin:
    scale, axis = alt.Scale(zero=False, padding=20), alt.Axis(tickCount=6)
    points = charts.by_row().mark_circle(size=60, opacity=0.6)
    points = points.encode(
        x=alt.X("ms:Q", title="Samples and their median (ms)", scale=scale, axis=axis),
        color=charts.colored("group", legend=False),
        tooltip=charts.number_tooltips(",.5~r", sample="Sample", ms="Time (ms)"),
    )
    return alt.layer(
        points, charts.by_row().mark_tick(color=charts.INK, thickness=2, size=14).encode(x="median:Q")
    )
