"""Formats with a document on each line. Places count bytes, and a line belongs to the piece where it starts."""

import functools
import io
import itertools
from collections.abc import Callable, Iterator

from . import base, opening
from ._loops import count_line_ends
from .base import BATCH_BYTES, END, LazyBatch, Piece, TextBatch, TextFile


def pieces(file: TextFile, piece_bytes: int) -> list[Piece] | None:
    if not file.seekable:
        return None
    return [
        Piece(file, start, start, stop, stop - start) for start, stop in itertools.pairwise(cuts(file, piece_bytes))
    ]


def cuts(file: TextFile, piece_bytes: int) -> list[int]:
    count = max(1, -(-file.size // piece_bytes))
    return [file.size * i // count for i in range(count + 1)]


def lazy_batches(piece: Piece, parse: Callable[[TextFile, bytes, int], TextBatch]) -> Iterator[LazyBatch]:
    """`parse` gets whole lines, and the number of the first."""
    file = piece.file

    def batch(data: bytes | None, first: int, count: int) -> TextBatch:
        parsed = TextBatch([], [], [base.too_long().at(first)]) if data is None else parse(file, data, first)
        return parsed._replace(lines=count if file.seekable else 0)

    with opening.open_text(file.path, file.encoding) as text:
        first = 1
        for place, data in runs(text.reader, piece.entry, piece.stop if file.seekable else END):
            count = 1 if data is None else count_line_ends(data)
            yield LazyBatch(place, text.fraction(), functools.partial(batch, data, first, count))
            first += count


def runs(reader: io.BufferedReader, start: int = 0, stop: int = END) -> Iterator[tuple[int, bytes | None]]:
    """The lines that start in a range, many at a time, with their place. None stands for a line that is too long."""
    place = start and _pass_line(reader, reader.seek(start - 1), stop)
    while place < stop and (data := reader.read(min(BATCH_BYTES, stop - place))):
        last = data.rfind(b"\n") + 1
        if last < len(data):
            data += reader.readline(max(0, base.MAX_DOCUMENT_BYTES + 1 - (len(data) - last)))
        end = place + len(data)
        if len(data) - last > base.MAX_DOCUMENT_BYTES and not data.endswith(b"\n"):
            data = data[:last]
            yield place, data
            yield place + last, None
            end = _pass_line(reader, end, stop)
        else:
            yield place, data
        place = end


def _pass_line(reader: io.BufferedReader, place: int, stop: int) -> int:
    while place < stop and (part := reader.readline(BATCH_BYTES)):
        place += len(part)
        if part.endswith(b"\n"):
            break
    return place


def count_before(piece: Piece) -> int:
    """The lines of the pieces before this one."""
    with opening.open_stored(piece.file.path) as stored:
        return sum(1 if data is None else count_line_ends(data) for _, data in runs(stored, 0, piece.start))
