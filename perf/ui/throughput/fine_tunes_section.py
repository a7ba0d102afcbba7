"""The top of the Throughput page, for someone who has imported fine-tunes."""

import shlex
from collections.abc import Mapping

import polars as pl
import streamlit as st

from perf import catalog
from perf.errors import InputError
from perf.estimate import jobs
from perf.importers import gpus
from perf.jobs.dry_runs import follow
from perf.store import throughput as queries
from perf.ui import throughput
from perf.ui.kit import access, link, report
from perf.ui.kit.data import snapshot, store
from perf.ui.kit.text import caution, listed
from perf.ui.throughput import charts, fine_tunes
from perf.workload.request import Request
from perf.workload.setting import Row, flags_of


def draw(found: Mapping[str, fine_tunes.Job]) -> None:
    titles = {title: title for title in found}
    answer = st.container()
    title = link.select("tune", "Your runs of", titles) if len(found) > 1 else next(iter(found))
    job, estimate = found[title], {}
    if run := job.anchor:
        models = [fine_tunes.model_of(run), run["model"]]
        estimate = fine_tunes.closest(queries.estimates(snapshot(), models, run["gpu"]), run)
    with answer:
        report.answer(fine_tunes.sentence(title, job, estimate))

    lines = fine_tunes.lines(job, estimate)
    if lines["value"].count():
        report.chart(charts.side_by_side(lines, job.rate), "Your runs, and the estimate for fusing")
    _draw_table(lines, job.rate)
    if run and estimate:
        report.note(*fine_tunes.notes(job, estimate))
    if run and (not estimate or fine_tunes.differences(run, estimate[jobs.OURS], list(fine_tunes.FLAGS))):
        _offer_dry_run(run)


def _draw_table(lines: pl.DataFrame, rate: str) -> None:
    columns = {
        "text": ("Run", None),
        "kind": ("Source", None),
        "value": (throughput.RATES[rate], throughput.FIGURES[rate][1]),
        "time_ms": (throughput.RATES["time_ms"], throughput.FIGURES["time_ms"][1]),
        "vs_lora": ("Against LoRA's time", "{:.2f}×"),
        "peak_gib": ("Peak memory (GiB)", "{:.1f}"),
    }
    cells = pl.DataFrame({title: lines[name] for name, (title, _) in columns.items() if lines[name].count()})
    report.table(cells, {title: form for title, form in columns.values() if form})


def _offer_dry_run(run: Row) -> None:
    flags, gpu = fine_tunes.estimate_flags(run), run["gpu"]
    command = ["dorabench", "estimate", "--gpu", gpu, *flags_of(flags)]
    if gpu not in [card.name for card in jobs.priced_gpus()]:
        choices = gpus.choices(gpu)
        reason = (
            f"it may be {listed(choices).replace(' and ', ' or ')}" if choices else "its rates are not known"
        )
        report.note(
            f"There is no estimate for {gpu}: {reason}. Correct the GPU on the Import page, if it is another."
        )
    elif flags["model"] not in catalog.models():
        report.note(
            f"There is no estimate for these settings, and the catalog does not know {flags['model']}. "
            "Correct the model on the Import page or, if this is its folder or its Hugging Face id, run:"
        )
        report.command(shlex.join(command))
    else:
        report.command(shlex.join(command))
        label = "Estimate with my settings"
        if (
            st.button(label, icon=":material/calculate:", disabled=not access.can_change())
            and access.can_change()
        ):
            _dry_run(flags, gpu)


def _dry_run(flags: Row, gpu: str) -> None:
    bar = st.progress(0.0, "Starting the dry run")
    try:
        wanted = jobs.jobs_for(Request(**flags), jobs.find_gpu(gpu))
        follow(wanted, [gpu], store(), lambda state: bar.progress(state.fraction, state.stage))
    except InputError as error:
        bar.empty()
        caution(str(error))
    else:
        link.drop_cut_off()
        st.rerun()
