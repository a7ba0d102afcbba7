"""How fast does it train, by one count of FLOPs?"""

import streamlit as st

from perf.store import throughput as queries
from perf.ui import throughput
from perf.ui.kit import filters, link, report
from perf.ui.kit.charts import MAX_BARS
from perf.ui.kit.data import snapshot, store
from perf.ui.kit.text import SOURCES
from perf.ui.throughput import charts, fine_tunes


def show_imports() -> None:
    link.change({name: [value] if value else [] for name, value in throughput.SHOWING_IMPORTS.items()})


report.title("How fast does it train?")
notice, top, controls = st.container(), st.container(), st.container(horizontal=True, key="controls")
with controls:
    training_slot = st.container()
    origin = link.select("origin", "Source", SOURCES)
    with training_slot:
        usual = queries.usual_training(snapshot(), origin, filters.chosen())
        training = link.select("training", "Training", throughput.TRAININGS, usual)

    frame = throughput.results(snapshot(), training, origin, filters.chosen())
    rate = link.select("rate", "Show", throughput.RATES, throughput.fullest_rate(frame))
    columns = throughput.groupable(frame)
    group = link.select("group", "Group by", {name: name for name in columns})
    chosen_labels = [name for name in link.several("label", columns) if name in columns]
    labels = chosen_labels or throughput.telling_labels(frame, group)
    st.multiselect(
        "Label by",
        columns,
        placeholder="What differs",
        select_all=False,
        **link.bound("label", chosen_labels),
    )
    link.spell_out("label", labels)
frame = throughput.in_natural_order(frame, group)
report.rows(frame)

latest = queries.latest_import(store().at(None))
if latest and latest not in frame["import_id"]:
    with notice.container(horizontal=True, vertical_alignment="center"):
        st.caption(":material/visibility_off: This view leaves out the latest import.", width="content")
        st.button("Show it", type="tertiary", on_click=show_imports)
with top:
    if own := fine_tunes.by_job(frame):
        fine_tunes.draw(own)
        report.heading("Every result")
    (report.paragraph if own else report.answer)(throughput.sentence(frame, rate))

points = throughput.plotted(frame, rate, group, labels)
if len(points):
    has_curves = any(
        points.drop_nulls("value")[name].drop_nulls().n_unique() > 1 for name in throughput.CURVES
    )
    left, right = st.columns([3, 2], gap="large") if has_curves else (st.container(), st.container())
    with left:
        report.chart(charts.bars(points, rate), f"{throughput.RATES[rate]} of each result")
        if len(points) > MAX_BARS:
            report.note(f"The first {MAX_BARS} of {len(points)} are drawn. Filter to see the others.")
    with right:
        if has_curves:
            against = link.select("curve", "Curve against", throughput.CURVES)
            if len(points.drop_nulls(["value", against])):
                title = f"{throughput.RATES[rate]} against {against}"
                report.chart(charts.curves(points, rate, against), title)
        report.note(
            "Tools count FLOPs in different ways, so each result is recomputed from its tokens per second: "
            "causal attention counts half, recomputation not at all, and a frozen weight 4 FLOPs a token "
            "instead of 6. MFU is that over the GPU's dense peak in the run's precision. HFU counts "
            "recomputation too.",
            *(f"From {citation}." for citation in frame["citation"].drop_nulls().unique().sort().head(6)),
        )
if unplotted := len(frame.filter(status="ok")) - len(points):
    report.note(f"Not drawn, for lack of this figure: {unplotted} of the results. Choose another under Show.")
if len(frame):
    table = throughput.table(frame, [group, *labels], rate)
    report.table(
        table.cells,
        table.formats,
        link.urls(("result", link.of_result(row)) for row in frame[throughput.KEY].to_dicts()),
    )
    if frame["matches"][0] > len(frame):
        report.note(f"These are the newest {len(frame)} of {frame['matches'][0]:,}.")
    for note in table.notes:
        report.note(note)
