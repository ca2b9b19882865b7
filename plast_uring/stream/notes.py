"""Collects what the background threads notice, such as bad rows, so that the caller's thread can warn of it."""

import warnings
from collections.abc import Sequence

from ..errors import printable
from ..tokenizer import Tokenizer, spelling

_UNEVEN = 0.05  # of an epoch, which may come twice before the rest has come once


class Notes:
    """Pending warnings. It takes no lock, so that it can be pickled and forked. A race only delays a warning."""

    def __init__(self) -> None:
        self._bad_rows: dict[tuple[int, int], int] = {}  # by file and piece, so that none counts twice
        self._sample = spelling.Sample()
        self._found: dict[str, str] = {}  # the first of each kind
        self._told: set[str] = set()

    @property
    def bad_row_count(self) -> int:
        return sum(self._bad_rows.copy().values())

    def bad_rows(self, piece: tuple[int, int], count: int, place: str) -> None:
        self._bad_rows[piece] = max(count, self._bad_rows.get(piece, 0))
        self._found.setdefault("bad", f"left out a bad row of {place}. The loader's stats() count all such rows.")

    def encoding(self, texts: list[str], tokenizer: Tokenizer) -> None:
        if tokenizer.special_tokens == "text" and "spelled" not in self._found and self._sample.add(texts):
            message = spelling.warning(tokenizer.definition, [self._sample.counts()])
            self._found.update({"spelled": printable(message)} if message else {})

    def lanes_had(self, finished: Sequence[int], unfinished: Sequence[int]) -> None:
        """Note a warning if lanes get uneven shares, given the tokens in finished and unfinished stretches.

        All lanes use tokens at the same pace. So in one epoch's worth of tokens, a lane with a short stretch repeats
        as many as it has below the mean, and the lanes with long stretches miss as many. An unfinished stretch counts
        once it is longer than the finished ones. We assume that its lead will double, so that the warning comes early.
        """
        if not finished:
            return
        typical = sum(finished) / len(finished)
        known = [*finished, *(2 * tokens - typical for tokens in unfinished if tokens > typical)]
        mean = sum(known) / len(known)
        if (repeated := sum(max(0, mean - tokens) for tokens in finished)) > _UNEVEN * sum(known):
            self._found.setdefault(
                "uneven",
                "the lanes of this TextStream, which each read a part of the corpus, get uneven shares of an epoch "
                f"({min(finished):,} against {max([*finished, *unfinished]):,} tokens). So one epoch's worth of "
                f"training repeats about {repeated / sum(known):.0%} of the text, and misses as much. Either each "
                "lane has few documents, or the files hold very different amounts of text per byte. Pass fewer lanes "
                "to the Loader, or pretokenize the text.",
            )

    def warn(self) -> None:
        """Give the new warnings. Call this in the consumer's thread, so that its warning filters apply."""
        if len(self._found) > len(self._told):
            for kind in sorted(self._found.copy().keys() - self._told):
                self._told.add(kind)
                warnings.warn(self._found[kind], RuntimeWarning, stacklevel=5)
