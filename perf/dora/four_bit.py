"""Where pickles made by release 0.1.0 look for this class."""

from perf.dora.layers.four_bit import FusedLinear4bit

__all__ = ["FusedLinear4bit"]
