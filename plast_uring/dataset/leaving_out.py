"""Where the documents that `Dataset.without` names lie. There may be millions of them."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from ..errors import ArgumentTypeError, RangeError
from ..files import parallel
from . import documents
from .selection import Numbers, Selection
from .source import Source

_ENTRIES_PER_LOOKUP = 1000  # a scan of an index gets through about so many in the time that looking up one takes


def without(source: Source, given: Any) -> Source:
    """The source with these documents marked as left out. It must have an index."""
    numbers = source.documents.outer_of(_checked(source, given))
    in_shards = np.split(numbers, numbers.searchsorted(source.shard_documents[1:-1]))

    def spans_in(shard: int) -> Numbers:
        wanted = in_shards[shard] - source.shard_documents[shard]
        return _spans(source, shard, wanted) + int(source.shard_starts[shard])

    shards = [shard for shard, own in enumerate(in_shards) if len(own)]
    found = parallel.in_order(spans_in, shards, True) if source.layout.is_remote else map(spans_in, shards)
    starts, stops = np.concatenate([np.empty((2, 0), np.int64), *found], axis=1)
    return source.without(Selection(starts, stops - starts))


def _checked(source: Source, given: Any) -> Numbers:
    """Check the documents' numbers, and return them sorted and without repeats."""
    is_array = hasattr(given, "__array__") or not isinstance(given, Iterable)
    numbers = np.asarray(given if is_array else list(given))
    if numbers.ndim != 1 or (len(numbers) and numbers.dtype.kind not in "iu") or isinstance(given, bytes):
        raise ArgumentTypeError(
            "without takes a list or an array of the documents' numbers, such as [7, 1200]. If you have a flag for "
            "each document, pass numpy.flatnonzero(flags)."
        )
    count = source.documents.size
    for wrong in numbers[(numbers < 0) | (numbers >= count)]:
        raise RangeError(f"there is no document {wrong}: {source} has documents 0 to {count - 1}")
    numbers = np.sort(numbers.astype(np.int64))
    return numbers[np.diff(numbers, prepend=-1) > 0]


def _spans(source: Source, number: int, wanted: Numbers) -> Numbers:
    """Two rows: the first tokens of some documents of a shard, and their ends."""
    shard = source.layout.shards[number]
    assert shard.documents is not None
    if len(wanted) * _ENTRIES_PER_LOOKUP <= shard.documents.count:
        return np.array([shard.documents.span(document) for document in wanted.tolist()], np.int64).T
    spans, first, tokens = [], 0, 0
    for lengths in documents.lengths_in(shard):
        own, ends = wanted[slice(*wanted.searchsorted([first, first + len(lengths)]))] - first, np.cumsum(lengths)
        spans.append(tokens + np.stack([ends[own] - lengths[own], ends[own]]))
        first, tokens = first + len(lengths), tokens + int(ends[-1])
    return np.concatenate(spans, axis=1)
