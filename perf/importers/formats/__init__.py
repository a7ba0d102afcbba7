"""One outside format a file. Each `read` returns a `ParsedFile`."""
