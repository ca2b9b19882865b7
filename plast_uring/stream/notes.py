"""What the threads that read have noticed, for the loader to tell."""

import math
import warnings

from ..errors import printable
from ..tokenizer import Tokenizer, spelling

_UNEVEN = 4  # between the amounts of text in two lanes, which should be equal


class Notes:
    """Takes no lock, so that it can be pickled and forked. A race can only delay a warning."""

    def __init__(self) -> None:
        self._bad_rows: dict[tuple[int, int], int] = {}  # by file and piece, so that none counts twice
        self._sample = spelling.Sample()
        self._least_text = math.inf
        self._most_text = 0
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

    def lane_had(self, characters: int, *, finished: bool) -> None:
        """How much text a lane has had in its epoch."""
        self._most_text = max(self._most_text, characters)
        if finished:
            self._least_text = min(self._least_text, characters)
        if self._most_text > _UNEVEN * self._least_text:
            self._found.setdefault(
                "uneven",
                f"the lanes of this TextStream get uneven shares of an epoch ({self._least_text:,} against "
                f"{self._most_text:,} characters), so in a short run some documents come more often than others. "
                "The corpus has few documents for each lane, or its files' sizes say little about their text. Pass "
                "fewer lanes, or pretokenize it.",
            )

    def warn(self) -> None:
        """In the consumer's thread, whose filters apply."""
        if len(self._found) > len(self._told):
            for kind in sorted(self._found.copy().keys() - self._told):
                self._told.add(kind)
                warnings.warn(self._found[kind], RuntimeWarning, stacklevel=5)
