"""JSON that is not one object to a line: an array of objects or strings, or indented objects one after another.

We do not use ijson: it is no faster here, refuses NaN, gives no line numbers, and silently alters lone surrogates.
"""

import dataclasses
import json
import re
from collections.abc import Iterator
from typing import Any

from .. import charsets
from ..errors import DataError
from ..formats.tables import columns
from . import base, dict_rows, opening, whole_rows
from .base import BATCH_BYTES, LazyBatch, Piece, RowProblem, TextFile

NAME = "json"
LOOKS_LIKE_JSON = re.compile(r'(\[\s*)?\{\s*"', re.ASCII)
# An array, unless it is only a bad first line among objects; or an indented object.
SPANS_LINES = re.compile(r"\[(?![^\n]*\][ \t\r]*\n\s*\{)|\{[ \t]*[\r\n]", re.ASCII)
_BLANK = re.compile(r"[ \t\r\n]*")
_LOOKAHEAD = 16  # longer than any literal or escape, which the buffer's end could cut in two


def examine(file: TextFile, text: opening.TextReader, column: str | None) -> TextFile:
    if file.fields:
        return file
    if text.head().startswith("{"):  # a lone object is often a folder's metadata, so not just any string will do
        column = column or columns.TEXT
    return dataclasses.replace(file, column=dict_rows.text_column(file.path, Items(file.path, text), column))


def lazy_batches(piece: Piece) -> Iterator[LazyBatch]:
    file = piece.file

    def document(number: int, item: Any) -> base.Row:
        try:
            if file.fields:
                return number, whole_rows.dump(item, file.fields)
            if isinstance(item, str):
                return number, base.checked(item, file.encoding)
            return number, dict_rows.text_of(item, file.column, file.encoding)
        except RowProblem as problem:
            return problem.at(number)

    with opening.open_text(file.path, file.encoding) as text:
        items = Items(file.path, text, int if file.fields else float)
        yield from base.gather((document(*item) for item in enumerate(items, 1)), text.fraction)


class Items:
    """Parses one item at a time. Broken syntax always ends the job, since the next item cannot be found after it."""

    def __init__(self, path: str, text: opening.TextReader, parse_int: type = float) -> None:
        self._path = path
        self._reader = text.reader
        self._decode = charsets.UTF8.incrementaldecoder("surrogateescape").decode
        self._parse = json.JSONDecoder(parse_int=parse_int).raw_decode
        self._buffer = ""
        self._at = 0
        self._lines_dropped = 0

    def __iter__(self) -> Iterator[Any]:
        if not self._take("["):
            while self._next_character():
                yield self._value()
            return
        if not self._take("]"):
            yield self._value()
            while self._take(","):
                yield self._value()
            if not self._take("]"):
                raise self._broken("Expecting ',' or ']'" if self._next_character() else "the array has no end")
        if self._next_character():
            raise self._broken("there is more after the array")

    def _read_more(self) -> bool:
        data = self._reader.read(max(BATCH_BYTES, len(self._buffer) - self._at))
        self._lines_dropped += self._buffer.count("\n", 0, self._at)
        self._buffer, self._at = self._buffer[self._at :] + self._decode(data, not data), 0
        return bool(data)

    def _next_character(self) -> str:
        while True:
            if blank := _BLANK.match(self._buffer, self._at):
                self._at = blank.end()
            if self._at < len(self._buffer) or not self._read_more():
                return self._buffer[self._at : self._at + 1]

    def _take(self, character: str) -> bool:
        found = self._next_character() == character
        self._at += found
        return found

    def _value(self) -> Any:
        self._next_character()
        more = True
        while True:
            sure_up_to = len(self._buffer) - _LOOKAHEAD
            try:
                value, end = self._parse(self._buffer, self._at)
                if end <= sure_up_to or not more:
                    self._at = end
                    return value
            except json.JSONDecodeError as error:
                if not more or (error.pos <= sure_up_to and not error.msg.startswith("Unterminated")):
                    self._at = error.pos
                    raise self._broken(error.msg.removesuffix(" at").removesuffix(" starting")) from None
            except ValueError as error:  # an integer with thousands of digits
                raise self._broken(str(error)) from None
            except RecursionError:
                raise self._broken("it is nested too deeply") from None
            if sure_up_to - self._at > base.MAX_DOCUMENT_BYTES:
                raise DataError(f"{self._place()}: {base.too_long().reason}. Split the document.")
            more = self._read_more()

    def _place(self) -> str:
        line = self._lines_dropped + self._buffer.count("\n", 0, self._at) + 1
        return f"{self._path}, line {line}"

    def _broken(self, reason: str) -> DataError:
        near = self._buffer[self._at : self._at + 30]
        return DataError(
            f"{self._place()}: it is not valid JSON ({reason}) at {repr(near) if near else 'the end of the file'}. "
            "Fix the file, or download it again if it is cut off."
        )
