"""What does fusing gain at my size?"""

import streamlit as st

from perf.estimate import accuracy, wording
from perf.ui import comparisons, job, size
from perf.ui.kit import link, report
from perf.ui.size import curves, maps

FIELDS = ("precision", "quantization", "rank", "seq_len", "batch", "checkpointing")

report.title("What does fusing gain at my size?")
setups = size.setups()
reading = size.read(setups)
job.draw_form(reading, FIELDS)
linked, settled = reading.job, reading.settled
stored = size.stored_for_the_model(reading)
of_this_size = [row for row in stored if all(row[axis] == settled.get(axis) for axis in size.AXES)]
estimated = linked.comparisons() if linked else []
# A link from a stored result opens on that result's figure.
named_first = sorted(size.ours(of_this_size), key=lambda row: row["run_id"] not in link.values("run"))
for row in [*named_first[:1], *estimated]:
    report.paragraph(comparisons.sentence(row))
if linked and not estimated:
    report.paragraph(linked.why_no_estimate())

against = link.tabs(
    "against", "Curves against", {name: f"By {title.lower()}" for name, title in size.AXES.items()}, "seq_len"
)
(held,) = size.AXES.keys() - {against}
rows = [
    *(size.estimates(linked, against) if linked else []),
    *(row for row in stored if row[held] == settled.get(held)),
]
if rows:
    curves.draw(rows, against, settled.get(against) or rows[0][against], linked and linked.ours)
if linked and estimated:
    job.draw_links(linked.query())
    estimate = estimated[0]["estimate"]
    report.note(
        "A curve of speedup or time ends where the job no longer fits. Estimated memory includes the CUDA "
        "context, and a stored peak does not.",
        wording.HOST_BOUND if estimate.host_bound else None,
        accuracy.error_of(estimate),
        *linked.question.notes,
    )
if named_first:
    link.page_link("pages/result.py", "Open the stored result", "description", **named_first[0]["target"][1])

if here := [row for row in rows if row[against] == settled.get(against)]:
    report.heading("This job, by implementation")
    front = ["yes" if is_on else "" for is_on in size.pareto_front(here)]
    comparisons.draw_table(here, **{"Pareto front": front})
mapped = []
if linked and estimated:
    report.heading("The same job on other models and GPUs")
    mapped = maps.draw_models_by_gpus(reading, linked)
    report.note("A cell with a frame is a stored result, and opens it. Any other moves the controls to it.")

report.heading("Stored results")
if len({(row["rank"], row["seq_len"]) for row in size.ours(stored)}) > 1:
    maps.draw_ranks_by_lengths(size.ours(stored))
    report.note(
        "Each cell is one run, with its 95% interval. Red cells lose. A + opens the form to measure it."
    )
elif not stored:
    st.caption("None has this job's model, GPU and settings.")
size.draw_setups(setups)
comparisons.record([*rows, *(row for row in stored if row[held] != settled.get(held)), *mapped])
