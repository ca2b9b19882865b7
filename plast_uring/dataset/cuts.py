"""Where a dataset is cut into parts."""

import bisect
import itertools
import math
import numbers
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from ..errors import ArgumentError

_WINDOW = 2**16


class Tokens(Protocol):
    """What is needed of a `Dataset`."""

    @property
    def num_tokens(self) -> int: ...

    @property
    def num_documents(self) -> int | None: ...

    def _span(self, document: int) -> tuple[int, int]: ...

    def _read(self, start: int, stop: int) -> NDArray[Any]: ...


def parts(dataset: Tokens, fractions: Sequence[Any], eos: int | None) -> Iterator[tuple[range, range]]:
    """Each part's tokens and documents."""
    if not fractions or not all(
        isinstance(part, numbers.Real) and not isinstance(part, bool) and 0 < float(part) < math.inf
        for part in fractions
    ):
        raise ArgumentError(f"split takes positive numbers, such as split(0.99, 0.01), not {tuple(fractions)}")
    total = math.fsum(fractions)
    if abs(total - 1) > 1e-6 and (len(fractions) == 1 or any(part % 1 for part in fractions)):
        raise ArgumentError(f"the fractions add up to {total:g}. Give every part, so that they add up to 1.")
    wanted = [round(dataset.num_tokens * (math.fsum(fractions[:n]) / total)) for n in range(1, len(fractions))]
    cuts = [(0, 0), *(_cut(dataset, token, eos) for token in wanted), (dataset.num_tokens, dataset.num_documents or 0)]
    for number, ((start, first), (stop, end)) in enumerate(itertools.pairwise(cuts)):
        if start == stop:
            raise ArgumentError(
                f"a share of {fractions[number]} of {dataset} would be empty, since no document is cut. Raise it."
            )
        yield range(start, stop), range(first, end)


def _cut(dataset: Tokens, token: int, eos: int | None) -> tuple[int, int]:
    """The tokens and the documents before the end of a document that lies at or near a token."""
    count, total = dataset.num_documents, dataset.num_tokens
    if count is not None:
        document = min(bisect.bisect_left(range(count), token, key=lambda i: dataset._span(i)[1]), count - 1)
        start, stop = dataset._span(document)
        # The nearer end, unless only the other one leaves tokens on both sides.
        before = start > 0 and (stop == total or token - start < stop - token)
        return (start, document) if before else (stop, document + 1)
    if eos is None:
        return token, 0
    for start in range(max(0, token - 1), total, _WINDOW):
        if len(found := np.flatnonzero(dataset._read(start, min(start + _WINDOW, total)) == eos)):
            return start + int(found[0]) + 1, 0
    return total, 0
