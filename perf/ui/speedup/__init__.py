"""The home page: one kind of job at a time, or all results."""
