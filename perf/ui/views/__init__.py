"""Each page's own frames, charts and forms."""
