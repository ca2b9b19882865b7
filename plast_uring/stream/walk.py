"""The documents of a lane, epoch after epoch."""

import functools
import itertools
from collections.abc import Iterator
from typing import NamedTuple

from . import dealing
from .dealing import Line, Part, Purpose, Stretch, Turns
from .files import Window
from .window_cache import Recent, WindowCache


class Place(NamedTuple):
    """Where a window lies in a lane's walk. `part` and `piece` are indexes into the shuffled parts and pieces."""

    epoch: int = 0
    part: int = 0
    piece: int = 0
    window: int = 0


class Portion(NamedTuple):
    """A lane's documents in one window."""

    place: Place
    path: str
    texts: list[str]
    characters: int


class Walks:
    """A walk may go on in any thread, and several at once."""

    def __init__(self, window_cache: WindowCache, lanes: int, seed: int | None) -> None:
        self._windows = window_cache
        self._lanes = lanes
        self._seed = seed
        pieces = {} if seed is None else {file: opened.sizes for file, opened in window_cache.files.known.items()}
        self._parts = dealing.Parts(window_cache.files.weights, pieces, lanes)
        self._epochs = Recent(4)

    def walk(self, lane: int, start: Place | None) -> Iterator[Portion]:
        """A lane's portions, for ever. Each epoch ends in an empty portion, so `next` returns even with no text."""
        for epoch in itertools.count(start.epoch if start else 0):
            yield from self.epoch(dealing.of_lane(lane, self._lanes, epoch), start or Place(epoch))
            start = None
            yield Portion(Place(epoch + 1), "", [], 0)

    def epoch(self, stretch: Stretch, start: Place) -> Iterator[Portion]:
        parts, epoch = self._parts, start.epoch
        line = self._epochs.get(epoch, lambda: Line(parts.sizes, dealing.key(self._seed, Purpose.PARTS, epoch)))
        for place, part, of_part in line.cut(stretch, start.part):
            yield from self._part(parts[part], of_part, max(start, Place(epoch, place)))

    def _part(self, part: Part, stretch: Stretch, start: Place) -> Iterator[Portion]:
        file, epoch, opened = part.file, start.epoch, self._windows.opened(part.file)
        key = dealing.key(self._seed, Purpose.PIECES, epoch, file, part.first)
        for place, item, of_piece in Line(opened.sizes[part.first :: part.step], key).cut(stretch, start.piece):
            piece, first = part.first + item * part.step, start.window if place == start.piece else 0
            choose = functools.partial(_choose, self._seed, (epoch, file, piece), of_piece)
            for number, texts in enumerate(
                self._windows.texts(file, piece, first, choose, not of_piece.is_whole), first
            ):
                yield Portion(Place(epoch, start.part, place, number), opened.file.path, texts, sum(map(len, texts)))


def _choose(seed: int | None, piece: tuple[int, int, int], stretch: Stretch, number: int, window: Window) -> list[str]:
    """The documents of a window that belong to a stretch of its piece, which is named with its epoch and file."""
    documents = Line(window.sizes, dealing.key(seed, Purpose.DOCUMENTS, *piece, number))
    if number:
        chosen = documents.among(Turns.within(window.turns, stretch, dealing.key(seed, Purpose.TURNS, *piece)))
    else:
        chosen = documents.beginning_in(stretch)
    return [window.texts[i] for i in chosen]
