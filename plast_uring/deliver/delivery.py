"""`Delivery` takes a filled slot from a reader thread, and gives the caller's thread its batches."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from .._memory import private_memory
from .host import Batches, HostBatches, Views
from .output import Output
from .rows import Rows
from .target import Target


class Delivery:
    """Makes batches on the host. The thread that reads calls these methods, and the consumer what `send` returns."""

    checks_ids = True  # while it makes a batch, where that costs next to nothing

    def __init__(self, output: Output, target: Target) -> None:
        self._output = output
        self._target = target

    def allocate(self, size: int) -> NDArray[np.uint8]:
        """Page-aligned memory for the ring."""
        return private_memory(size)

    def adopt(self, slots: Sequence[NDArray[np.uint8]]) -> None:
        """Learn how the ring is cut."""

    def reclaim(self, slot: NDArray[np.uint8]) -> None:
        """Return once a slot that the consumer gave back may be written."""

    def send(self, slot: NDArray[np.uint8], rows: Rows) -> Batches:
        """Pass on rows that are complete."""
        return (Views if rows.is_view else HostBatches)(self._output, self._target, rows)

    def close(self) -> None:
        """Call this only when nothing reads into the ring any more."""
