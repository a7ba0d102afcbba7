"""Arithmetic on shapes, as pure functions. Nothing here is a measurement."""
