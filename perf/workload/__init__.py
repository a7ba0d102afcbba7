"""The vocabulary that every other package shares: what can be measured, and how. It never imports torch."""
