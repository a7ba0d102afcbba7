"""Fused DoRA for PEFT models. See docs/fused-dora.md."""

from perf.dora.hook import FuseReport, fuse, unfuse
from perf.dora.reuse import reuse_norms
from perf.dora.trainer import ReuseNormsCallback

__all__ = ["FuseReport", "ReuseNormsCallback", "fuse", "reuse_norms", "unfuse"]
