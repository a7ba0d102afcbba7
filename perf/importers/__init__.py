"""Outside results into the store: one format a file, and `staging` for what they share."""
