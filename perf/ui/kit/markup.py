"""The dashboard's own HTML, from templates that escape what they are given."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import polars as pl
from jinja2 import Environment, FileSystemLoader
from markupsafe import Markup

from perf.formats import readable

HERE = Path(__file__).parent
STYLE = Markup((HERE / "style.css").read_text(encoding="utf-8"))
SORTING = Markup("<script>{}</script>").format(Markup((HERE / "sort_rows.js").read_text(encoding="utf-8")))
_environment = Environment(
    loader=FileSystemLoader(HERE), autoescape=True, trim_blocks=True, lstrip_blocks=True
)
templates: Any = _environment.get_template("templates.html").module


def as_text(frame: pl.DataFrame, formats: Mapping[str, str]) -> pl.DataFrame:
    """`formats` has a format string for some columns, as in {:.2f}×."""

    def text(name: str, value: Any) -> str:
        return formats[name].format(value) if name in formats and value is not None else readable(value)

    return pl.DataFrame(
        pl.Series(name, [text(name, value) for value in frame[name].to_list()], pl.String)
        for name in frame.columns
    )


def table(frame: pl.DataFrame, formats: Mapping[str, str], urls: Sequence[str] = ()) -> Markup:
    """A column is aligned and sorted as numbers if it holds them, or has a format."""
    columns = [
        {"name": name, "numeric": kind.is_numeric() or name in formats} for name, kind in frame.schema.items()
    ]
    return Markup(templates.table(columns, as_text(frame, formats).rows(), urls))
