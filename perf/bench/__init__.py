"""Benchmarks. `workload`, `request` and `progress` never import torch, so the dashboard can use them."""
