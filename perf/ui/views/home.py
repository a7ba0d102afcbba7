"""The home page for one kind of job: its figures, the line that turns fusion on, and one chart."""

import shlex
from collections import defaultdict
from dataclasses import replace

import polars as pl
import streamlit as st

from perf import catalog
from perf.estimate import jobs, wording
from perf.store import runs
from perf.ui.kit import filters, link, report
from perf.ui.kit.data import snapshot
from perf.ui.kit.text import PHASE_TITLES, interval, listed, title_of
from perf.ui.views import all_results, headline, kinds, panels, run_form, speedup_chart, view
from perf.ui.views.kinds import KINDS, PAPER, Kind
from perf.workload.implementations import implementation
from perf.workload.setting import Row

PARAMETERS = ("job", "formula", "extras")
ALL = "all"
TABS = {**{name: kind.title for name, kind in KINDS.items()}, ALL: "All results"}
FORMULAS = {"adapter": "Adapter-only dropout", "peft": "PEFT's exact dropout"}
FORMULA_NOTES = {
    "adapter": "As in torchtune and axolotl: half the large products, and the adapter loads in plain PEFT.",
    "peft": "A seed gives PEFT's own losses step by step, at the price of twice the large products.",
}
# No column is called as a result's time is, so that an import cannot take an estimate for a measurement.
DOWNLOADED = {
    **{
        name: name for name in ("source", "model", "layers", "gpu", "precision", "implementation", "baseline")
    },
    **{name: name for name in ("speedup", "speedup_low", "speedup_high", "run_id", "workload_id", "status")},
    **{"fused_ms": "time_ms", "baseline_ms": "baseline_time_ms", "lora_ms": "lora_time_ms"},
    **{"fused_mib": "peak_mib", "baseline_mib": "baseline_peak_mib"},
}


def choose_kind() -> Kind | None:
    """None for all results, which is also what a link with their controls and no kind has always meant."""
    default = ALL if any(map(link.values, view.PARAMETERS)) else next(iter(KINDS))
    return KINDS.get(link.tabs("job", "Kind of job", TABS, default))


def draw(kind: Kind) -> None:
    top = st.container()
    formula = _draw_switch(kind)
    chosen = filters.chosen()
    leaderboard = kinds.published(snapshot(), chosen)
    stored = kinds.stored(snapshot(), kind, formula, chosen)
    estimates = filters.passing(kinds.estimates(snapshot(), kind, formula))
    matches = len(estimates)
    if kind.preset and not (chosen["model"] or chosen["gpu"]):
        estimates = kinds.featured(estimates, leaderboard if kind is PAPER else None)
    estimates = kinds.as_comparisons(estimates, stored)
    frame = pl.concat([stored, *[leaderboard] * (kind is PAPER), estimates], how="diagonal_relaxed")
    if len(frame):
        report.rows(frame.select(**DOWNLOADED, settings=pl.col("facts").list.join(", ")))

    with top:
        report.answer(kind.meaning + _caveat(frame))
        beside = leaderboard if kind.preset else leaderboard.clear()
        if figures := headline.figures(frame, beside, paper_first=kind is PAPER):
            report.figures(figures)
    report.command(_switch(kind, formula), drawn=False)

    if frame["speedup"].count():
        _draw_chart(kind, frame.drop_nulls("speedup"), more=matches - len(estimates))
    _draw_gaps(kind, frame)
    if len(frame):
        with st.expander("Times and memory, as a table", expanded=not frame["speedup"].count()):
            _draw_table(frame)
    if kind.preset and any(chosen.values()):
        _draw_others(frame)
    elif frame.is_empty():
        report.rows(pl.DataFrame())


def _caveat(frame: pl.DataFrame) -> str:
    on_a_gpu = frame.filter(
        ~pl.col("gpu").str.starts_with("CPU"), pl.col("source").is_in(["measured", "imported"])
    )
    return " Our GPU figures here are estimates." * (on_a_gpu.is_empty() and "estimated" in frame["source"])


def _has_dropout(kind: Kind) -> bool:
    return not kind.preset or bool(kind.setting("dropout"))


def _switch(kind: Kind, formula: str) -> str:
    return wording.switch_line(formula == "adapter" and _has_dropout(kind))


