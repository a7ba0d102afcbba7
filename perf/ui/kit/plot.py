"""A chart as a design and its data.

Building an Altair chart takes about 0.1 s, a third of what a click may take. So a design is
built once, and what depends on the data is filled in.
"""

import json
import re
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import altair as alt
import polars as pl


def slot(name: str) -> list[str]:
    """Stands in a design for a list, such as a scale's domain, that `Plot.lists` gives."""
    return [f"slot:{name}"]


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

    def spec(self) -> dict[str, Any]:
        """Vega-Lite, without the data."""
        filled = re.sub(
            r'\["slot:(\w+)"\]', lambda found: json.dumps(list(self.lists[found[1]])), self.design
        )
        return dict(json.loads(filled))

    def chart(self) -> Any:
        return alt.Chart.from_dict(self.spec() | {"data": {"name": "rows"}}).properties(data=self.data)
