"""The tables of a Markdown document, such as a README."""

import html
import re
from collections.abc import Iterator
from itertools import takewhile

from perf.importers import grid
from perf.importers.grid import Grid
from perf.importers.parsed import limit_rows

# The line of dashes under a table's header.
RULE = re.compile(r"^(?=[^\n]*\|)(?=[^\n]*-)[-|: ]++$", re.MULTILINE)
DECORATION = re.compile(r"\*\*|(?<!\w)__|__(?!\w)|`|\[\^\w+\]|<sup>[^<]*</sup>|</?(b|i|em|strong|code)>")
LINK = re.compile(r"\[([^\[\]]*)\]\([^()]*\)")


def tables(text: str) -> Iterator[Grid]:
    lines = text.split("\n")
    for place in (place for place, line in enumerate(lines) if place and RULE.match(line)):
        body = takewhile(lambda number: "|" in lines[number], range(place + 1, len(lines)))
        rows = {number + 1: _cells(lines[number]) for number in (place - 1, *body)}
        limit_rows(len(rows) - 1)
        if any(rows[place]):
            yield grid.from_rows(rows, ".")


def _cells(line: str) -> list[str]:
    line = re.sub(r"<br ?/?>", " ", DECORATION.sub("", LINK.sub(r"\1", line))).strip()
    cells = re.split(r"(?<!\\)\|", re.sub(r"^\||(?<!\\)\|$", "", line))
    return [html.unescape(re.sub(r"\\(\W|_)", r"\1", cell)).strip() for cell in cells]
