"""Which text belongs to which lane. Saved states depend on these pure functions, so their results must never change.

The same rule is used at three levels: shuffle some items, lay them end to end by size, and cut out a stretch.

1. The parts of all files are cut into equal stretches, one for each lane.
2. A stretch that ends inside a part takes that fraction of the part's pieces.
3. A stretch that ends inside a piece takes that fraction of the documents in the piece's first window.

`Turns` deals out the documents of that piece's later windows.
"""

import enum
import math
import struct
from collections.abc import Iterator, Mapping, Sequence
from fractions import Fraction
from typing import NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from ..order import _shuffle

_PARTS_PER_LANE = 8  # where files can be cut, a lane draws on about so many places in an epoch

_SIZE_CLASSES = 256
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)  # 2**64 over the golden ratio
_ROOT_TWO = np.uint64(0x6A09E667F3BCC909)  # the fraction of the root of 2, likewise


class Purpose(enum.IntEnum):
    PARTS = 1
    PIECES = 2
    DOCUMENTS = 3
    TURNS = 4


class Stretch(NamedTuple):
    """A range of some whole, in fractions from 0 to 1."""

    low: Fraction
    high: Fraction

    @property
    def is_whole(self) -> bool:
        return self.high - self.low == 1


WHOLE = Stretch(Fraction(0), Fraction(1))


def key(seed: int | None, purpose: Purpose, *numbers: int) -> int | None:
    """The key of one shuffle. A `seed` of None means the stored order, and gives None."""
    if seed is None:
        return None
    return xxhash.xxh3_64_intdigest(struct.pack(f"<{len(numbers) + 2}Q", seed, purpose, *numbers))


def of_lane(lane: int, lanes: int, epoch: int) -> Stretch:
    """A lane's stretch. Lanes move on by one in each epoch, so that none stays where a byte has the most tokens."""
    number = (lane + epoch) % lanes
    return Stretch(Fraction(number, lanes), Fraction(number + 1, lanes))


class Line:
    """Items with sizes of 1 or more, shuffled and laid end to end."""

    def __init__(self, sizes: NDArray[np.int64], key: int | None) -> None:
        self._key = key or 0
        self._items = np.arange(len(sizes))
        if key is not None and len(sizes) > 1:
            self._items = _shuffle.sample_ids("full", len(sizes), key, 1, 1, 0, 0, 1, len(sizes), 0, False)[0]
        self._starts = np.concatenate([[0], np.cumsum(sizes[self._items])]).astype(np.int64)
        self._length = int(self._starts[-1])

    def cut(self, stretch: Stretch, first: int = 0) -> Iterator[tuple[int, int, Stretch]]:
        """What the stretch touches, from place `first` on: the place in the line, the item, and how much of that."""
        low, high = stretch.low * self._length, stretch.high * self._length
        first = max(first, int(self._starts.searchsorted(math.floor(low), "right")) - 1)
        for place in range(first, int(self._starts.searchsorted(math.ceil(high)))):
            start, stop = self._starts[place : place + 2].tolist()
            ends = (Fraction(min(max(end, start), stop) - start, stop - start) for end in (low, high))
            yield place, int(self._items[place]), Stretch(*ends)

    def beginning_in(self, stretch: Stretch) -> list[int]:
        """The items that begin in a stretch, for items that cannot be cut.

        The line is rotated by a random amount first. Otherwise the first stretch would get the most.
        """
        starts = (self._starts[:-1] + self._key % max(1, self._length)) % max(1, self._length)
        low, high = (math.ceil(end * self._length) for end in stretch)
        items: list[int] = self._items[(low <= starts) & (starts < high)].tolist()
        return items

    def among(self, chosen: NDArray[np.bool_]) -> list[int]:
        items: list[int] = self._items[chosen[self._items]].tolist()
        return items


