"""The size page's two heat maps."""

from collections.abc import Mapping, Sequence
from typing import Any

import polars as pl

from perf.ui.kit import heat_map, link, report
from perf.ui.kit.heat_map import Cell
from perf.ui.kit.text import interval
from perf.ui.views import run_form
from perf.workload.settings import model_label, tokens_label

MAX_ROWS, MAX_COLUMNS = 20, 10
STATUSES = {"oom": "out of memory", "mismatch": "failed its check", "error": "crashed", "ok": "no baseline"}


def draw_rank_by_tokens(own: pl.DataFrame, setup: Mapping[str, Any], baseline: str) -> None:
    measured = {(row["rank"], row["seq_len"]): row for row in own.iter_rows(named=True)}
    ranks, lengths = (own[name].unique().sort().to_list() for name in ("rank", "seq_len"))
    backend = "torch" if setup["backend"] == "torch" and setup["precision"] != "fp32" else None

    def cell(rank: int, seq_len: int) -> Cell:
        if (row := measured.get((rank, seq_len))) is None:
            settings = {**setup, "rank": rank, "seq_len": seq_len, "backend": backend}
            settings["loss_tokens"] = setup["loss_tokens"] or seq_len
            return Cell(run_form.url_for(settings, [baseline, own["implementation"][0]]))
        detail = interval(row["speedup_low"], row["speedup_high"]) or "one sample"
        (url,) = link.result_urls([row])
        return Cell(url, row["speedup"], detail if row["speedup"] else STATUSES.get(row["status"], "failed"))

    cells = {(str(r), tokens_label(t)): cell(r, t) for r in ranks[:MAX_ROWS] for t in lengths[:MAX_COLUMNS]}
    _draw("Rank", cells, len(ranks), len(lengths))


def draw_model_by_gpu(means: pl.DataFrame, more_gpus: Sequence[str], baseline: str) -> None:
    """`means` is of one source and one implementation. Each of `more_gpus` gets a column too."""
    rows = means.with_columns(pl.col("gpu").fill_null("unknown")).to_dicts()
    measured = {(model_label(row), row["gpu"]): row for row in rows}
    examples = {model_label(row): row for row in rows}
    gpus = list(dict.fromkeys([*sorted(row["gpu"] for row in rows), *more_gpus]))

    def cell(model: str, gpu: str) -> Cell:
        if (row := measured.get((model, gpu))) is None:
            like = {**examples[model], "gpu": gpu}
            return Cell(run_form.url_for(like, [baseline, rows[0]["implementation"]]))
        view = {name: row[name] for name in ("model", "gpu", "source", "implementation")}
        detail = f"{row['matched']} of {row['total']}{', widened' if row['widened'] else ''}"
        return Cell(link.to("", job="all", rank="all", extras="on", **view), row["speedup"], detail)

    cells = {(m, gpu): cell(m, gpu) for m in list(examples)[:MAX_ROWS] for gpu in gpus[:MAX_COLUMNS]}
    _draw("Model", cells, len(examples), len(gpus))


def _draw(corner: str, cells: Mapping[tuple[str, str], Cell], rows: int, columns: int) -> None:
    heat_map.draw(corner, cells)
    if len(cells) < rows * columns:
        report.note(f"Only {len(cells):,} of {rows * columns:,} cells are drawn; the SQL page reaches all.")
