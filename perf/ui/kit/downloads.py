"""A page's report as files."""

import io
import re
from html import escape, unescape

import polars as pl

from perf.formats import Format, escape_markdown, print_rows, readable
from perf.ui.kit.plot import Plot
from perf.ui.kit.report import Report

CHART_WIDTH = 560
STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #222; background: #fff; margin: 2rem auto;
       max-width: 72rem; padding: 0 1rem }
table { border-collapse: collapse; font-size: 0.875rem; margin: 1rem 0 }
th, td { padding: 0.25rem 0.6rem; border-bottom: 1px solid #ddd; text-align: left }
pre { white-space: pre-wrap }
div { overflow-x: auto }
svg { max-width: 100%; height: auto }
small { display: block; color: #555 }
"""


def frame_of(report: Report) -> pl.DataFrame:
    return pl.concat(report.frames, how="diagonal_relaxed")


def as_csv(report: Report) -> bytes:
    # Without the byte-order mark Excel reads UTF-8 as a legacy code page.
    return _text(frame_of(report), Format.csv).encode("utf-8-sig")


def as_parquet(report: Report) -> bytes:
    frame_of(report).write_parquet(file := io.BytesIO())
    return file.getvalue()


def as_markdown(report: Report, url: str) -> str:
    parts = [f"# {report.title}"]
    for kind, content in report.blocks:
        match kind:
            case "heading":
                parts.append(f"## {content}")
            case "answer":
                parts.append(escape_markdown(unescape(re.sub("</?strong>", "", content))))
            case "note":
                parts.append(escape_markdown(content))
            case "command":
                parts.append("\n".join(f"    {line}" for line in content.splitlines()))
            case "table" | "html":
                parts.append(_text(content if kind == "table" else content[1], Format.markdown).rstrip())
    return "\n\n".join([*parts, f"From dorabench: <{url}>\n"])


def as_html(report: Report, url: str) -> str:
    """Charts are SVG, so the file has no script and needs no network."""
    parts = [f"<h1>{escape(report.title)}</h1>"]
    for kind, content in report.blocks:
        match kind:
            case "heading":
                parts.append(f"<h2>{escape(content)}</h2>")
            case "answer":
                parts.append(f"<p>{content}</p>")
            case "note":
                parts.append(f"<small>{escape(content)}</small>")
            case "command":
                parts.append(f"<pre>{escape(content)}</pre>")
            case "chart":
                parts.append(f"<div>{_svg(content)}</div>")
            case "table":
                parts.append(f"<div>{_html_table(content)}</div>")
            case "html":
                parts.append(content[0])
    parts.append(f'<p><a href="{escape(url)}">This view in dorabench</a></p>')
    head = f'<meta charset="utf-8"><title>{escape(report.title)}</title><style>{STYLE}</style>'
    return f'<!doctype html><html lang="en"><head>{head}</head><body>{"".join(parts)}</body></html>'


def _text(frame: pl.DataFrame, form: Format) -> str:
    print_rows(frame.columns, frame.to_dicts(), form, file := io.StringIO())
    return file.getvalue()


def _svg(plot: Plot) -> str:
    import vl_convert  # a whole JavaScript engine, which only a download needs

    return vl_convert.vegalite_to_svg(
        plot.spec() | {"width": CHART_WIDTH, "data": {"values": plot.data.to_dicts()}}
    )


def _html_table(frame: pl.DataFrame) -> str:
    head = "".join(f"<th>{escape(name)}</th>" for name in frame.columns)
    lines = ("".join(f"<td>{escape(readable(cell))}</td>" for cell in row) for row in frame.rows())
    return f"<table><tr>{head}</tr>{''.join(f'<tr>{line}</tr>' for line in lines)}</table>"
