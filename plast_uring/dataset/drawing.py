"""Drawing whole documents from all over a dataset, by a seed. Saved states depend on the result, so it never changes.

A stretch of documents is bent into a circle, and that is cut into equal arcs from a random point on. The documents are
then drawn in rounds: each round takes the next one from every arc, with the arcs in a random order. So the first k
documents are one run at the start of each arc, and a few entries of the index tell how many tokens they have.

`take` draws from one circle until it has enough tokens. `split` has a circle for each shard, and gives the first
documents that are drawn to its first part, the next ones to the second, and so on.
"""

import contextlib
import functools
import itertools
import math
import struct
from collections.abc import Callable, Sequence
from fractions import Fraction

import numpy as np
import xxhash

from ..files import cache, parallel
from . import documents
from .selection import Numbers, Selection
from .source import Source

_ARCS = 256
_SCAN_TOKENS = 4096
_VERSION = 1

Part = tuple[Selection, Selection]  # of a source's tokens and of its documents


def split(source: Source, shares: Sequence[Fraction], seed: int) -> list[Part]:
    """A shard's cuts depend only on it and on those before it, so appending moves no document."""

    def draw() -> Numbers:
        items = _Items(source)
        edges, marks = items.shard_edges(), list(itertools.accumulate(share / sum(shares) for share in shares))

        def draw_from(shard: int) -> list[Numbers]:
            (first, start), (stop, end) = edges[shard], edges[shard + 1]
            if first == stop:
                return []
            # However many shards follow, each has at least its share of `_ARCS`.
            circle = _Circle(items, first, stop, math.ceil(_ARCS * (end - start) / max(1, end)), seed, shard)
            counts = [0, *(circle.count_for(mark * (end - start)) for mark in marks[:-1]), stop - first]
            return [circle.runs(part, *pair) for part, pair in enumerate(itertools.pairwise(counts))]

        shards = range(len(edges) - 1)
        drawn = parallel.in_order(draw_from, shards, True) if source.layout.is_remote else map(draw_from, shards)
        return np.concatenate([np.empty((0, 5), np.int64), *itertools.chain(*drawn)])

    return _parts(_cached(source, draw, "split", seed, *map(str, shares)), len(shares))


def take(source: Source, tokens: int, seed: int) -> Part:
    def draw() -> Numbers:
        items = _Items(source)
        circle = _Circle(items, 0, items.count, _ARCS, seed, -1)
        return circle.runs(0, 0, circle.count_for(Fraction(tokens)))

    return _parts(_cached(source, draw, "take", seed, tokens), 1)[0]


class _Items:
    """What is drawn: documents if there is an index. Otherwise tokens, each of which stands for the next document."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self.is_remote = source.layout.is_remote
        self.count = source.num_tokens if source.num_documents is None else source.num_documents

    def start(self, item: int) -> int:
        """The number of an item's first token."""
        source = self._source
        if item in (0, self.count):
            return item and source.num_tokens
        if source.num_documents is not None:
            return source.span(item)[0]
        if not documents.are_known(source):
            return item
        for start in range(item - 1, self.count, _SCAN_TOKENS):
            if len(found := documents.ends_within(source, start, start + _SCAN_TOKENS)):
                return int(found[0])
        return self.count

    def shard_edges(self) -> list[tuple[int, int]]:
        """Each shard's first item and first token, and then the ends."""
        tokens = self._source.tokens.count_before(self._source.shard_starts).tolist()
        if self._source.num_documents is None:
            return [(token, self.start(token)) for token in tokens]
        return list(
            zip(self._source.documents.count_before(self._source.shard_documents).tolist(), tokens, strict=True)
        )


