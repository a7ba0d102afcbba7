"""The parts that the dashboard's pages are made of. Nothing here imports torch."""
