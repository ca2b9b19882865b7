"""Epochs whose size changes as the data grows."""

import bisect
import itertools
from collections.abc import Iterable
from typing import NamedTuple


class Cursor(NamedTuple):
    """A place in the global order: `position` samples of `epoch` have been handed out, over all ranks."""

    epoch: int
    position: int


class Edition(NamedTuple):
    """A source at one of its sizes. It serves from `first_epoch` on, until the source's next edition does."""

    first_epoch: int
    windows: int  # what the shuffle moves: samples, or with `max_seq_len` runs of them
    rows: int
    number: int  # by which a draw names it


class Epochs:
    """Converts between a cursor and a count over all epochs. It stores only the epochs at which the size changes."""

    def __init__(self, changes: Iterable[tuple[int, int]]) -> None:
        """Each change is an epoch, the first of which is 0, and the size from there on."""
        self._firsts, self._sizes = zip(*changes, strict=True)
        spans = zip(itertools.pairwise(self._firsts), self._sizes, strict=False)
        self._before = [0, *itertools.accumulate((stop - first) * size for (first, stop), size in spans)]

    def size(self, epoch: int) -> int:
        return int(self._sizes[bisect.bisect_right(self._firsts, epoch) - 1])

    def total(self, cursor: Cursor) -> int:
        """The count of everything before a cursor, over all epochs."""
        i = bisect.bisect_right(self._firsts, cursor.epoch) - 1
        return int(self._before[i] + (cursor.epoch - self._firsts[i]) * self._sizes[i] + cursor.position)

    def cursor(self, total: int) -> Cursor:
        """The reverse of `total`. The end of an epoch counts as the start of the next."""
        i = bisect.bisect_right(self._before, total) - 1
        epochs, position = divmod(total - self._before[i], self._sizes[i])
        return Cursor(self._firsts[i] + epochs, position)