class _Circle:
    def __init__(self, items: _Items, first: int, stop: int, arcs: int, seed: int, number: int) -> None:
        self._items, self._first, self._count = items, first, stop - first
        self._arcs = arcs = max(1, min(arcs, self._count))
        keys = [xxhash.xxh3_64_intdigest(struct.pack("<Qqq", seed, number, i)) for i in range(arcs + 2)]
        self._turns = np.argsort(np.array(keys[2:], np.uint64), kind="stable")  # of each arc, within a round
        self._rounding = Fraction(keys[1], 2**64)
        lengths = self._drawn(self._count)
        self._arc_starts = keys[0] % self._count + np.cumsum(lengths) - lengths  # they may go round a second time
        self._known: dict[int, int] = {}
        self._start, self._end = self._starts(np.array([0, self._count])).tolist()

    def count_for(self, tokens: Fraction) -> int:
        """How many items to draw to get about this many tokens.

        The item that would pass the target is drawn by chance, so that the result is right on average.
        """
        low, high, low_tokens, high_tokens = 0, self._count, 0, self._end - self._start
        if tokens <= 0 or tokens >= high_tokens:
            return 0 if tokens <= 0 else high
        origin, by_halves = self._tokens_before(self._arc_starts), False
        while (width := high - low) > 1:
            guess = width // 2 if by_halves else int(width * (tokens - low_tokens) / (high_tokens - low_tokens))
            middle = low + min(max(guess, 1), width - 1)
            if (found := self._tokens_before(self._arc_starts + self._drawn(middle)) - origin) < tokens:
                low, low_tokens = middle, found
            else:
                high, high_tokens = middle, found
            by_halves = not by_halves and high - low > width // 2
        return high if low_tokens + self._rounding * (high_tokens - low_tokens) < tokens else low

    def runs(self, part: int, after: int, until: int) -> Numbers:
        """The items that are drawn between two counts, as rows of (part, first token, tokens, first item, items)."""
        ends = [self._arc_starts + self._drawn(count) for count in (after, until)]
        starts, stops = (np.concatenate([own, own - self._count]).clip(0, self._count) for own in ends)
        starts, stops = starts[starts < stops], stops[starts < stops]
        tokens = self._starts(starts)
        columns = [
            np.full(len(starts), part),
            tokens,
            self._starts(stops) - tokens,
            self._first + starts,
            stops - starts,
        ]
        return np.stack(columns, axis=1).astype(np.int64)

    def _drawn(self, count: int) -> Numbers:
        """How many of the first `count` items each arc has given."""
        return np.asarray(count // self._arcs + (self._turns < count % self._arcs), np.int64)

    def _tokens_before(self, places: Numbers) -> int:
        """The tokens before each of these places, summed. A place may lie on the second lap of the circle."""
        laps, within = np.divmod(places, self._count)
        return int(sum(self._starts(within).tolist()) + int(laps.sum()) * (self._end - self._start))

    def _starts(self, places: Numbers) -> Numbers:
        wanted = (self._first + places).tolist()
        new = list(set(wanted) - self._known.keys())
        find = functools.partial(parallel.in_order, remote=True) if self._items.is_remote else map
        self._known.update(zip(new, find(self._items.start, new), strict=True))
        return np.array([self._known[item] for item in wanted], np.int64)


def _cached(source: Source, draw: Callable[[], Numbers], *settings: object) -> Numbers:
    draw = functools.cache(draw)
    if source.layout.cache is not None:
        data = documents.identity(source) if documents.are_known(source) else source.fingerprint
        with contextlib.suppress(cache.CacheError):  # it only saves time
            name = f"{cache.key(_VERSION, data, *settings)}.drawn"
            return source.layout.cache.fetch(name, lambda: (draw().nbytes, [draw()])).view(np.int64).reshape(-1, 5)
    return draw()


def _parts(runs: Numbers, count: int) -> list[Part]:
    runs = runs[np.argsort(runs[:, 3], kind="stable")]
    parts = (runs[runs[:, 0] == part] for part in range(count))
    return [(Selection(own[:, 1], own[:, 2]), Selection(own[:, 3], own[:, 4])) for own in parts]
