"""How much faster, than what, on which hardware?"""

import streamlit as st

from perf.estimate import accuracy, wording
from perf.ui import comparisons, job
from perf.ui.comparisons import chart
from perf.ui.kit import filters, link, report
from perf.ui.run import cards as job_cards
from perf.ui.speedup import all_results, cards, kinds

TABS = {**{name: kind.title for name, kind in kinds.KINDS.items()}, "all": "All results"}


def draw(kind: kinds.Kind, formula: str) -> None:
    rows = kinds.rows(kind, formula)
    comparisons.record(rows)
    report.answer(kind.meaning)
    other_formula = (
        [] if kind is kinds.PAPER else kinds.rows(kind, "peft" if formula == "adapter" else "adapter")
    )
    beside = kinds.leaderboard() if kind not in (kinds.PAPER, kinds.YOURS) else []
    report.figures(cards.cards([*rows, *beside], other_formula))
    chart.draw(rows)
    report.note(
        *(f"{row['name']} on {row['gpu']}: {comparisons.why_none(row)}" for row in rows if not row["speedup"])
    )
    report.note(*cards.lora_and_memory(rows))
    if estimates := [row["estimate"] for row in rows if "estimate" in row]:
        report.note(
            "Estimates are of whole training steps." if kind.preset in ("typical", "qlora") else None,
            accuracy.error_of(estimates[0]),
        )
    if not rows:
        st.info("Nothing of this kind is stored or can be estimated. Run the benchmark, or import results.")

    report.heading("Turn it on")
    is_adapter_only = formula == "adapter" and kind is not kinds.PAPER
    report.command(wording.switch_line(is_adapter_only), language="python")
    report.note(
        "Adapter-only dropout is what torchtune and axolotl use. It halves the large products, and the adapter "
        "still loads in plain PEFT. With PEFT's own dropout, a seed gives PEFT's losses step by step."
    )
    chosen = filters.chosen()
    named = job.FORM.as_parameters({"preset": kind.preset or None})
    with st.container(horizontal=True):
        link.page_link("pages/size.py", "Explore your own job", "tune", **named)
        # With no filter, Run opens on its own short look at the typical job.
        is_quick = kind in (kinds.TYPICAL, kinds.YOURS) and not any(chosen.values())
        form = {} if is_quick else {f"run_{name}": values[:1] for name, values in chosen.items()}
        link.page_link(
            "pages/run.py",
            "Measure it yourself",
            "play_circle",
            **form,
            run_preset=None if is_quick else kind.preset,
        )
        link.page_link("pages/import.py", "Import results", "upload_file")
    if rows:
        with st.expander("Times and memory, as a table"):
            comparisons.draw_table(rows)
    if kind.preset and any(chosen.values()):
        all_results.draw_others(rows)


report.title("How much faster is fused DoRA?")
job_cards.draw_activity()
with st.container(horizontal=True, horizontal_alignment="distribute"):
    opening = "all" if any(map(link.values, all_results.CONTROLS)) else "typical"
    chosen_kind = kinds.KINDS.get(link.tabs("job", "Kind of job", TABS, opening))
    if chosen_kind not in (None, kinds.PAPER):
        link.tabs(link.FORMULA, "Dropout formula", comparisons.FORMULAS, "adapter")
if chosen_kind:
    draw(chosen_kind, comparisons.formula())
else:
    all_results.draw()
