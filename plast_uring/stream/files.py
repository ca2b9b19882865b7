"""The files of a stream: what is known before any is read, and how one is cut into pieces and windows.

The cuts decide the order, so they depend on the content and on the constants here alone, and those never change.
"""

import contextlib
import itertools
import os
from collections.abc import Callable, Generator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from ..errors import DataError, PlastError, trying_to
from ..files import File
from ..files.finder import names
from ..text import base, corpus, jsonl, lines, opening, parquet, plain
from ..text.base import Piece, TextBatch, TextFile
from .dealing import Turns

PIECE_BYTES = 2**20
WINDOW_SIZE = 2**20  # characters, and `_DOCUMENT_SIZE` more for each document
_DOCUMENT_SIZE = 16
_FEW_FILES = 64  # so many are all opened at the start, and of more none is
_MEASURED_BYTES = 2**20  # of a few files, those up to this size are weighed by reading them
_MAX_MEASURED_BYTES = 2**26
_USUAL_COMPRESSION = 3
_THREADS = 16
_EXAMPLES = 4


class Window(NamedTuple):
    """Documents that follow one another, and are shuffled together."""

    texts: list[str]
    sizes: NDArray[np.int64]
    turns: NDArray[np.uint64]  # as `Turns.take` gives them
    is_last: bool


class Opened(NamedTuple):
    """A file, and its pieces: the runs of documents at which reading can begin."""

    file: TextFile
    cuts: NDArray[np.int64]  # in the measure of its format
    sizes: NDArray[np.int64]
    footer: parquet.Footer | None = None

    def piece(self, number: int) -> Piece:
        start, stop = self.cuts[number : number + 2].tolist()
        return Piece(self.file, start, start, stop, int(self.sizes[number]))


class Files:
    """A stream's files and their estimated amounts of text. It holds only plain data, so that it can be pickled."""

    def __init__(self, paths: list[str], reading: corpus.Reading, scan_options: Any, *, skip: bool) -> None:
        self.reading = reading
        self.skip = skip
        self._scan_options = scan_options
        self.paths = paths
        self._stamps = [(file.size, file.status.st_mtime_ns) for file in map(File.at, self.paths)]
        self.stored_bytes = sum(size for size, _ in self._stamps)
        if not self.stored_bytes:
            raise self.empty()
        digest = xxhash.xxh3_64()
        for path, (size, _) in zip(self.paths, self._stamps, strict=True):
            digest.update(ascii((os.path.basename(path), size)).encode())
        self.known: dict[int, Opened] = {}
        if len(self.paths) <= _FEW_FILES:
            with ThreadPoolExecutor(_THREADS) as threads:
                self.known = dict(enumerate(threads.map(self.open, range(len(self.paths)))))
                weights = list(threads.map(self._weigh, self.known.values()))
            digest.update(ascii([*weights, *(opened.file.sample_xxh3 for opened in self.known.values())]).encode())
        else:
            weights = [
                size * (_USUAL_COMPRESSION if opening.COMPRESSED_SUFFIX.search(p) or p.endswith(".parquet") else 1)
                for p, (size, _) in zip(self.paths, self._stamps, strict=True)
            ]
        self.weights = [max(1, weight) for weight in weights]
        self.fingerprint = digest.hexdigest()

    def examples(self) -> list[TextFile]:
        """The files that were opened at the start. Of many, where none was, the first of a few kinds of name."""
        if self.known or self.reading.text_column:
            return [opened.file for opened in self.known.values()]
        examined = []
        for group in list(names.by_shape(self.paths).values())[:_EXAMPLES]:
            with contextlib.suppress(PlastError):  # the lane that reaches it reports that
                examined.append(corpus.examine(group[0], self.reading, sampled=False))
        return examined

    def empty(self) -> DataError:
        others = f" or the {len(self.paths) - 1} other file(s)" if len(self.paths) > 1 else ""
        return DataError(f"there is no document in {self.paths[0]}{others}. Check the source and text_column.")

    def open(self, number: int) -> Opened:
        path = self.paths[number]
        file = corpus.examine(path, self.reading, sampled=len(self.paths) <= _FEW_FILES)
        if file.path == path and (file.size, file.modified_ns) != self._stamps[number]:
            raise DataError(f"{path} changed after the TextStream was made. Make it again once the file is complete.")
        footer, cuts, sizes = None, [0, base.END], [1]
        if file.format == parquet.NAME:
            with trying_to(f"read {path}"):
                footer = parquet.Footer(file, self._scan_options)
            cuts, sizes = [0], []
            for group in footer.groups:  # small ones in a row form one piece
                if not sizes or sizes[-1] >= PIECE_BYTES:
                    cuts.append(0)
                    sizes.append(0)
                cuts[-1] = group.first_row + group.rows
                sizes[-1] += group.size
        elif file.seekable and (file.format == jsonl.NAME or (file.format, file.dialect) == (plain.NAME, ("line",))):
            cuts = lines.cuts(file, PIECE_BYTES)
            sizes = [max(1, stop - start) for start, stop in itertools.pairwise(cuts)]
        return Opened(file, np.array(cuts, np.int64), np.array(sizes, np.int64), footer)

    def _weigh(self, opened: Opened) -> int:
        """Estimate how many bytes of text a file has."""
        file = opened.file
        guess = file.size * (_USUAL_COMPRESSION if opening.COMPRESSED_SUFFIX.search(file.path) else 1)
        size = file.size if opened.footer is None else (guess := int(opened.sizes.sum()))
        if len(self.paths) == 1 or len(opened.sizes) != 1 or size > _MEASURED_BYTES:
            return guess
        size = 0
        for window in windows(opened, 0, lambda batch: None):
            if (size := size + sum(len(text.encode()) for text in window.texts)) >= _MAX_MEASURED_BYTES:
                break
        return size


def windows(opened: Opened, number: int, on_bad_rows: Callable[[TextBatch], None]) -> Generator[Window, None, None]:
    """The documents of a piece that are not empty. There is always a last window, and by then the file is closed."""
    texts: list[str] = []
    size, turns = 0, Turns()

    def window(*, is_last: bool) -> Window:
        corpus.check_unchanged(opened.file)
        sizes = np.fromiter(map(len, texts), np.int64, len(texts)) + _DOCUMENT_SIZE
        return Window(texts, sizes, turns.take(sizes), is_last)

    with contextlib.closing(_batches(opened, opened.piece(number))) as batches:
        for batch in batches:
            if batch.bad_rows:
                corpus.check_unchanged(opened.file)
                on_bad_rows(batch)
            for text in filter(None, batch.texts):
                if size >= WINDOW_SIZE:
                    yield window(is_last=False)
                    texts, size = [], 0
                texts.append(text)
                size += len(text) + _DOCUMENT_SIZE
    yield window(is_last=True)


def _batches(opened: Opened, piece: Piece) -> Generator[TextBatch, None, None]:
    if opened.footer is None:
        with contextlib.closing(corpus.PieceReader()) as reader:
            yield from reader.read(piece)
    else:
        with trying_to(f"read {piece.file.path}"):
            yield from (lazy.parse() for lazy in opened.footer.read(piece.start, piece.stop, eager=True))