def _draw_switch(kind: Kind) -> str:
    """The line that turns fusion on. Returns the dropout formula, which it and the figures follow."""
    formula = link.choice("formula", FORMULAS) or "adapter"
    with st.container(horizontal=True, vertical_alignment="center", key="switch"):
        st.code(_switch(kind, formula), language="python", wrap_lines=True)
        with st.container(gap="xsmall"):
            if _has_dropout(kind):
                link.tabs("formula", "Dropout formula", FORMULAS, "adapter")
                st.caption(FORMULA_NOTES[formula])
            else:
                st.caption("This turns it on in any Hugging Face trainer.")
    return str(formula)


def _draw_chart(kind: Kind, timed: pl.DataFrame, more: int) -> None:
    lines: dict[tuple[str, ...], list[Row]] = defaultdict(list)
    notes = []
    for origin, part in panels.by_origin(timed):
        rows = part.select(*panels.SHOWN, "estimate", "phase").to_dicts()
        for place, (row, label) in enumerate(zip(rows, panels.labelled(rows), strict=True)):
            if not kind.preset:  # nothing makes these alike
                label[1] = ", ".join(filter(None, [_unlike(row), label[1]]))
            # The paper's figure and our estimate of the same job share a line.
            shared = kind is PAPER and origin in ("published", "estimated") and not label[1]
            lines["" if shared else f"{origin} {place}", *label].append(row)
        notes.append(panels.shared_settings(origin, part))
    # The paper's rows call their baseline peft.
    baselines = kind.baselines if kind is PAPER else timed["baseline"].unique().to_list()
    against = implementation(baselines[0]).title if len(baselines) == 1 else "the baseline"
    plot = speedup_chart.speedup_plot([(key[1:], rows) for key, rows in lines.items()], against)
    report.chart(plot, f"Speedup over {against}, by model and hardware")

    report.note(
        "Click a point for its result, or for an estimate's breakdown. Whiskers are 95% intervals.",
        *[f"Choose a model or a GPU in the filters for {more:,} more estimates."] * (more > 0),
        *[f"Pale points: {panels.WIDENED}"] * timed["widened"].any(),
    )
    report.note(*notes)
    if len(estimates := timed.filter(origin="estimated")):
        bases = estimates.group_by("basis").agg(pl.col("gpu").unique().sort()).sort("basis").rows()
        report.note(
            *(f"{listed(gpus)}: " * (len(bases) > 1) + basis for basis, gpus in bases),
            wording.checked_error(estimates.row(0, named=True)),
        )
    if citations := timed.filter(origin="published")["citation"].unique().to_list():
        report.note(
            *(f"From {citation}." for citation in citations),
            panels.PAPERS_BASELINE,
            *["Published points are of the paper's kernels, and the others of ours."]
            * (timed["origin"] != "published").any(),
        )


def _unlike(row: Row) -> str:
    """Only where it is not the usual."""
    phase = PHASE_TITLES.get(row["phase"], "").lower() * (row["phase"] != "gradient")
    against = f"over {implementation(row['baseline']).title}" * (row["baseline"] != "peft")
    return ", ".join(filter(None, [phase, against]))


def _draw_gaps(kind: Kind, frame: pl.DataFrame) -> None:
    """Why a point is missing, and how to get it."""
    for sides, words in (
        (("oom", "oom"), "does not fit, fused or not"),
        (("ok", "oom"), "fits only when fused"),
        (("oom", "ok"), "fits only unfused"),
    ):
        part = frame.filter(origin="estimated", status=sides[0], baseline_status=sides[1])
        if names := [f"{name} on {gpu}" for name, gpu in part.select("name", "gpu").rows()]:
            report.note(f"By its estimate, this job {words}: {'; '.join(names)}.")

    chosen = {column: next(iter(values), None) for column, values in filters.chosen().items()}
    if frame.is_empty():
        st.info(
            "Nothing of this kind is stored for these filters."
            if kind.preset or any(chosen.values())
            else "Nothing yet. Run the benchmark, which takes under a minute, or import results."
        )
        if command := _estimate_command(kind, **chosen):
            st.caption("This estimates it without the GPU:")
            report.command(command)
    with st.container(horizontal=True):
        _link_to_run(kind, **chosen)
        if kind.preset and "yours" not in frame["origin"] and _has_own():
            link.page_link(link.SPEEDUP_PAGE, "Your own runs", "star", job="yours")
        if kind is not PAPER:
            link.page_link(link.SPEEDUP_PAGE, "The paper's leaderboard", "menu_book", job="paper")
        if frame.is_empty() and not kind.preset:
            link.page_link("pages/import.py", "Import results", "upload_file")
        elif frame.is_empty():
            link.page_link("pages/throughput.py", "Its training throughput", "speed", training="all")
        if "oom" in frame["status"]:
            link.page_link("pages/plan.py", "Plan what fits", "calculate")


