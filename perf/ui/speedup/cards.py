"""The figures at the top of the home page. Each card is of one source, which it names."""

from collections.abc import Sequence

from perf.store import runs
from perf.ui.comparisons import ESTIMATED, chart, figure, is_noisy, titles
from perf.ui.kit.data import snapshot
from perf.ui.kit.report import Figure
from perf.ui.kit.text import interval, listed, sentence_case, span
from perf.workload.implementations import implementation
from perf.workload.setting import Row

MAX_CARDS, MAX_NAMED = 3, 2
FORMULA_WORDS = {"adapter": "adapter-only dropout", "peft": "PEFT's own dropout"}


def cards(rows: Sequence[Row], other_formula: Sequence[Row] = (), newest_alone: bool = True) -> list[Figure]:
    """`other_formula` has the same jobs under the other dropout formula.

    Jobs that a person brings need have nothing in common, so the newest speaks alone.
    """
    found, others = [], chart.by_origin(other_formula)
    parts = chart.by_origin(row for row in rows if not (row.get("of") and row["of"]["source"] != "published"))
    for origin, part in parts.items():
        beside = others.get(origin, [])
        if newest_alone and origin in ("yours", "imported"):
            part, beside = part[:1], [row for row in beside if row["run_id"] == part[0]["run_id"]][:1]
        elif origin == ESTIMATED:
            beside = [row for row in beside if not row.get("of")]
        if part := _speaking(part):
            found.append(
                Figure(sentence_case(_value(part)), _meaning(part, _speaking(beside)), _source(part), origin)
            )
    if len(found) > MAX_CARDS:  # the estimate is the one figure for a GPU, and stays
        found = sorted(found, key=lambda card: card.kind in ("measured", "published"))
    return found[:MAX_CARDS]


def _speaking(rows: Sequence[Row]) -> list[Row]:
    """Noisy runs and widened products speak only when nothing else can."""
    timed = [row for row in rows if row["speedup"]]
    return (
        [row for row in timed if not (row["widened"] or is_noisy(row))]
        or [r for r in timed if not is_noisy(r)]
        or timed[:1]
    )


def _value(rows: Sequence[Row]) -> str:
    speedups = [row["speedup"] for row in rows]
    if rows[0]["source"] == ESTIMATED:
        return f"≈{span(speedups, '{:.1f}')}×"
    return f"{span(speedups)}×" if len(rows) > 1 else figure(rows[0])


def _formulas(rows: Sequence[Row]) -> set[str]:
    return {implementation(row["implementation"]).dropout for row in rows if row["dropout"]}


def _meaning(rows: Sequence[Row], beside: Sequence[Row]) -> str:
    ours, baselines = (list(dict.fromkeys(side)) for side in zip(*map(titles, rows), strict=True))
    text = f"{'to compare with' if is_noisy(rows[0]) else 'the speed of'} {listed(baselines)}"
    if rows[0]["source"] == "published":
        return f"Not ours: {listed(ours)}, over {listed(baselines)}"
    if not all(implementation(row["implementation"]).fused for row in rows):
        return f"{text}, for {listed(ours)}"
    if rows[0]["widened"]:
        text += ", partly from widening emulated products"
    if len(formulas := _formulas(rows)) == 1:
        text += f" with {FORMULA_WORDS[min(formulas)]}"
        if len(other := _formulas(beside)) == 1 and other != formulas:
            text += f", and {_value(beside)} with {FORMULA_WORDS[other.pop()]}"
    return text


def _source(rows: Sequence[Row]) -> str:
    first = rows[0]
    what = f"{_some(rows, 'name', 'models')} on {_some(rows, 'gpu', 'kinds of GPU')}"
    if first["source"] == ESTIMATED:
        unchecked = "" if runs.has_fused_on_a_gpu(snapshot()) else " No GPU has run our kernels yet."
        return f"Estimated, not measured, for {what}.{unchecked}"
    if first["source"] == "published":
        return f"Published in “Scaling DoRA” for {what}, at rank {span((row['rank'] for row in rows), '{}')}."
    if len(rows) > 1 or first["shipped"]:
        is_cut = any(row["layers"] for row in rows) and "layer" not in what
        return f"{first['source'].capitalize()} for {what}{', some on their first layers only' if is_cut else ''}."
    ends = (
        f"{first['speedup_low']:.2f}–{first['speedup_high']:.2f}"
        if interval(first["speedup_low"], first["speedup_high"])
        else None
    )
    settings = ", ".join(
        [*(["inference"] if first["phase"] == "inference" else []), f"rank {first['rank'] or 'unknown'}"]
    )
    whose = "Your run" if first["source"] == "measured" else "Your import"
    within = f"95% interval {ends}" if ends else "It has no interval"
    return f"{whose} of {first['created_at']:%b %d, %H:%M} UTC: {what}, {settings}. {within}."


def _some(rows: Sequence[Row], column: str, plural: str) -> str:
    names = list(dict.fromkeys(row[column] or "unknown hardware" for row in rows))
    return listed(names) if len(names) <= (MAX_NAMED if column == "gpu" else 1) else f"{len(names)} {plural}"


def lora_and_memory(rows: Sequence[Row]) -> list[str]:
    """For each source that has them."""
    sentences = []
    for origin, part in chart.by_origin(rows).items():
        part, facts = [row for row in _speaking(part) if not is_noisy(row)], []
        if of_lora := [row["time_ms"] / row["lora_time_ms"] for row in part if row["lora_time_ms"]]:
            facts.append(
                f"{span(of_lora, '{:.1f}' if origin == ESTIMATED else '{:.2f}')}× the time of plain LoRA"
            )
        if peaks := [
            row["peak_mib"] / row["baseline_peak_mib"]
            for row in part
            if row["peak_mib"] and row["baseline_peak_mib"]
        ]:
            facts.append(f"{span((100 * peak for peak in peaks), '{:.0f}')}% of the baseline's peak memory")
        if facts:
            sentences.append(f"{chart.MARKS[origin].title}: {listed(facts)}.")
    return sentences
