"""Where pickles made by release 0.1.0 look for this class."""

from perf.dora.layers.linear import FusedLinear

__all__ = ["FusedLinear"]