def _has_own() -> bool:
    return any(map(filters.passes, runs.own_setups(snapshot(), kinds.FORMULAS["adapter"])))


def _estimate_command(kind: Kind, model: str | None, gpu: str | None, precision: str | None) -> str | None:
    cards = [card.name for card in jobs.priced_gpus() if not precision or precision in card.peak_tflops]
    model = model or kinds.FEATURED["model"][0]
    if (
        not kind.preset
        or catalog.find(model) not in catalog.models()
        or not cards
        or gpu not in (None, *cards)
    ):
        return None
    flags = {"--model": model, "--gpu": gpu, "--precision": precision, "--preset": kind.preset}
    return shlex.join(
        ["dorabench", "estimate", *(word for flag, value in flags.items() if value for word in (flag, value))]
    )


def _link_to_run(kind: Kind, model: str | None, gpu: str | None, precision: str | None) -> None:
    """With no filter the form opens on its own short look at the typical job."""
    form: dict[str, object] = dict.fromkeys((*run_form.PARAMETERS, "mode"))
    if model or gpu or precision or kind.preset not in (None, "typical"):
        form |= {"run_preset": kind.preset, "run_model": model, "run_gpu": gpu, "run_precision": precision}
    if kind is PAPER:
        form["run_impl"] = [*kind.baselines, "peft", "lora", "fused_reuse"]
    link.page_link(link.RUN_PAGE, "Measure it yourself", "play_circle", **form)


def _draw_table(frame: pl.DataFrame) -> None:
    rows = frame.select(*panels.SHOWN, "estimate").to_dicts()

    def amounts(column: str, status: str, unit: float) -> list[str | None]:
        """An estimate's memory says how far it is from fitting."""
        return [
            panels.amount(
                row[column] and row[column] / unit,
                None if row["estimate"] and "mib" in column else row[status],
            )
            for row in rows
        ]

    figures = {
        "Speedup": [row["speedup"] and speedup_chart.figure(row) for row in rows],
        "95% interval": [interval(row["speedup_low"], row["speedup_high"]) for row in rows],
        "Fused (s)": amounts("time_ms", "status", 1000),
        "Baseline (s)": amounts("baseline_time_ms", "baseline_status", 1000),
        "Fused (GiB)": amounts("peak_mib", "status", 1024),
        "Baseline (GiB)": amounts("baseline_peak_mib", "baseline_status", 1024),
    }
    table = {
        "Job": [f"{row['name']} on {row['gpu']}" for row in rows],
        "Source": [row["origin"] for row in rows],
        **figures,
        "Settings": [
            " ".join(
                [
                    f"{title_of(row['implementation'])}, over {title_of(row['baseline'])}:",
                    f"{', '.join(row['facts'])}.",
                    panels.failure_note(row),
                ]
            )
            for row in rows
        ],
    }
    report.table(pl.DataFrame(table), dict.fromkeys(figures, "{}"), urls=speedup_chart.urls(rows))


def _draw_others(shown: pl.DataFrame) -> None:
    """A link with only filters has always selected these."""
    selection = replace(view.DEFAULT.selection(), extras=all_results.names_a_layer())
    keys = ["run_id", "workload_id", "gpu"]
    others = all_results.matching(selection).join(shown, on=keys, how="anti", maintain_order="left")
    report.rows(others)
    if len(others):
        report.heading("Other results for these filters")
        if sentence := panels.headline(others, selection.phase, selection.baseline):
            report.paragraph(sentence)
        all_results.draw_rows(others, selection)