class Turns:
    """Deals the documents of a long piece to the lanes that share it, so that each keeps getting its share of the text.

    If each window were cut by itself, the rounding errors would add up. Lanes that share a compressed file would then
    drift so far apart that each had to decode it. Instead, documents are grouped by size, and those of one group are
    placed around a circle, each a golden angle from the last. A stretch is an arc of the circle. However many documents
    come, every arc has its share of them, give or take a few.
    """

    def __init__(self) -> None:
        self._counts = np.zeros(_SIZE_CLASSES, np.int64)

    def take(self, sizes: NDArray[np.int64]) -> NDArray[np.uint64]:
        """For the piece's next documents: the class of each one's size in the low byte, and above it its turn there."""
        mantissas, exponents = np.frexp(sizes)
        classes = 4 * exponents + (8 * mantissas).astype(np.int64)  # four for each doubling
        order, counts = np.argsort(classes, kind="stable"), np.bincount(classes, minlength=_SIZE_CLASSES)
        turns = np.empty_like(classes)
        turns[order] = np.arange(len(order)) + np.repeat(self._counts - (np.cumsum(counts) - counts), counts)
        self._counts += counts
        taken: NDArray[np.uint64] = (turns * _SIZE_CLASSES + classes).astype(np.uint64)
        return taken

    @staticmethod
    def within(taken: NDArray[np.uint64], stretch: Stretch, key: int | None) -> NDArray[np.bool_]:
        turns, classes = np.divmod(taken, np.uint64(_SIZE_CLASSES))
        # Squared, so that the key moves each class its own way.
        starts = (classes + np.uint64(key or 0)) ** 2 * _ROOT_TWO
        points = ((starts + turns * _GOLDEN) >> np.uint64(2)).astype(np.int64)
        low, high = (math.ceil(end * 2**62) for end in stretch)
        return (low <= points) & (points < high)


class Part(NamedTuple):
    """Every `step`th piece of a file."""

    file: int
    first: int
    step: int


class Parts:
    """What an epoch's line is made of. A file whose pieces are not known is one part."""

    def __init__(self, weights: Sequence[int], pieces: Mapping[int, NDArray[np.int64]], lanes: int) -> None:
        total, self._counts = sum(weights), np.ones(len(weights), np.int64)
        for file, sizes in pieces.items():
            self._counts[file] = max(1, min(len(sizes), -(-_PARTS_PER_LANE * lanes * weights[file] // total)))
        self._ends = np.cumsum(self._counts)
        self.sizes = np.repeat(np.array(weights, np.int64), self._counts)
        for file, sizes in pieces.items():
            step, whole = int(self._counts[file]), max(1, int(sizes.sum()))
            shares = [max(1, weights[file] * int(sizes[first::step].sum()) // whole) for first in range(step)]
            self.sizes[self._ends[file] - step : self._ends[file]] = shares

    def __getitem__(self, number: int) -> Part:
        file = int(self._ends.searchsorted(number, "right"))
        step = int(self._counts[file])
        return Part(file, number - int(self._ends[file]) + step, step)


def groups(lanes: int, global_batch: int) -> int:
    """Every world size that fits divides this number. A lane lies in the group `lane % groups`."""
    return math.gcd(lanes, global_batch)


def lanes_of(rank: int, world_size: int, lanes: int, batch_size: int) -> list[int]:
    count = groups(lanes, batch_size * world_size)
    return [lane for lane in range(lanes) if lane % count * world_size // count == rank]


def positions(first: int, steps: int, rank: int, world_size: int, lanes: int, batch_size: int) -> NDArray[np.int64]:
    """A rank's rows, as [steps, batch_size]. Position p is the next row of lane `p % lanes`.

    A global batch has its positions sorted by group, so the r-th run of its rows comes from lanes that rank r keeps.
    With 4 lanes and 6 rows it is 0 2 4 1 3 5, then 6 8 10 7 9 11: of two ranks, the first has lanes 0 and 2.
    """
    size = batch_size * world_size
    count = groups(lanes, size)
    group, turn = np.divmod(np.arange(rank * batch_size, (rank + 1) * batch_size), size // count)
    found: NDArray[np.int64] = first + size * np.arange(steps)[:, None] + (group - first) % count + turn * count
    return found
