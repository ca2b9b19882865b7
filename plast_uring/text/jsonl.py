"""JSON Lines."""

import codecs
import contextlib
import dataclasses
import io
import json
from collections.abc import Iterator
from typing import Any

import orjson

from . import base, columns, lines, opening
from .base import LazyBatch, Piece, RowProblem, TextBatch, TextFile

NAME = "jsonl"
pieces = lines.pieces


def examine(file: TextFile, text: opening.TextReader, column: str | None) -> TextFile:
    def rows() -> Iterator[Any]:
        for _, data in lines.runs(text.reader):
            if data is None:
                return
            for line in io.BytesIO(data):
                row = None
                with contextlib.suppress(ValueError, RecursionError):
                    row = json.loads(line.decode("utf-8-sig", "replace"), parse_int=float)
                if not line.isspace():
                    yield row

    return dataclasses.replace(file, column=columns.choose_by_rows(file.path, rows(), column))


def lazy_batches(piece: Piece) -> Iterator[LazyBatch]:
    return lines.lazy_batches(piece, _parse)


def _parse(file: TextFile, data: bytes, first: int) -> TextBatch:
    batch = TextBatch([], [])
    for number, line in enumerate(io.BytesIO(data), first):
        try:
            text = orjson.loads(line)
            for name in file.column:
                text = text[name]
        except (ValueError, LookupError, TypeError):
            text = None
        if type(text) is str:
            batch.texts.append(text)
        elif (line := line.removeprefix(codecs.BOM_UTF8)).strip():  # a mark on any line, since files get joined
            try:
                batch.texts.append(columns.text_of(_row(line, file.encoding), file.column))
            except RowProblem as problem:
                batch.bad_rows.append(problem.at(number))
    return batch


def _row(line: bytes, encoding: str) -> dict[str, Any]:
    """Parse with the standard library, which is slower, but takes NaN and huge numbers and explains a failure."""
    try:
        row = json.loads(base.decoded(line.removesuffix(b"\n"), encoding), parse_int=float)
    except (ValueError, RecursionError) as error:
        reason = f"{error.msg} at column {error.pos + 1}" if isinstance(error, json.JSONDecodeError) else str(error)
        remedy = "Each line must hold one whole JSON object, and end in LF or CRLF"
        raise RowProblem(f"it is not valid JSON ({reason})", remedy) from None
    if not isinstance(row, dict):
        raise RowProblem("it is not a JSON object", 'Write each line as {"text": "..."}')
    return row
