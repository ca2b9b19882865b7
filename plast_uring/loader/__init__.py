"""The loader: from a position in the order to a batch, read ahead in the background.

Three words recur in this package. The ring is the buffer that is read into, and it is divided into slots. A chunk is
the rows of several consecutive steps, which fill one slot. docs/architecture.md follows a batch through the modules.
"""

from .loader import Loader

__all__ = ["Loader"]
