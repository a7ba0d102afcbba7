"""Modules whose adapted layers run together: gated MLPs, and those in which several layers read one input."""
