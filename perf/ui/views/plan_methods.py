"""The top of the Plan page: the methods side by side, the GPUs that fit, and the line to turn fusion on."""

from collections.abc import Sequence
from dataclasses import asdict

import polars as pl
import streamlit as st

from perf.estimate import alternatives, jobs, timing, wording
from perf.estimate.alternatives import Alternative
from perf.estimate.evidence import Evidence
from perf.estimate.memory import TIGHT_SHARE
from perf.estimate.question import Question
from perf.ui.kit import report
from perf.ui.kit.text import listed, title_of
from perf.workload.settings import settings_labels

SMALLEST_GPUS = 6
EVERY_GPU_ALIKE = (
    "Every GPU is taken to run CUDA's path, with flash attention and our Triton kernels. A T4, a V100 or a "
    "card that is not NVIDIA's may fall short of that."
)


def draw_side_by_side(question: Question, methods: Sequence[Alternative], store: Evidence) -> None:
    work = question.scenario.workload
    report.figures([_figure(method, bool(work.dropout)) for method in methods])
    report.rows(pl.DataFrame(map(asdict, methods)).rename({"peak_mib": "estimated_mib"}), digested=False)
    times = alternatives.timings(question, store)
    report.note(
        f"For {', '.join(settings_labels(vars(work)))}.",
        *dict.fromkeys(f"The time is from {time.basis}." for time in times),
        *dict.fromkeys(note for time in times for note in time.notes),
        *wording.memory_saved({method.implementation: method.peak_mib for method in methods}, vars(work)),
        *["Give a price to see the cost."] * (question.price is None and bool(times)),
    )


def _figure(method: Alternative, has_dropout: bool) -> report.Figure:
    facts = [f"{_verdict(method)}: {method.peak_mib / 1024:,.1f} GiB, estimated."]
    value = "No time yet" if method.fits else "Does not fit"
    if method.fits and method.step_ms:
        step = wording.duration(method.step_ms / 1000)
        value = wording.duration(3600 * method.hours) if method.hours else step
        facts += [f"{step} a step, {method.time_source}."]
        facts += [f"It costs {method.cost:,.2f}."] if method.cost is not None else []
    titles = {jobs.OURS: "Fused, PEFT's exact dropout" if has_dropout else "Fused DoRA"}
    title = titles.get(method.implementation) or title_of(method.implementation)
    return report.Figure(value, title, " ".join(facts), method.time_source or timing.ESTIMATED)


def _verdict(method: Alternative) -> str:
    if not method.fits:
        return "Too large"
    return "Tight" if method.peak_mib > TIGHT_SHARE * method.capacity_mib else "Fits"


def draw_gpus(question: Question, store: Evidence) -> None:
    report.heading("The GPUs on which it fits")
    pairs = list(map(alternatives.baseline_and_ours, alternatives.on_each_gpu(question, store)))
    if not pairs:
        report.note(
            "None of the catalog. A 4-bit base, a fused loss, a shorter sequence or more GPUs may help."
        )
        return
    timed = [pair for pair in pairs if pair[1].step_ms] or pairs
    _draw_table(timed[:SMALLEST_GPUS])
    if larger := [pair for pair in pairs if pair not in timed[:SMALLEST_GPUS]]:
        with st.expander(f"{len(larger)} more: {listed(ours.gpu for _, ours in larger)}"):
            _draw_table(larger)
    report.note(EVERY_GPU_ALIKE)


def _draw_table(pairs: Sequence[tuple[Alternative, Alternative]]) -> None:
    def hours(method: Alternative) -> float | None:
        return method.hours if method.fits else None

    rows = [
        {
            "GPU": ours.gpu + ", in fp16" * (ours.precision == "fp16"),
            "GiB": ours.capacity_mib / 1024,
            "Memory": _verdict(ours) + ", only when fused" * (not peft.fits),
            "PEFT's DoRA (hours)": hours(peft),
            "Fused (hours)": hours(ours),
            "Speedup": peft.step_ms / ours.step_ms if peft.fits and peft.step_ms and ours.step_ms else None,
            "Times are": " and ".join(dict.fromkeys(filter(None, [peft.time_source, ours.time_source]))),
        }
        for peft, ours in pairs
    ]
    formats = {
        "GiB": "{:,.0f}",
        "PEFT's DoRA (hours)": "{:,.1f}",
        "Fused (hours)": "{:,.1f}",
        "Speedup": "{:.1f}×",
    }
    report.table(pl.DataFrame(rows), formats)


def draw_switch(question: Question) -> None:
    report.heading("Turn it on")
    work = question.scenario.workload
    if work.phase == "inference":
        report.command(
            "from perf.dora import fuse, reuse_norms\nfuse(model)\nwith reuse_norms(model): ...",
            language="python",
        )
        return
    report.command(wording.switch_line(bool(work.dropout)), language="python")
    if work.dropout:
        report.note(
            "This is adapter-only dropout, as in torchtune and axolotl, and the fused time in the sentence "
            "and the table above. With no argument it keeps PEFT's exact dropout."
        )
