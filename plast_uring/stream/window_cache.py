"""What the lanes of one rank share while they read: open files, and windows that several of them draw on."""

import collections
import threading
from collections.abc import Callable, Generator, Hashable, Iterator
from concurrent.futures import CancelledError
from typing import Any, TypeVar

from ..text import corpus
from ..text.base import TextBatch
from . import files
from .files import Files, Opened, Window
from .notes import Notes

_KEPT_SIZE = 16 * 2**20  # characters, of the windows that another lane may want
_SET_ASIDE_SIZE = 4 * 2**20  # characters, for each lane that is behind others in its piece
_NEAR_WINDOWS = 8  # those that are passed over before these would only push out what other lanes want
_LOCKS = 1021
_T = TypeVar("_T")


class Recent:
    """The values that were last asked for. Safe from any thread, and two that ask at once make a value once."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._values: collections.OrderedDict[Hashable, list[Any]] = collections.OrderedDict()
        self._lock = threading.Lock()

    def get(self, key: Hashable, make: Callable[[], _T]) -> _T:
        with self._lock:
            entry = self._values.setdefault(key, [threading.Lock()])
            self._values.move_to_end(key)
            if len(self._values) > self._limit:
                self._values.popitem(last=False)
        with entry[0]:
            if len(entry) == 1:
                entry.append(make())
        value: _T = entry[1]
        return value


class _Follower:
    """A lane in a piece, and its documents from the windows before `number` that it has not asked for yet."""

    def __init__(self, number: int, choose: Callable[[int, Window], list[str]]) -> None:
        self.number = number
        self.ended = False
        self.waiting: collections.deque[list[str]] = collections.deque()
        self._choose = choose
        self._added = self._removed = 0  # apart, since two threads count

    @property
    def has_room(self) -> bool:
        return not self.ended and self._added - self._removed < _SET_ASIDE_SIZE

    def add(self, window: Window) -> None:
        texts = self._choose(self.number, window)
        self._added += _size(texts)
        self.waiting.append(texts)
        self.number, self.ended = self.number + 1, window.is_last

    def pop(self) -> list[str]:
        self._removed += _size(texts := self.waiting.popleft())
        return texts


class WindowCache:
    """A compressed file or a large row group is mostly decoded once, however many lanes share it: the lane that is
    ahead sets the others' documents aside.

    Nothing here changes what a lane gets. Safe from any thread.
    """

    def __init__(self, source: Files, lanes: int, notes: Notes) -> None:
        self.files = source
        self.stopped = False
        self._notes = notes
        self._max_readers = 2 * lanes
        self._opened = Recent(2 * lanes)
        self._piece_locks = [threading.Lock() for _ in range(_LOCKS)]
        self._followers: dict[_Follower, tuple[int, int]] = {}  # of shared pieces. Each is added to under its lock
        self._lock = threading.Lock()  # for the three below
        # Both by file, piece and the number of a window; a reader by that of its next one. The oldest come first.
        self._readers: list[tuple[tuple[int, int, int], Generator[Window, None, None]]] = []
        self._kept: collections.OrderedDict[tuple[int, int, int], Window] = collections.OrderedDict()
        self._kept_size = 0

    def opened(self, file: int) -> Opened:
        return self.files.known.get(file) or self._opened.get(file, lambda: self.files.open(file))

    def texts(
        self, file: int, piece: int, first: int, choose: Callable[[int, Window], list[str]], is_shared: bool
    ) -> Iterator[list[str]]:
        """What `choose` takes from each window of a piece, from number `first` on. It may be called in any thread."""
        follower = _Follower(first, choose)
        if is_shared:
            self._followers[follower] = file, piece
        try:
            while not follower.ended or follower.waiting:  # in this order, since another thread may add the last
                if not follower.waiting:
                    with self._piece_locks[hash((file, piece)) % _LOCKS]:
                        if not follower.waiting and not follower.ended:
                            self._serve(follower, file, piece, is_shared)
                if follower.waiting:
                    yield follower.pop()
        finally:
            self._followers.pop(follower, None)

    def _serve(self, follower: _Follower, file: int, piece: int, is_shared: bool) -> None:
        """Give it its next window, or the piece's last if that has fewer."""
        if self.stopped:
            raise CancelledError
        number = follower.number
        with self._lock:
            if (window := self._kept.get((file, piece, number))) is not None:
                self._kept.move_to_end((file, piece, number))
            before = [entry for entry in self._readers if (file, piece, 0) <= entry[0] <= (file, piece, number)]
            if (entry := max(before, key=lambda entry: entry[0], default=None)) and window is None:
                self._readers.remove(entry)
        if window is not None:
            follower.add(window)
            return
        first, reader = (entry[0][2], entry[1]) if entry else (0, self._reader(file, piece))
        try:
            for at, window in enumerate(reader, first):
                if self.stopped:
                    raise CancelledError
                if is_shared and number - at < _NEAR_WINDOWS:
                    self._keep((file, piece, at), window)
                if is_found := at == number or window.is_last:
                    follower.add(window)
                self._set_aside(file, piece, at, window)
                if is_found:
                    break
        except BaseException:
            reader.close()
            raise
        if window is not None and not window.is_last:
            with self._lock:
                self._readers.append(((file, piece, number + 1), reader))
                if len(self._readers) > self._max_readers:
                    self._readers.pop(0)[1].close()

    def _set_aside(self, file: int, piece: int, number: int, window: Window) -> None:
        for follower, where in self._followers.copy().items():
            while where == (file, piece) and follower.has_room:
                found = window if follower.number == number else self._kept.get((file, piece, follower.number))
                if found is None:
                    break
                follower.add(found)

    def close(self) -> None:
        """Call this once no thread reads any more."""
        while self._readers:
            self._readers.pop()[1].close()
        self._kept.clear()
        self._followers.clear()

    def _reader(self, file: int, piece: int) -> Generator[Window, None, None]:
        opened, count = self.opened(file), 0

        def on_bad_rows(batch: TextBatch) -> None:
            nonlocal count
            if not self.files.skip:
                raise corpus.refusal(opened.piece(piece), batch)
            count += len(batch.bad_rows)
            self._notes.bad_rows((file, piece), count, f"{opened.file.path}, where {batch.bad_rows[0].reason}")

        return files.windows(opened, piece, on_bad_rows)

    def _keep(self, key: tuple[int, int, int], window: Window) -> None:
        with self._lock:
            if key not in self._kept:
                self._kept[key] = window
                self._kept_size += _size(window.texts)
            while self._kept_size > _KEPT_SIZE:
                self._kept_size -= _size(self._kept.popitem(last=False)[1].texts)


def _size(texts: list[str]) -> int:
    return sum(map(len, texts)) + 80 * len(texts) + 1024  # with Python's own bytes
