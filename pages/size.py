"""What does fusing gain at my size?"""

import streamlit as st

from perf.estimate import wording
from perf.ui import comparisons, job, size
from perf.ui.comparisons import chart
from perf.ui.kit import link, report
from perf.ui.size import curves, maps
from perf.workload.lengths import FULL_LENGTH

FIELDS = ("precision", "quantization", "rank", "lengths", "seq_len", "batch")

report.title("What does fusing gain at my size?")
setups = size.setups()
reading = size.read(setups)
job.draw_form(reading, FIELDS)
linked, settled = reading.job, reading.settled
stored = size.stored_for_the_model(reading)
estimated = linked.comparisons() if linked else []
of_this_size = [row for row in stored if all(row[axis] == settled.get(axis) for axis in size.SIZES)]
measured = size.of_fusing(of_this_size)[:1]
for row in [*measured, *estimated]:
    report.paragraph(comparisons.sentence(row))
for each in (row["estimate"] for row in estimated):
    time = wording.step_time(each.step_ms, each.step_range_ms) if each.fits and each.step_ms else None
    report.note(time and f"A step should take {time}.", wording.needs(each.needed_mib, each.gpu.memory_mib))
if linked and (remark := linked.why_no_estimate()):
    report.paragraph(remark)

across = size.across_the_filters(reading, linked) if linked else []
chart.draw(across)

is_padded = settled.get("lengths", FULL_LENGTH) != FULL_LENGTH
against = link.tabs("against", "Curves against", size.AXES, "batch" if is_padded else "seq_len")
own = size.own_size(reading, against)
curved = size.estimates(linked, against, own) if linked and own else []
held = [axis for axis in size.SIZES if axis != against]
rows = curved + [r for r in stored if r.get(against) and all(r[axis] == settled.get(axis) for axis in held)]
if rows:
    curves.draw(rows, against, own or rows[0][against], linked.ours if linked else None)
if measured:  # Why faster and Result then open on the figure that stands first here
    named = {"implementation": link.values("implementation") or link.subject().get("implementation")}
    link.about(link.subject() | link.of_result(measured[0]) | named)
job.draw_links(link.subject())
if linked and estimated:
    report.note(
        "A curve of speedup or time ends where the job no longer fits.",
        "A memory curve includes the CUDA context. A peak, stored or in the table, counts only tensors.",
        wording.HOST_BOUND if estimated[0]["estimate"].host_bound else None,
        comparisons.error_of(estimated[0]),
        *linked.question.notes,
    )

if here := [row for row in rows if row[against] == own and row["implementation"] != row["baseline"]]:
    report.heading("This job, by implementation")
    comparisons.draw_table(here)
mapped = []
if linked and estimated:
    report.heading("The same job on other models and GPUs")
    mapped = maps.draw_models_by_gpus(reading, linked)
    report.note("A cell with a frame is a stored result, and opens it. Any other moves the controls to it.")

report.heading("Stored results")
sized = size.of_fusing(stored)
if len({(row["rank"], row["seq_len"]) for row in sized}) > 1:
    maps.draw_ranks_by_lengths(sized)
    report.note("Each cell is one run, with its 95% interval. Red cells lose. A + opens the Run form.")
elif not stored:
    st.caption("None has this job's model, GPU and settings.")
size.draw_setups(setups)
comparisons.record([*across, *curved, *stored, *mapped])
