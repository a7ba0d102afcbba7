"""Stored rows beside their baseline. Every speedup that a page shows of a stored result comes from here."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pyarrow as pa

from perf.store.database import Snapshot
from perf.workload.implementations import BASELINES, LINEUPS, LORA

PAIRS = Path(__file__).with_name("pairs.sql").read_text(encoding="utf-8")
FIRST_OF_EACH_RUN = (
    "QUALIFY row_number() OVER (PARTITION BY pair_key ORDER BY list_position($baselines, implementation)) = 1"
)
LEADERBOARD_RANK = 384
AT_THE_LEADERBOARDS_RANK = f"(source != 'published' OR rank = {LEADERBOARD_RANK})"
# The shipped single layers and widened products say little about a real job.
WITHOUT_EXTRAS = "NOT (shipped AND (model LIKE 'linear-%' OR backend IS NOT DISTINCT FROM 'torch_widened'))"


@dataclass(frozen=True)
class Selection:
    implementations: Sequence[str]
    baselines: Sequence[str] = BASELINES  # each run is set against the first that it has
    # By column, the values that pass. None among them stands for NULL, and no values at all pass everything.
    where: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    conditions: Sequence[str] = ()  # of this module's constants


def pairs(store: Snapshot, selection: Selection, most: int) -> pa.Table:
    """The fastest first, but widened products last.

    Of more than `most` speedups of one source only the two ends are kept; `matches` counts all.
    """
    where = {column: list(values) for column, values in selection.where.items() if values}
    conditions = [
        f'("{name}" IN ${name} OR "{name}" IS NULL)' if None in values else f'"{name}" IN ${name}'
        for name, values in where.items()
    ]
    sql = PAIRS.format(
        conditions=" AND ".join(["true", *conditions, *selection.conditions]),
        first_of_each_run=FIRST_OF_EACH_RUN if len(selection.baselines) > 1 else "",
    )
    names = {"implementations": list(selection.implementations), "baselines": list(selection.baselines)}
    against_lora = list(LINEUPS[LORA][1:]) if len(selection.baselines) > 1 else [""]
    return store.query(sql, where | names | {"most": most, "against_lora": against_lora})
