"""JSON Lines."""

import dataclasses
import io
import itertools
import json
from collections.abc import Callable, Iterator
from typing import Any

import orjson

from .. import charsets
from . import base, dict_rows, lines, opening
from .base import LazyBatch, Piece, RowProblem, TextBatch, TextFile

NAME = "jsonl"
pieces = lines.pieces


def examine(file: TextFile, text: opening.TextReader, column: str | None) -> TextFile:
    if file.fields:
        return file

    def rows() -> Iterator[Any]:
        for line in itertools.takewhile(bool, filled_lines(text)):
            try:
                yield row_of(line)
            except RowProblem:
                yield None

    return dataclasses.replace(file, column=dict_rows.text_column(file.path, rows(), column))


def items(path: str, text: opening.TextReader, parse_int: type) -> Iterator[Any]:
    """For a stream that can be read only once: each row, or the `RowProblem` that it has."""
    for _, data in lines.runs(text.reader):
        if data is None:
            yield base.too_long()
        for line in io.BytesIO(data or b""):
            try:
                if (decoded := base.decoded(line.removesuffix(b"\n"), text.encoding)).strip(base.BLANK):
                    yield row_of(decoded, parse_int)
            except RowProblem as problem:
                yield problem


def filled_lines(text: opening.TextReader) -> Iterator[str]:
    """The lines that are not blank. Undecodable bytes become surrogates, and a line that is too long is empty."""
    for _, data in lines.runs(text.reader):
        if data is None:
            yield ""
        for stored in io.BytesIO(data or b""):
            if (line := charsets.decode(stored, charsets.UTF8, "surrogateescape")).strip(base.BLANK):
                yield line


def lazy_batches(piece: Piece) -> Iterator[LazyBatch]:
    return lines.lazy_batches(piece, _whole_rows if piece.file.fields else _parse)


def _parse(file: TextFile, data: bytes, first: int) -> TextBatch:
    batch = TextBatch([], [], [])
    for number, line in enumerate(io.BytesIO(data), first):
        try:
            text = orjson.loads(line)
            for name in file.column:
                text = text[name]
        except (ValueError, LookupError, TypeError):
            text = None
        if type(text) is str:
            batch.texts.append(text)
            batch.rows.append(number)
            continue
        try:
            if (decoded := base.decoded(line.removesuffix(b"\n"), file.encoding)).strip(base.BLANK):
                batch.texts.append(dict_rows.text_of(row_of(decoded), file.column))
                batch.rows.append(number)
        except RowProblem as problem:
            batch.bad_rows.append(problem.at(number))
    return batch


def _whole_rows(file: TextFile, data: bytes, first: int) -> TextBatch:
    """A line is a row's JSON already."""
    batch = TextBatch([], [], [])
    for number, line in enumerate(io.BytesIO(data), first):
        try:
            if (decoded := base.decoded(line.removesuffix(b"\n"), file.encoding)).strip(base.BLANK):
                batch.texts.append(decoded)
                batch.rows.append(number)
        except RowProblem as problem:
            batch.bad_rows.append(problem.at(number))
    return batch


def row_of(line: str, parse_int: Callable[[str], Any] = float) -> dict[str, Any]:
    """Parse with the standard library, which is slower, but takes NaN and huge numbers and explains a failure."""
    try:
        row = json.loads(line, parse_int=parse_int)
    except (ValueError, RecursionError) as error:
        reason = f"{error.msg} at column {error.pos + 1}" if isinstance(error, json.JSONDecodeError) else str(error)
        remedy = "Each line must hold one whole JSON object, and end in LF or CRLF"
        raise RowProblem(f"it is not valid JSON ({reason})", remedy) from None
    if not isinstance(row, dict):
        raise RowProblem("it is not a JSON object", 'Write each line as {"text": "..."}')
    return row
