"""Does it help at my size?"""

import polars as pl
import streamlit as st

from perf.ui.kit import link, report
from perf.ui.kit.data import snapshot
from perf.ui.kit.text import title_of
from perf.ui.views import panels, run_form, size_charts, size_maps, sizes, view
from perf.workload.implementations import implementation
from perf.workload.settings import tokens_label

report.title("Does it help at my size?")
answer = st.container()
chosen = view.draw(with_rank=False)
selection = chosen.selection()
found = sizes.setups(snapshot(), selection)
opening = sizes.opening(snapshot(), selection, found, link.values("run"))
setups = sizes.listed_setups(found, [*link.values("setup"), *opening])

if not setups:
    report.rows(pl.DataFrame())
    with answer:
        report.answer("No stored result matches this selection.")
    st.page_link(
        link.RUN_PAGE,
        label="Run this benchmark",
        icon=":material/play_circle:",
        query_params=run_form.prefilled(selection),
    )
    link.page_link(link.SPEEDUP_PAGE, "Estimates for a typical fine-tune", "calculate", job="typical")
else:
    labels = {key: sizes.setup_label(row) for key, row in setups.items()}
    setup = setups[link.select("setup", "Set-up", labels, next(iter(opening), None), resets=["cell"])]
    frame = sizes.cells(snapshot(), setup, chosen.baseline)
    own = frame.filter(implementation=sizes.subject(frame, setup, chosen.baseline))
    report.rows(frame.with_columns(figure=pl.lit("by rank and tokens"), baseline=pl.lit(chosen.baseline)))
    with answer:
        report.answer(sizes.sentence(own, setup, chosen.baseline))

    report.heading("Speedup by rank and tokens")
    size_maps.draw_rank_by_tokens(own, setup, chosen.baseline)
    report.note(
        f"Every size: {sizes.settings_of(setup)}. Each is one run, with its 95% interval. Red cells lose. "
        "A cell opens its result, and a + the form to measure it."
    )

    report.heading("Beside the other implementations")
    left, right = st.columns(2, gap="large")
    with left:
        more_ranks = own["rank"].n_unique() > own["seq_len"].n_unique()
        against = link.select("against", "Against", size_charts.AXES, "rank" if more_ranks else "seq_len")
    with right:
        cells = {f"{r}x{t}": f"Rank {r}, {tokens_label(t)}" for r, t in own.select("rank", "seq_len").rows()}
        size = link.select("cell", "Through", cells, list(cells)[len(cells) // 2])
    at = dict(zip(("rank", "seq_len"), map(int, size.split("x")), strict=True))
    fixed = "rank" if against == "seq_len" else "seq_len"
    held = f"rank {at[fixed]}" if fixed == "rank" else tokens_label(at[fixed])

    line = frame.filter(pl.col(fixed) == at[fixed], status="ok")
    first, front, *others = (*st.columns(2, gap="large"), *st.columns(2, gap="large"))
    for column, (metric, name) in zip((first, *others), size_charts.METRICS.items(), strict=True):
        if line[metric].count():
            with column:
                report.chart(size_charts.curves(line, metric, against), f"{name} at {held}")
    if len(points := sizes.with_pareto_front(frame.filter(**at))):
        with front:
            report.chart(size_charts.pareto(points), f"Time against peak memory at {cells[size].lower()}")
    report.note(
        f"The curves are at {held}, and speedup is over {implementation(chosen.baseline).title}. "
        f"Time against memory is at {cells[size].lower()}; its ringed points are the Pareto front, which no "
        "other DoRA beats in both. LoRA is not a DoRA: it is the price to beat. A point opens its result."
    )

    report.heading("Speedup by model and GPU")
    means = sizes.by_model_and_gpu(found.filter(pl.col("implementation") != chosen.baseline))
    report.rows(means.select("source", "model", "gpu", "speedup", "matched", "total"), downloaded=False)
    report.rows(sizes.map_figures(means, chosen.baseline), digested=False)
    their_gpus = means.filter(pl.col("source") != "measured")["gpu"].drop_nulls().unique().sort().to_list()
    for (source, name), part in means.partition_by("source", "implementation", as_dict=True).items():
        report.note(f"{source.capitalize()}: {title_of(name)}, over {implementation(chosen.baseline).title}.")
        # The GPUs on which others have published show as gaps in our first map.
        is_first = source == "measured" and name == means["implementation"][0]
        size_maps.draw_model_by_gpu(part, their_gpus if is_first else [], chosen.baseline)
    report.note(
        "Each cell is a geometric mean over n of its N configurations: those where both ran, in one run. "
        "Cells may cover different ranks and lengths.",
        panels.PAPERS_BASELINE,
    )
