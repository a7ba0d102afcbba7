"""How much faster, than what, on which hardware?"""

import streamlit as st

from perf.estimate import wording
from perf.options import BARE, LINE
from perf.ui import comparisons, job
from perf.ui.comparisons import chart
from perf.ui.kit import filters, link, report
from perf.ui.run.cards import draw_activity
from perf.ui.speedup import all_results, cards, kinds
from perf.workload.implementations import DORA

TABS = {**{name: kind.title for name, kind in kinds.KINDS.items()}, "all": "All results"}


def draw(kind: kinds.Kind) -> None:
    stands_alone = kind in (kinds.PAPER, kinds.YOURS) or comparisons.method() != DORA
    rows, published = kinds.rows(kind), [] if stands_alone else kinds.leaderboard()
    comparisons.record(rows + published)
    report.answer(kind.meaning)
    of_this_kind = [row for row in rows if kind in (kinds.PAPER, kinds.YOURS) or "of" not in row]
    report.figures(cards.cards(of_this_kind + published))
    chart.draw(rows)
    untimed = [row for row in rows if not row["speedup"]]
    report.note(*(f"{row['name']} on {row['gpu']}: {comparisons.why_none(row)}" for row in untimed))
    report.note(*[comparisons.error_of(row) for row in rows if "estimate" in row][:1])
    if not rows:
        st.info("Nothing of this kind is stored or can be estimated. Run the benchmark, or import results.")

    report.heading("Turn it on")
    is_adapter_only = comparisons.formula() == "adapter" and kind is not kinds.PAPER
    report.command(wording.switch_line(LINE if is_adapter_only else BARE), language="python")
    report.note(
        "Adapter-only dropout is what torchtune and axolotl use. It halves the large products, and the "
        "adapter still loads in plain PEFT. With PEFT's own dropout, a seed gives PEFT's losses step by step."
    )
    is_filtered = any(filters.chosen().values())
    with st.container(horizontal=True):
        link.page_link("pages/size.py", "Explore your own job", "tune", **job.FORM.as_parameters(kind.flags))
        is_quick_look = kind is kinds.SFT and not is_filtered
        flags = {} if is_quick_look else {f"run_{name}": value for name, value in kind.flags.items()}
        all_results.link_to_run("Measure it yourself", **flags)
        link.page_link("pages/import.py", "Import results", "upload_file")
    if rows:
        with st.expander("Times and memory, as a table"):
            comparisons.draw_table(rows)
    if kind.flags and is_filtered:
        all_results.draw_others(rows)


report.title(f"How much faster is fused {comparisons.METHODS[comparisons.method()]}?")
draw_activity()
with st.container(horizontal=True, horizontal_alignment="distribute"):
    opening = "all" if any(map(link.values, all_results.CONTROLS)) else "sft"
    chosen = kinds.KINDS.get(link.tabs("job", "Kind of job", TABS, opening))
    if chosen:
        with st.container(horizontal=True, width="content"):
            job.draw_switches()
if chosen:
    draw(chosen)
else:
    all_results.draw()
