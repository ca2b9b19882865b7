"""Which tokens, or which documents, of some shards belong to a dataset."""

from collections.abc import Iterable
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

Numbers = NDArray[np.int64]


class Selection:
    """A sorted set of numbers, kept as ranges.

    An *outer* number is a member of the set, and an *inner* number is a member's index. In the selection of 3, 4, 8, 9,
    the inner number 2 stands for the outer number 8.
    """

    def __init__(self, starts: ArrayLike, lengths: ArrayLike) -> None:
        """Empty ranges are dropped, and those that touch are joined."""
        lengths = np.asarray(lengths, np.int64)
        starts, lengths = np.asarray(starts, np.int64)[lengths > 0], lengths[lengths > 0]
        begins = np.flatnonzero(starts != np.append(-1, starts + lengths)[:-1])
        self.inner: Numbers = np.append(0, np.cumsum(lengths))[np.append(begins, len(lengths))]  # and then the total
        self.outer: Numbers = starts[begins]
        self.lengths: Numbers = np.diff(self.inner)
        self.size = int(self.inner[-1])

    @classmethod
    def joined(cls, parts: "list[Selection]", shifts: list[int]) -> Self:
        starts = [part.outer + shift for part, shift in zip(parts, shifts, strict=True)]
        return cls(np.concatenate(starts), np.concatenate([part.lengths for part in parts]))

    def outer_of(self, inner: Any) -> Any:
        """Turn an inner number, or an array of them, into outer ones."""
        ranges = self.inner[:-1].searchsorted(inner, "right") - 1
        return self.outer[ranges] + (inner - self.inner[ranges])

    def count_before(self, outer: Any) -> Any:
        """How many of its numbers lie below an outer one, or below each of an array."""
        if not self.size:
            return outer * 0
        ranges = np.maximum(self.outer.searchsorted(outer, "right") - 1, 0)
        return self.inner[ranges] + np.clip(outer - self.outer[ranges], 0, self.lengths[ranges])

    def cut(self, starts: Numbers, lengths: Numbers) -> tuple[NDArray[Any], ...]:
        """Cut inner ranges, none of them empty, into outer ones.

        Each of those comes as the range that it is from, its place within that, its first number and its length.
        """
        first = self.inner.searchsorted(starts, "right") - 1
        counts = self.inner.searchsorted(starts + lengths) - first
        origins = np.repeat(np.arange(len(starts)), counts)
        own = np.arange(len(origins)) + (first - np.cumsum(counts) + counts)[origins]
        begins = np.maximum(starts[origins], self.inner[own])
        ends = np.minimum((starts + lengths)[origins], self.inner[own + 1])
        return origins, begins - starts[origins], self.outer[own] + (begins - self.inner[own]), ends - begins

    def ranges(self, start: int, stop: int) -> Iterable[tuple[int, int, int]]:
        """Like `cut`, for one inner range, which may be empty."""
        if start == stop or len(self.outer) == 1:
            return [(0, int(self.outer[0]) + start, stop - start)] if start < stop else []
        _, places, firsts, lengths = self.cut(np.array([start]), np.array([stop - start]))
        return zip(places.tolist(), firsts.tolist(), lengths.tolist(), strict=True)

    def has(self, outer: Numbers) -> NDArray[np.bool_]:
        return np.asarray(self.count_before(outer + 1) > self.count_before(outer))

    def pick(self, inner: "Selection") -> "Selection":
        """The members whose inner numbers are in `inner`."""
        return Selection(*self.cut(inner.outer, inner.lengths)[2:])

    def union(self, other: "Selection") -> "Selection":
        starts = np.sort(np.append(self.outer, other.outer))
        stops = np.sort(np.append(self.outer + self.lengths, other.outer + other.lengths))
        starts[1:] = np.maximum(starts[1:], stops[:-1])
        return Selection(starts, stops - starts)

    def below(self, outer: int) -> "Selection":
        return self.pick(Selection([0], [self.count_before(outer)]))
