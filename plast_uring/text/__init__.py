"""Documents in: a reader for each text format."""
