"""Check the arguments of `split` and `take`, and find the parts that they return."""

import bisect
import itertools
import math
import numbers
from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import Any

from .. import arguments
from ..errors import ArgumentError, RangeError
from . import drawing
from .documents import are_known, ends_within
from .selection import Selection
from .source import Source

_WINDOW = 2**16


def parts(source: Source, fractions: Sequence[Any], seed: int | None) -> Iterator[Source]:
    """The parts of a split. They follow one another or, with a seed, have documents from all over the source."""
    if not any(fractions) or not all(
        isinstance(part, numbers.Real) and not isinstance(part, bool) and 0 <= float(part) < math.inf
        for part in fractions
    ):
        raise ArgumentError(f"split takes positive numbers, such as split(0.99, 0.01), not {tuple(fractions)}")
    total = math.fsum(fractions)
    if abs(total - 1) > 1e-6 and (len(fractions) == 1 or any(part % 1 for part in fractions)):
        raise ArgumentError(f"the fractions add up to {total:g}. Give every part, so that they add up to 1.")
    if seed is None:
        found = _consecutive(source, fractions, total)
    else:  # as they are written, so that 0.99 and 0.01 are the same as 99 and 1
        found = drawing.split(source, [Fraction(str(part)) for part in fractions], _checked(seed))
    for share, (tokens, documents) in zip(fractions, found, strict=True):
        if not tokens.size and (share or seed is None):
            raise ArgumentError(
                f"a share of {share} of {source} would be empty, since documents stay whole. Give that part more."
            )
        yield source.part(tokens, documents, "range" if seed is None else "split")


def between(source: Source, start: Any, stop: Any) -> Source:
    """The documents with these numbers."""
    start, stop = arguments.integer("start", start), arguments.integer("stop", stop)
    count = source.documents.size
    if not start < stop <= count:
        raise RangeError(f"documents {start} up to {stop} are none, or not all among the {count:,} of {source}")
    first, end = source.span(start)[0], source.span(stop - 1)[1]
    if first == end:
        raise ArgumentError(f"documents {start} up to {stop} of {source} are all empty. Take more.")
    return source.part(Selection([first], [end - first]), Selection([start], [stop - start]), "range")


def taken(source: Source, tokens: Any, seed: int) -> Source:
    if (wanted := arguments.tokens("the number of tokens to take", tokens, 1)) > source.num_tokens:
        raise ArgumentError(f"{wanted:,} tokens cannot be taken from {source}. Take fewer.")
    found = drawing.take(source, wanted, _checked(seed))
    if not found[0].size:
        raise ArgumentError(f"{wanted:,} tokens of {source} are too few for a whole document. Take more.")
    return source.part(*found, "take")


def _checked(seed: Any) -> int:
    return arguments.integer("seed", seed, 0, 2**64 - 1)


def _consecutive(source: Source, fractions: Sequence[Any], total: float) -> list[drawing.Part]:
    wanted = [round(source.num_tokens * (math.fsum(fractions[:n]) / total)) for n in range(1, len(fractions))]
    cuts = [(0, 0), *(_cut(source, token) for token in wanted), (source.num_tokens, source.num_documents or 0)]
    return [
        (Selection([start], [stop - start]), Selection([first], [end - first]))
        for (start, first), (stop, end) in itertools.pairwise(cuts)
    ]


def _cut(source: Source, token: int) -> tuple[int, int]:
    """Find a document boundary at or near `token`. Returns the number of tokens and of documents before it."""
    count, total = source.num_documents, source.num_tokens
    if count is not None:
        document = min(bisect.bisect_left(range(count), token, key=lambda i: source.span(i)[1]), count - 1)
        start, stop = source.span(document)
        # The nearer end, unless only the other one leaves tokens on both sides.
        before = start > 0 and (stop == total or token - start < stop - token)
        return (start, document) if before else (stop, document + 1)
    if not are_known(source):
        return token, 0
    for start in range(max(0, token - 1), total, _WINDOW):
        if len(found := ends_within(source, start, start + _WINDOW)):
            return int(found[0]), 0
    return total, 0
