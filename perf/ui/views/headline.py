"""The figures at the top of the home page. Each is of one source, which it names."""

import polars as pl

from perf.ui.kit.report import Figure
from perf.ui.kit.text import listed, span
from perf.ui.views import panels
from perf.workload.implementations import implementation

MAX_FIGURES, MAX_NAMED = 5, 3


def figures(frame: pl.DataFrame, leaderboard: pl.DataFrame, paper_first: bool) -> list[Figure]:
    """Speed, LoRA and memory from the most direct source, then the speed from each other one."""
    found: list[Figure] = []
    for origin, part in panels.by_origin(frame.drop_nulls("speedup").filter(pl.col("origin") != "published")):
        # Jobs that a person brings need have nothing in common, so the newest speaks alone.
        rows = part if part["shipped"].all() else part.filter(~pl.col("shipped")).head(1)
        source = _source(origin, rows)
        found += [_speed(rows, source), *([] if found else _lora_and_memory(rows, source))]
    paper = [_paper(timed)] if len(timed := leaderboard.drop_nulls("speedup")) else []
    return (paper + found if paper_first else found + paper)[:MAX_FIGURES]


def _speed(rows: pl.DataFrame, source: str) -> Figure:
    origin, against = rows["origin"][0], implementation(rows["baseline"][0]).title
    if origin == "estimated":
        error = f"Times are typically {rows['time_error_percent'][0]:.0f}% off."
        return Figure(
            f"≈{span(rows['speedup'], '{:.1f}')}×", f"the speed of {against}", f"{source}. {error}", origin
        )
    caveat = ", partly from widening emulated products" * rows["widened"].any()
    return Figure(f"{span(rows['speedup'])}×", f"the speed of {against}{caveat}", source, origin)


def _lora_and_memory(rows: pl.DataFrame, source: str) -> list[Figure]:
    origin, found = rows["origin"][0], []
    about, form = ("≈", "{:.1f}") if origin == "estimated" else ("", "{:.2f}")
    if len(of_lora := (rows["time_ms"] / rows["lora_time_ms"]).drop_nulls()):
        found.append(Figure(f"{about}{span(of_lora, form)}×", "the time of plain LoRA", source, origin))
    if len(peaks := (100 * (rows["peak_mib"] / rows["baseline_peak_mib"] - 1)).drop_nulls().round()):
        changes = [int(peak) for peak in peaks]
        if max(changes) <= 0:
            value, meaning = span((-change for change in changes), "{}"), "less peak memory"
        else:
            value = " to ".join(dict.fromkeys(f"{end:+}" for end in (min(changes), max(changes))))
            meaning = "peak memory"
        found.append(Figure(f"{about}{value.replace('-', '−')}%", meaning, source, origin))
    return found


def _paper(rows: pl.DataFrame) -> Figure:
    meaning = "the paper's kernels, at rank 384"
    return Figure(
        f"{span(rows['speedup'])}×",
        meaning,
        f"Published in “Scaling DoRA”: over PEFT 0.18, on {_some(rows['gpu'], 'GPUs', most=1)}",
        "published",
    )


def _source(origin: str, rows: pl.DataFrame) -> str:
    what = f"{_some(rows['name'], 'models', most=1)} on {_some(rows['gpu'], 'kinds of GPU')}"
    if len(cut := rows.drop_nulls("layers")) and rows["name"].n_unique() > 1:  # one model's name says so
        what += f", {cut['name'].n_unique()} of them on their first layers only"
    return f"{'Your newest run' if origin == 'yours' else origin.capitalize()}: {what}"


def _some(names: pl.Series, plural: str, most: int = MAX_NAMED) -> str:
    distinct = names.fill_null("unknown hardware").unique(maintain_order=True)
    return listed(distinct) if len(distinct) <= most else f"{len(distinct)} {plural}"
