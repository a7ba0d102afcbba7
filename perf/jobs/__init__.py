"""Runs in processes of their own, queued per device. Nothing here imports torch."""
