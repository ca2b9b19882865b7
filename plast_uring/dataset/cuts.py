"""Where a dataset is cut into parts."""

import bisect
import itertools
import math
import numbers
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ..errors import ArgumentError
from .source import Source

_WINDOW = 2**16


def parts(source: Source, fractions: Sequence[Any]) -> Iterator[Source]:
    if not fractions or not all(
        isinstance(part, numbers.Real) and not isinstance(part, bool) and 0 < float(part) < math.inf
        for part in fractions
    ):
        raise ArgumentError(f"split takes positive numbers, such as split(0.99, 0.01), not {tuple(fractions)}")
    total = math.fsum(fractions)
    if abs(total - 1) > 1e-6 and (len(fractions) == 1 or any(part % 1 for part in fractions)):
        raise ArgumentError(f"the fractions add up to {total:g}. Give every part, so that they add up to 1.")
    wanted = [round(source.num_tokens * (math.fsum(fractions[:n]) / total)) for n in range(1, len(fractions))]
    cuts = [(0, 0), *(_cut(source, token) for token in wanted), (source.num_tokens, source.num_documents or 0)]
    for number, ((start, first), (stop, end)) in enumerate(itertools.pairwise(cuts)):
        if start == stop:
            raise ArgumentError(
                f"a share of {fractions[number]} of {source} would be empty, since no document is cut. Raise it."
            )
        yield source.part(range(start, stop), range(first, end))


def _cut(source: Source, token: int) -> tuple[int, int]:
    """The tokens and the documents before the end of a document that lies at or near a token."""
    count, total, eos = source.num_documents, source.num_tokens, source.layout.eos
    if count is not None:
        document = min(bisect.bisect_left(range(count), token, key=lambda i: source.span(i)[1]), count - 1)
        start, stop = source.span(document)
        # The nearer end, unless only the other one leaves tokens on both sides.
        before = start > 0 and (stop == total or token - start < stop - token)
        return (start, document) if before else (stop, document + 1)
    if eos is None:
        return token, 0
    for start in range(max(0, token - 1), total, _WINDOW):
        if len(found := np.flatnonzero(source.read_stored(start, min(start + _WINDOW, total)) == eos)):
            return start + int(found[0]) + 1, 0
    return total, 0
