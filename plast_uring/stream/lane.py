"""One lane: the text that it has read ahead, the tokens that wait for a row, and the place that it has reached."""

import collections
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor, Future
from typing import Any, NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from ..errors import StateError
from . import files
from .walk import Place, Portion

_MAX_SHORT_PORTIONS = 3  # such as the end of a row group, the end of an epoch, and a small part of a shared window
_KEPT_STRETCHES = 8


class Mark(NamedTuple):
    """The document that has a lane's last used token."""

    place: Place
    document: int  # in its portion
    used: int  # of its tokens
    digest: str  # of all its tokens, by which a resume knows it again


class Run(NamedTuple):
    """Documents of one portion, encoded."""

    place: Place
    first: int
    tokens: NDArray[Any]
    ends: NDArray[np.int64]

    def mark(self, used: int) -> Mark:
        number = int(self.ends.searchsorted(used))
        start = int(self.ends[number - 1]) if number else 0
        digest = xxhash.xxh3_64_hexdigest(self.tokens[start : self.ends[number]].tobytes())
        return Mark(self.place, self.first + number, used - start, digest)


class Trail(NamedTuple):
    """A lane as it stood before a chunk. Marks are worked out from it only when a state is asked for."""

    start: Mark | None
    runs: Sequence[Run] = ()
    used: int = 0

    def mark(self, more: int) -> Mark | None:
        used = self.used + more
        for run in self.runs if used else ():
            if used <= len(run.tokens):
                return run.mark(used)
            used -= len(run.tokens)
        return self.start


class _Read(NamedTuple):
    portion: Portion
    following: "Future[_Read] | None"


def _read(walk: Iterator[Portion], readers: Executor, short_ones: int = 0) -> _Read:
    """A short portion is used up too soon to hide the wait for the next, so that one is read as well."""
    portion = next(walk)
    goes_on = portion.characters < files.WINDOW_SIZE // 2 and short_ones < _MAX_SHORT_PORTIONS
    return _Read(portion, readers.submit(_read, walk, readers, short_ones + 1) if goes_on else None)


class Lane:
    """One lane's text and tokens. One thread uses it, while the threads of `readers` read about one window ahead."""

    def __init__(self, walk: Iterator[Portion], start: Mark | None, readers: Executor) -> None:
        self._walk = walk
        self._readers = readers
        self._start = start
        self._unchecked = start
        self.portion: Portion | None = None
        self._ahead = readers.submit(_read, walk, readers)
        self._next = start.document if start else 0  # in the portion
        self._runs: list[Run] = []
        self._used = start.used if start else 0  # of the first run
        self.tokens_ready = -self._used
        self.stretches: collections.deque[int] = collections.deque(maxlen=_KEPT_STRETCHES)  # the tokens of each epoch
        self.tokens_in_epoch = 0
        self._epoch = start.place.epoch if start else 0

    def next_texts(self, characters: int) -> list[str]:
        """The next documents, with about this many characters, or fewer where a window ends. `add` consumes them."""
        if self.portion is None or self._next >= len(self.portion.texts):
            portion, following = self._ahead.result()  # a failure is raised again at each try
            self._next = 0 if self.portion else self._next
            self.portion, self._ahead = portion, following or self._readers.submit(_read, self._walk, self._readers)
        texts, stop = self.portion.texts, self._next
        while stop < len(texts) and characters > 0:
            characters -= len(texts[stop])
            stop += 1
        return texts[self._next : stop]

    def add(self, tokens: NDArray[Any], lengths: NDArray[np.int64]) -> None:
        """What `next_texts` gave, encoded."""
        assert self.portion is not None
        run = Run(self.portion.place, self._next, tokens, np.cumsum(lengths))
        if mark := self._unchecked:
            if not len(lengths) or mark.used > lengths[0] or run.mark(mark.used) != mark:
                raise StateError(
                    "the state does not fit this loader: the document that was being read in "
                    f"{self.portion.path or 'the corpus'} now gives other tokens, so the text or the tokenizer has "
                    "changed. Restore them, or start without the state."
                )
            self._unchecked = None
        if len(tokens):
            self._runs.append(run)
        if run.place.epoch > self._epoch:
            if self._start is None or self._start.place.epoch < self._epoch:  # else it was begun before a resume
                self.stretches.append(self.tokens_in_epoch)
            self._epoch, self.tokens_in_epoch = run.place.epoch, 0
        self.tokens_in_epoch += len(tokens)
        self._next += len(lengths)
        self.tokens_ready += len(tokens)

    def trail(self) -> Trail:
        return Trail(self._start, tuple(self._runs), self._used)

    def take(self, count: int, extra: int) -> tuple[bytes, list[NDArray[np.int64]]]:
        """The next `count + extra` tokens, and where among them documents end. The lane moves on by `count`.

        NumPy would give up the GIL for each copy, and a busy training loop keeps it for milliseconds.
        """
        parts, ends, start = [], [], -self._used
        for run in self._runs:
            if start >= count + extra:
                break
            parts.append(run.tokens.data[max(0, -start) : count + extra - start])
            ends.append(run.ends + start)
            start += len(run.tokens)
        self._used += count
        self.tokens_ready -= count
        while self._used > len(self._runs[0].tokens):
            self._used -= len(self._runs.pop(0).tokens)
        return b"".join(parts), ends
