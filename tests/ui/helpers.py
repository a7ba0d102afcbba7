"""Reading what scripts.visitor was sent."""

import re
from html import unescape

import pyarrow as pa

TYPICAL = {"model": "Llama-3.1-8B", "gpu": "H100", "precision": "bf16", "rank": 16, "seq_len": 2048}
TYPICAL |= {"grad_accum": 4, "loss_tokens": 2048, "dropout": 0.05, "checkpointing": True, "backend": "triton"}


def samples(**times):
    return {name: [ms, 1.01 * ms, 1.02 * ms] for name, ms in times.items()}


def timed(speedup):
    return {"peft": [10.0 * speedup, 10.1 * speedup], "fused": [10.0, 10.1]}


def text(drawn):
    return unescape(drawn.text())


def answer(drawn):
    return " ".join(re.findall(r'<p class="answer">(.*?)</p>', text(drawn)))


def cards(drawn):
    """Each one's value, meaning and source."""
    return re.findall(r"<strong>(.*?)</strong> <span>(.*?)</span> <small>(.*?)</small>", text(drawn))


def chart_rows(drawn):
    return [
        pa.ipc.open_stream(chart.data.data).read_all().to_pylist()
        for chart in drawn.of_kind("vega_lite_chart")
    ]


def points(drawn):
    """Those of the first chart that can be clicked."""
    return [row for rows in chart_rows(drawn)[:1] for row in rows if row["url"]]


def map_cells(drawn):
    """Each one's link and figure."""
    return re.findall(r'<a href="([^"]*)">\s*<strong>(.*?)</strong>', text(drawn))


def table_rows(drawn):
    """Of every table: each row's cells by their titles, and its link under Open."""
    rows = re.findall(r"<tr>(.*?)</tr>", text(drawn), re.DOTALL)
    cells = r'data-title="(.*?)".*?>(.*?)<'
    return [dict(re.findall(cells, row), Open="".join(re.findall(r'href="(.*?)">Open', row))) for row in rows]


def page_links(drawn):
    """By label, the menu's too."""
    return {link.label: f"/{link.page}?{link.query_string}" for link in drawn.of_kind("page_link")}


def commands(drawn):
    return [part.code_text for part in drawn.of_kind("code") if part.code_text.startswith("dorabench ")]


def shared_link(drawn):
    (link,) = [part.code_text for part in drawn.of_kind("code") if part.code_text.startswith("http")]
    return link


def warnings(drawn):
    return [alert.body for alert in drawn.of_kind("alert") if alert.format in (alert.WARNING, alert.ERROR)]
