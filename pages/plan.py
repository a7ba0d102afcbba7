"""Will it fit, how long will it take, and what will it cost?"""

import polars as pl
import streamlit as st

from perf.estimate import answer
from perf.spec.request import SETTINGS
from perf.store.evidence import StoredEvidence
from perf.ui.kit import report
from perf.ui.kit.data import snapshot
from perf.ui.views import plan_charts, plan_form


def edge(result: dict[str, int | None], name: str, limit: str) -> str:
    value = result[name]
    return "none" if value is None else f"{value:,}{'+' * (value == SETTINGS[limit].maximum)}"


report.title("Will it fit, and what will it cost?")
top = st.container()
question = plan_form.draw()

if question:
    result = answer.answer(question, StoredEvidence(snapshot()))
    parts = plan_charts.memory_frame(result)
    nested = ("notes", "memory_error", "time_error")
    report.rows(pl.DataFrame([{name: value for name, value in result.items() if name not in nested}]))
    with top:
        report.answer(answer.sentence(question, result))
        chart = plan_charts.memory_chart(parts, result["capacity_mib"] / 1024)
        report.chart(chart, "Estimated memory per GPU, by part, against the capacity")
        edges = {"Fewest GPUs": result["fewest_gpus_layout"] or "none"}
        if not result["peak_is_lower_bound"]:
            edges |= {"Largest rank": edge(result, "largest_rank", "rank")} if result["rank"] else {}
            edges["Longest sequence"] = edge(result, "longest_seq_len", "seq_len")
        if rate := result["tokens_per_s_per_gpu"]:
            edges["Tokens/s per GPU"] = f"{rate:,.0f}"
        report.table(pl.DataFrame({f"{name}, estimated": [value] for name, value in edges.items()}))
        report.note(*result["notes"])

    left, right = st.columns([1, 2], gap="large")
    with left:
        report.heading("The estimate by part")
        report.table(parts.rename({"part": "Part", "estimated_gib": "GiB"}), {"GiB": "%,.2f"})
    with right:
        report.heading("Its error against stored peaks")
        if checks := answer.memory_checks(question, StoredEvidence(snapshot())):
            report.chart(
                plan_charts.error_chart(pl.DataFrame(checks)), "The estimate's error for each stored peak"
            )
            report.note(
                f"Each stored peak of {result['implementation']} with a known shape. The paper's peaks "
                "include a vision tower, which the estimate leaves out."
            )
        else:
            report.note(
                f"No peak of {result['implementation']} is stored. Run or import one, and it appears here."
            )
