"""dorabench: fused DoRA, its benchmarks and their results."""

__version__ = "0.4.0"
