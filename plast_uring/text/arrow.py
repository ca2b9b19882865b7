"""Where Arrow files are cut. A place counts bytes of text and batches."""

import dataclasses
from collections.abc import Iterator

from ..files import File
from ..formats.tables.arrow import ArrowTable
from . import opening, tables
from .base import LazyBatch, Piece, TextFile

NAME = "arrow"
_SLICE_ROWS = 1024  # it decides the places, and so the shards


def examine(file: TextFile, text: opening.TextReader, column: str | None) -> TextFile:
    return dataclasses.replace(file, column=tables.text_column(ArrowTable(File.at(file.path)), column))


def lazy_batches(piece: Piece) -> Iterator[LazyBatch]:
    file, place = piece.file, 0
    for texts, fraction in ArrowTable(File.at(file.path)).all_texts(file.column, _SLICE_ROWS):
        for _, size, parse in tables.cut(file, texts):
            yield LazyBatch(place, fraction, parse)
            place += size + 1
