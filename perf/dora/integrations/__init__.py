"""Turning fused DoRA on from the tools that people train with."""
