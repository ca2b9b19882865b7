"""Text that is tokenized while it streams."""

from .api import TextStream

__all__ = ["TextStream"]
