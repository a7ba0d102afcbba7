"""How fast does it train, by one count of FLOPs?"""

import streamlit as st

from perf.ui.kit import charts, filters, link, report
from perf.ui.kit.data import snapshot
from perf.ui.views import throughput, throughput_charts, view

ORIGINS = {name: name for name in ("all", *view.SOURCES)}
HAS_FULL = f"SELECT 1 FROM results WHERE {throughput.MATCH} LIMIT 1"

report.title("How fast does it train?")
answer = st.container()
first, second, third, fourth, fifth = st.columns([3, 2, 3, 3, 5])
with second:
    origin = link.select("origin", "Source", ORIGINS)
with first:
    has_full = snapshot().rows(HAS_FULL, training="full", origin=origin, **filters.chosen())
    training = link.select("training", "Training", throughput.TRAININGS, "full" if has_full else "adapters")

frame = throughput.results(snapshot(), training, origin, filters.chosen())
with third:
    known = next((name for name in throughput.RATES if frame[name].count()), None)
    rate = link.select("rate", "Show", throughput.RATES, known)
columns = throughput.groupable(frame)
with fourth:
    group = link.select("group", "Group by", {name: name for name in columns})
chosen_labels = [name for name in link.several("label", columns) if name in columns]
labels = chosen_labels or throughput.telling_labels(frame, group)
fifth.multiselect("Label by", columns, placeholder=", ".join(labels), **link.bound("label", chosen_labels))
link.spell_out("label", labels)

report.rows(frame)
with answer:
    report.answer(throughput.sentence(frame))

points = throughput.plotted(frame, rate, group, labels)
if len(points):
    left, right = st.columns([3, 2], gap="large")
    with left:
        report.chart(throughput_charts.bars(points, rate), f"{throughput.RATES[rate]} of each result")
        if len(points) > charts.MAX_BARS:
            report.note(f"The first {charts.MAX_BARS} of {len(points)} are drawn. Filter to see the others.")
    with right:
        against = link.select("curve", "Curve against", throughput.CURVES)
        if len(points.drop_nulls(["value", against])):
            report.chart(
                throughput_charts.curves(points, rate, against), f"{throughput.RATES[rate]} against {against}"
            )
        report.note(
            "Tools count FLOPs in different ways, so each result is recomputed from its tokens per second: "
            "causal attention counts half, recomputation not at all, and a frozen weight 4 FLOPs a token "
            "instead of 6. MFU is that over the GPU's dense peak in the run's precision. HFU counts "
            "recomputation too.",
            *(f"From {citation}." for citation in frame["citation"].drop_nulls().unique().sort().head(6)),
        )
if len(frame):
    formats = {
        "Tokens/s": "%,.0f",
        "Reported TFLOP/s": "%,.1f",
        "Recomputed": "%,.3f" if training != "full" else "%,.1f",
    }
    report.table(
        throughput.table(frame, [group, *labels]), formats | {"MFU": "%.1f%%", "HFU": "%.1f%%"}, of=frame
    )
    cut = f" These are the newest {len(frame)} of {frame['matches'][0]:,}." * (
        frame["matches"][0] > len(frame)
    )
    report.note(f"All rates are per GPU.{cut}")
