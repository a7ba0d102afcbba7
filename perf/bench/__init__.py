"""Benchmarks. `progress`, `hardware`, `stack` and `dry` are imported without torch, by commands and pages."""
