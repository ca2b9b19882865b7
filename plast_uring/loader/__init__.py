"""The loader: from a position in the order to a batch, read ahead in the background."""

from .loader import Loader

__all__ = ["Loader"]
