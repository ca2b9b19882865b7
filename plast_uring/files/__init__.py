"""Bytes, wherever they lie: on a local disk or behind a URL."""
