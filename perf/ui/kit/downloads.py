"""A page's report as files."""

import io
from typing import Any

import polars as pl
from markupsafe import Markup, escape

from perf.formats import Format, escape_markdown, print_rows
from perf.ui.kit import markup
from perf.ui.kit.plot import Plot
from perf.ui.kit.report import Kind, Report

CHART_WIDTH = 560


def frame_of(report: Report) -> pl.DataFrame:
    return pl.concat(report.downloaded, how="diagonal_relaxed")


def as_csv(report: Report) -> bytes:
    # Without the byte-order mark Excel reads UTF-8 as a legacy code page.
    return _text(frame_of(report), Format.csv).encode("utf-8-sig")


def as_parquet(report: Report) -> bytes:
    frame_of(report).write_parquet(file := io.BytesIO())
    return file.getvalue()


def as_markdown(report: Report, url: str) -> str:
    """A chart becomes a table of its figures."""
    parts = [f"# {report.title}"]
    for kind, content in report.blocks:
        match kind:
            case "heading":
                parts.append(f"## {content}")
            case "answer":
                parts.append(escape_markdown(escape(content).striptags()))
            case "note":
                parts.append(escape_markdown(content))
            case "command":
                parts.append("\n".join(f"    {line}" for line in content.splitlines()))
            case "chart":
                plot, description = content
                parts += [f"{escape_markdown(description)}:", _text(plot.figures(), Format.markdown).rstrip()]
            case "html":
                parts.append(_text(content[1], Format.markdown).rstrip())
    return "\n\n".join([*parts, f"From dorabench: <{url}>\n"])


def as_html(report: Report, url: str) -> str:
    """Charts are SVG, so the file has no script and needs no network."""
    blocks = [(kind, _as_markup(kind, content)) for kind, content in report.blocks]
    return str(markup.templates.document(report.title, markup.STYLE, blocks, url))


def _as_markup(kind: Kind, content: Any) -> Any:
    if kind == "chart":
        return _svg(content[0])
    return content[0] if kind == "html" else content


def _text(frame: pl.DataFrame, form: Format) -> str:
    print_rows(frame.columns, frame.to_dicts(), form, file := io.StringIO())
    return file.getvalue()


def _svg(plot: Plot) -> Markup:
    import vl_convert  # a whole JavaScript engine, which only a download needs

    spec = plot.spec() | {"width": CHART_WIDTH, "data": {"values": plot.data.to_dicts()}}
    return Markup(vl_convert.vegalite_to_svg(spec))
