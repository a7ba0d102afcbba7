"""Fused DoRA for PEFT models. See docs/fused-dora.md."""

from perf.dora.hook import FuseReport, fuse, unfuse
from perf.dora.reuse import reuse_norms

__all__ = ["FuseReport", "fuse", "reuse_norms", "unfuse"]
