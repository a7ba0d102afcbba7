"""Does it help at my size?"""

from itertools import cycle

import polars as pl
import streamlit as st

from perf.spec.workload import tokens_label
from perf.ui.kit import link, report
from perf.ui.kit.data import snapshot
from perf.ui.views import run_form, size_charts, size_maps, sizes, view

report.title("Does it help at my size?")
answer = st.container()
chosen = view.draw(with_rank=False)
selection = chosen.selection()
found = sizes.setups(snapshot(), selection)
setups = sizes.listed_setups(found, link.values("setup"))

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
else:
    wide, middle, narrow = st.columns([7, 2, 3])
    with wide:
        labels = {key: sizes.setup_label(row) for key, row in setups.items()}
        setup = setups[link.select("setup", "Set-up", labels, resets=["cell"])]
    frame = sizes.cells(snapshot(), setup, chosen.baseline)
    own = frame.filter(implementation=setup["implementation"])
    report.rows(frame)
    with answer:
        report.answer(sizes.sentence(own, setup, chosen.baseline))

    with middle:
        more_ranks = own["rank"].n_unique() > own["seq_len"].n_unique()
        against = link.select("against", "Against", size_charts.AXES, "rank" if more_ranks else "seq_len")
    with narrow:
        cells = {f"{r}x{t}": f"rank {r}, {tokens_label(t)}" for r, t in own.select("rank", "seq_len").rows()}
        size = link.select("cell", "Through", cells, list(cells)[len(cells) // 2])
    at = dict(zip(("rank", "seq_len"), map(int, size.split("x")), strict=True))
    fixed = "rank" if against == "seq_len" else "seq_len"

    line = frame.filter(pl.col(fixed) == at[fixed], status="ok")
    for column, (metric, name) in zip(st.columns(3), size_charts.METRICS.items(), strict=True):
        if line[metric].count():
            with column:
                report.chart(size_charts.curves(line, metric, against), f"{name} against {against}")
    report.note(
        f"At {f'rank {at[fixed]}' if fixed == 'rank' else tokens_label(at[fixed])}. Speedup is over "
        f"{chosen.baseline}, and each size is one run. lora and matmuls are not DoRA: they are the price to "
        "beat."
    )

    left, right = st.columns(2, gap="large")
    with left:
        report.heading("Speedup by rank and tokens")
        size_maps.draw_rank_by_tokens(own, setup, chosen.baseline)
        report.note(
            "With 95% intervals. Red cells lose. A cell opens its result, and a + the form to measure it."
        )
    with right:
        report.heading("Time against memory")
        points = sizes.with_pareto_front(frame.filter(**at))
        if len(points):
            report.chart(size_charts.pareto(points), "Time against peak memory, with the Pareto front")
        report.note(
            f"At {cells[size]}. Ringed points are the Pareto front: no other DoRA beats them in both."
        )

    report.heading("Speedup by model and GPU")
    means = sizes.by_model_and_gpu(found)
    report.rows(means.select("source", "model", "gpu", "speedup", "matched", "total"), downloaded=False)
    maps = means.partition_by("source", "implementation", as_dict=True)
    for side, ((source, implementation), part) in zip(cycle(st.columns(2, gap="large")), maps.items()):
        with side:
            report.note(f"{source.capitalize()}: {implementation} over {chosen.baseline}")
            # What others have published and we have not measured shows as gaps in our map.
            size_maps.draw_model_by_gpu(part, means if source == "measured" else part, chosen.baseline)
    report.note(
        "Each cell is a geometric mean over n of its N configurations: those where both ran, in one run. "
        "Cells may cover different ranks and lengths. In the paper's rows, peft is its copy of PEFT 0.18's "
        "norm."
    )
