"""Kept until the pages that import it take `interval` from the kit."""

from perf.ui.kit.text import interval

__all__ = ["interval"]
