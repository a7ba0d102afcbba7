"""The dashboard's own HTML, from templates that escape what they are given."""

from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader
from markupsafe import Markup

HERE = Path(__file__).parent
STYLE = Markup((HERE / "style.css").read_text(encoding="utf-8"))
SORTING = Markup("<script>{}</script>").format(Markup((HERE / "sort_rows.js").read_text(encoding="utf-8")))
_environment = Environment(
    loader=FileSystemLoader(HERE), autoescape=True, trim_blocks=True, lstrip_blocks=True
)
templates: Any = _environment.get_template("templates.html").module
