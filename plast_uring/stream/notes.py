"""What the threads that read have noticed, for the loader to tell."""

import warnings
from collections.abc import Sequence

from ..errors import printable
from ..tokenizer import Tokenizer, spelling

_UNEVEN = 0.05  # of an epoch, which may come twice before the rest has come once


class Notes:
    """Takes no lock, so that it can be pickled and forked. A race can only delay a warning."""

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
        """The tokens in the stretches that lanes have finished, and in those that they are in.

        All lanes go at one pace, so in an epoch's worth of tokens a lane repeats as much as its stretch is short of
        the mean, and the long ones miss as much. An unfinished stretch counts once it is longer than the finished
        ones, and is expected to lead by as much again, so that the warning comes within that epoch.
        """
        if not finished:
            return
        typical = sum(finished) / len(finished)
        known = [*finished, *(2 * tokens - typical for tokens in unfinished if tokens > typical)]
        mean = sum(known) / len(known)
        if (repeated := sum(max(0, mean - tokens) for tokens in finished)) > _UNEVEN * sum(known):
            self._found.setdefault(
                "uneven",
                f"the lanes of this TextStream get uneven shares of an epoch ({min(finished):,} against "
                f"{max([*finished, *unfinished]):,} tokens), so one corpus's worth of tokens repeats about "
                f"{repeated / sum(known):.0%} of the text, and misses as much. The corpus has few documents for each "
                "lane, or its files' sizes say little about their text. Pass fewer lanes, or pretokenize it.",
            )

    def warn(self) -> None:
        """In the consumer's thread, whose filters apply."""
        if len(self._found) > len(self._told):
            for kind in sorted(self._found.copy().keys() - self._told):
                self._told.add(kind)
                warnings.warn(self._found[kind], RuntimeWarning, stacklevel=5)
