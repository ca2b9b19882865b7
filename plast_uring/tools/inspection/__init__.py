"""Seeing inside a dataset. `Inspector` gives plain data, which `terminal` and `page` lay out."""

from .inspector import Inspector

__all__ = ["Inspector"]
