"""A chart as a design and its data.

Building an Altair chart takes about 0.1 s, a third of what a click may take. So a design is
built once, and what depends on the data is filled in.
"""

import json
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import altair as alt
import polars as pl

SLOT = "slot to fill"


def slot(name: str) -> list[str]:
    """Stands in a design for a list, such as a scale's domain, that `Plot.lists` gives."""
    return [SLOT, name]


def design(build: Callable[..., alt.TopLevelMixin]) -> Callable[..., str]:
    """For a function that builds a chart without data."""

    @lru_cache(maxsize=64)
    def built(*arguments: Hashable) -> str:
        # Validation takes as long again, and the browser tests draw every design.
        spec = build(*arguments).properties(data=alt.NamedData("rows")).to_dict(validate=False)
        # The config is Altair's default size, which would override the page's.
        return json.dumps({key: value for key, value in spec.items() if key not in ("data", "config")})

    return built


@dataclass(frozen=True)
class Plot:
    design: str
    data: pl.DataFrame
    lists: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    row_pixels: int | None = None

    def spec(self) -> dict[str, Any]:
        """Vega-Lite, without the data."""

        def filled(node: dict[str, Any]) -> dict[str, Any]:
            for key, value in node.items():
                if isinstance(value, list) and value[:1] == [SLOT]:
                    node[key] = list(self.lists[value[1]])
            return node

        height = {"height": {"step": self.row_pixels}} if self.row_pixels else {}
        return dict(json.loads(self.design, object_hook=filled) | height)

    def figures(self) -> pl.DataFrame:
        """What the marks and their tooltips say, for where a chart cannot be drawn."""
        spec = self.spec()
        titles: dict[str, str] = {}
        for layer in [spec, *spec.get("layer", ())]:
            encoding = layer.get("encoding", {})
            tooltips = encoding.get("tooltip", [])
            tooltips = tooltips if isinstance(tooltips, list) else [tooltips]
            # Tooltips name a row themselves, unless they are all numbers.
            named = any(entry.get("type") == "nominal" for entry in tooltips)
            for entry in [*([] if named or not tooltips else [encoding.get("y", {})]), *tooltips]:
                if entry.get("field") in self.data.columns:
                    titles.setdefault(entry["field"], entry.get("title") or entry["field"])
        shown = self.data.select(list(titles) or self.data.columns)
        # A row's label begins with a number that is not drawn.
        plain = pl.selectors.string().str.replace(r"^\d+\n", "").str.replace_all("\n", " ")
        return shown.with_columns(plain).rename(titles if len(set(titles.values())) == len(titles) else {})
