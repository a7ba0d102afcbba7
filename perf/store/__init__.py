"""Results on disk and their views. Only `database` imports DuckDB, so a bare GPU node can still write."""
