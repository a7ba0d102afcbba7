"""The Run page: its two forms, and the cards of its jobs."""
