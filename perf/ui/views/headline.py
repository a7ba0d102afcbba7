"""One sentence: how much faster, than what, on which hardware."""

from collections.abc import Mapping
from html import escape

import polars as pl

from perf.spec.implementations import implementation
from perf.ui.kit.text import listed

MAX_NAMED_DEVICES = 6
PHASES = {"gradient": "computing gradients", "inference": "inference", "step": "a training step"}


def headline(frames: Mapping[str, pl.DataFrame], phase: str, baseline: str) -> str | None:
    """As HTML. None if no row has a speedup."""
    timed = {source: frame.drop_nulls("speedup") for source, frame in frames.items()}
    write = {"measured": _measured, "published": _published, "imported": _imported}
    clauses = [write[source](frame, baseline) for source, frame in timed.items() if len(frame)]
    return f"For {PHASES[phase]}, {'; '.join(clauses)}." if clauses else None


def _measured(frame: pl.DataFrame, baseline: str) -> str:
    # Widened products gain from the CPU, not from fusion, so they speak only when nothing else can.
    like_for_like = frame.filter(~pl.col("widened"))
    caveat = "" if len(like_for_like) else ", partly by widening emulated products to fp32"
    frame = like_for_like if len(like_for_like) else frame
    names = frame["implementation"].unique(maintain_order=True).to_list()
    if "fused" in names:
        names = [name for name in names if name != "fused_reuse"]
    subject = listed(_title(name) for name in names)
    against = _title(baseline)
    return f"{subject} measured {_range(frame)} the speed of {against} on {_hardware(frame)}{caveat}"


def _published(frame: pl.DataFrame, baseline: str) -> str:
    subject = listed(_papers_title(name) for name in frame["implementation"])
    against = _papers_title(baseline)
    return f"the paper reports {_range(frame)} for {subject} over {against} on {_hardware(frame)}"


def _imported(frame: pl.DataFrame, baseline: str) -> str:
    subject = escape(listed(frame["implementation"]))
    return (
        f"imported results show {_range(frame)} for {subject} over {escape(baseline)} on {_hardware(frame)}"
    )


def _title(name: str) -> str:
    return escape(implementation(name).title, quote=False)


def _papers_title(name: str) -> str:
    return escape(implementation(name).published_title or name, quote=False)


def _range(frame: pl.DataFrame) -> str:
    speedups = frame["speedup"].to_list()
    ends = dict.fromkeys(f"{speedup:.2f}" for speedup in (min(speedups), max(speedups)))
    return f"<strong>{'–'.join(ends)}×</strong>"


def _hardware(frame: pl.DataFrame) -> str:
    names = frame["gpu"].fill_null("an unknown device").unique().sort()
    return escape(listed(names)) if len(names) <= MAX_NAMED_DEVICES else f"{len(names)} kinds of device"
