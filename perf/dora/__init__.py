"""Fused DoRA for PEFT models. See docs/fused-dora.md."""

from perf.dora.fusing import fuse, unfuse
from perf.dora.integrations.trainer import FuseCallback, ReuseNormsCallback
from perf.dora.measuring.comparison import Comparison
from perf.dora.measuring.measure import measure
from perf.dora.report import FuseReport, RunReport, what_ran
from perf.dora.reuse import reuse_norms

__all__ = [
    "Comparison",
    "FuseCallback",
    "FuseReport",
    "ReuseNormsCallback",
    "RunReport",
    "fuse",
    "measure",
    "reuse_norms",
    "unfuse",
    "what_ran",
]
