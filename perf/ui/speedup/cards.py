"""The figures at the top of the home page. Each card is of one source, which it names."""

from collections.abc import Sequence

from perf.estimate.wording import listed
from perf.ui.comparisons import ESTIMATED, chart, figure, is_on_a_cpu, titles
from perf.ui.kit.report import Figure
from perf.ui.kit.text import TOO_NOISY, sentence_case, span
from perf.workload.implementations import implementation
from perf.workload.setting import Row

MAX_CARDS = 3
FORMULA_WORDS = {"adapter": "adapter-only dropout", "peft": "PEFT's own"}


def cards(rows: Sequence[Row], newest_alone: bool = True) -> list[Figure]:
    """Jobs that a person brings need have nothing in common, so the newest speaks alone."""
    found = []
    for origin, part in chart.by_origin(rows).items():
        if origin == "measured":  # a CPU's gain says little of a GPU's
            part = [row for row in part if row["speedup"] and not is_on_a_cpu(row)] or part
        if part := _speaking(part[:1] if newest_alone and origin in ("yours", "imported") else part):
            found.append(Figure(sentence_case(_value(part)), _meaning(part), _source(part), origin))
    ours = [card for card in found if card.kind != "published"]
    if len(ours) > MAX_CARDS:  # the user's own and the estimate are the figures for their GPU, and stay
        ours = [card for card in ours if card.kind != "measured"]
    return [*ours, *(card for card in found if card.kind == "published")][:MAX_CARDS]


def _speaking(rows: Sequence[Row]) -> list[Row]:
    """Noisy runs and widened products speak only when nothing else can."""
    timed = [row for row in rows if row["speedup"]]
    clear = [row for row in timed if row["interval"] != TOO_NOISY]
    return [row for row in clear if not row["widened"]] or clear or timed[:1]


def _value(rows: Sequence[Row]) -> str:
    speedups = [row["speedup"] for row in rows]
    if rows[0]["source"] == ESTIMATED:
        return f"≈{span(speedups, '{:.1f}')}×"
    return f"{span(speedups)}×" if len(rows) > 1 else figure(rows[0])


def _formula(rows: Sequence[Row]) -> str | None:
    """If they have dropout, and one formula for it."""
    formulas = {implementation(row["implementation"]).options.dropout for row in rows if row["dropout"]}
    return formulas.pop() if len(formulas) == 1 else None


def _meaning(rows: Sequence[Row]) -> str:
    ours, baselines = map(listed, zip(*map(titles, rows), strict=True))
    if rows[0]["source"] == "published":
        return f"for {ours}, over {baselines}. This is not our code."
    text = f"to compare with {baselines}" if _value(rows) == TOO_NOISY else f"the speed of {baselines}"
    if rows[0]["widened"]:
        text += ", partly from widening emulated products"
    if tuned := [row["tuned_time_ms"] / row["time_ms"] for row in rows if row["tuned_time_ms"]]:
        form = "{:.1f}" if rows[0]["source"] == ESTIMATED else "{:.2f}"
        text += f", and {span(tuned, form)}× that of tuned LoRA"
    others = _speaking(
        [
            other
            for row in rows
            if (other := row.get("other_formula")) and _formula([other]) != _formula([row])
        ]
    )
    own, other = _formula(rows), _formula(others)
    if not all(implementation(row["implementation"]).fused for row in rows):
        return f"{text}, for {ours}."
    if not own:
        return f"{text}, with our fusing."
    text += ". This needs adapter-only dropout." if own == "adapter" else ", with the same dropout."
    return f"{text} With {FORMULA_WORDS[other]} it is {_value(others)}." if other and other != own else text


def _source(rows: Sequence[Row]) -> str:
    devices = {"CPU" if is_on_a_cpu(row) else "GPU" for row in rows}
    hardware = _some(rows, "gpu", f"kinds of {listed(sorted(devices))}")
    first, what = rows[0], f"{_some(rows, 'name', 'models')} on {hardware}"
    if first["source"] == ESTIMATED:
        return f"Estimated, not measured, for {what}."
    if first["source"] == "published":
        return f"Published in “Scaling DoRA” for {what}, at rank {span((row['rank'] for row in rows), '{}')}."
    if len(rows) > 1 or first["shipped"]:
        is_cut = any(row["layers"] for row in rows) and "layer" not in what
        return f"{first['source'].capitalize()} for {what}{', some cut to a few layers' if is_cut else ''}."
    facts = [what, f"rank {first['rank'] or 'unknown'}", f"95% interval {first['interval'] or 'unknown'}"]
    if first["phase"] == "inference":
        facts.insert(1, "inference")
    whose = "Your run" if first["source"] == "measured" else "Your import"
    return f"{whose} of {first['created_at']:%b %d, %H:%M} UTC: {', '.join(facts)}."


def _some(rows: Sequence[Row], column: str, plural: str) -> str:
    first, *others = dict.fromkeys(row[column] or "unknown hardware" for row in rows)
    return f"{1 + len(others)} {plural}" if others else str(first)
