"""CSV and TSV. The header, which may stand below a title, tells the separator."""

import collections
import contextlib
import csv
import dataclasses
import io
import itertools
import re
import threading
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from .. import charsets
from ..errors import DataError
from ..formats.tables import columns
from . import base, opening, whole_rows
from .base import LazyBatch, Piece, RowProblem, TextFile

NAME = "csv"
UNQUOTED = "unquoted-tsv"  # a file's dialect begins with this or with NAME
_SEPARATORS = ",;\t|"
_SAMPLED_ROWS = 100
# Numbers, dates, times and the usual words for a missing or a true or false value.
_NOT_TEXT = re.compile(r"[-+0-9.,:/ ]*([0-9][et][-+0-9.:]+)?z?|[-+]?inf(inity)?|nan|n/a|null|true|false", re.IGNORECASE)
_COLUMN_NAME = re.compile(r"\s*[^\W\d][\w.-]*\s*")
_limit_lock = threading.Lock()
_limits: list[int] = []  # the process's own, then ours for each further thread that parses


class _Dialect(NamedTuple):
    kind: str
    separator: str
    spaced: bool = False  # a space follows each separator
    header: int = 0  # the number of its row
    width: int = 0
    text_index: int = 0

    def reader(self, lines: Iterable[str]) -> Any:
        quoting: Any = csv.QUOTE_NONE if self.kind == UNQUOTED else csv.QUOTE_MINIMAL
        return csv.reader(lines, delimiter=self.separator, skipinitialspace=self.spaced, quoting=quoting, strict=True)


def _filled(row: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in row)


def _sample(head: str, dialect: _Dialect) -> list[list[str]]:
    """The first rows. One that cannot be parsed counts as empty."""
    reader, rows = dialect.reader(io.StringIO(head, newline="")), []
    for _ in range(_SAMPLED_ROWS):
        try:
            rows.append(next(reader))
        except csv.Error:
            rows.append([])
        except StopIteration:
            break
    return rows


def _named_header(rows: list[list[str]], name: str) -> int | None:
    """The first row that has the name, if what stands above it looks like a title and not like data."""
    for number, row in enumerate(rows):
        if any(columns.same_name(cell, name) for cell in row):
            if number and any(cell.strip() and _NOT_TEXT.fullmatch(cell.strip()) for cell in row):
                return None
            above = [_filled(other) for other in rows[:number]]
            apart = above and not above[-1] and max(above) <= 2
            return number if apart or max(above, default=0) < _filled(row) else None
    return None


def _usual_width(rows: list[list[str]]) -> tuple[int, int]:
    """The most common number of cells in a row, and how many rows have it."""
    widths = collections.Counter(len(row) for row in rows if _filled(row))
    return max(widths.items(), key=lambda item: item[::-1], default=(0, 0))


def _is_whole_table(rows: list[list[str]]) -> bool:
    """Whether all rows have the same cells, and more than one. The last may be cut off."""
    filled = [row for row in rows if _filled(row)]
    return (
        len(filled) > 1
        and len(filled[0]) > 1
        and all(len(row) == len(filled[0]) for row in filled[: max(2, len(filled) - 1)])
    )


def examine(file: TextFile, text: opening.TextReader, column: str | None) -> TextFile:
    head = charsets.decode(text.reader.peek(), charsets.UTF8, "replace")
    if not head.strip() and len(text.reader.peek()) < opening.HEAD_BYTES:
        return dataclasses.replace(file, dialect=_Dialect(NAME, ","))
    kind = str(file.dialect[0])
    usual = "\t" if re.search(r"\.(tsv|tab)(\.\w+)?$", file.path, re.IGNORECASE) else ","
    separators = "\t" if kind == UNQUOTED else usual + _SEPARATORS
    samples = {separator: _sample(head, _Dialect(kind, separator)) for separator in separators}
    if file.fields:  # the first that is there tells the header
        present = (
            name for name in file.fields if any(_named_header(rows, name) is not None for rows in samples.values())
        )
        column = next(present, file.fields[0])
    named = {s: n for s, rows in samples.items() if (n := _named_header(rows, column or columns.TEXT)) is not None}
    if any(_is_whole_table(rows) for s, rows in samples.items() if s not in named):
        # A name that stands alone below the first row is then a line of a quoted text.
        named = {s: number for s, number in named.items() if not number or len(samples[s][number]) > 1}
    if named:
        separator = min(named, key=lambda s: named[s])
        header = named[separator]
    else:
        widths = {s: _usual_width(rows) for s, rows in samples.items()}
        separator = max(widths, key=lambda s: widths[s][1] if widths[s][0] > 1 else 0)
        full = [_filled(row) if len(row) == widths[separator][0] else 0 for row in samples[separator]]
        header = next((number for number, count in enumerate(full) if count >= min(2, max(full))), 0)
    names, *rows = samples[separator][header:]
    spaced = len(names) > 1 and all(name.startswith(" ") for name in names[1:] if name)
    # Where the first row may be data, taking it for a header would lose it unnoticed.
    plausible = all(_COLUMN_NAME.fullmatch(name) for name in names if name.strip())

    def has_text(i: int) -> bool:
        return plausible and any(len(row) > i and not _NOT_TEXT.fullmatch(row[i].strip()) for row in rows)

    found = [columns.Column((name,), "string", "text" if has_text(i) else "other") for i, name in enumerate(names)]
    try:
        name = columns.choose_text(file.path, found, column).name
    except DataError as error:
        hint = "" if plausible else " If its first row is data, add a header, or pass text_format='text'."
        raise DataError(f"{error}{hint}") from None
    dialect = _Dialect(kind, separator, spaced, header + 1, len(names), names.index(name))
    if file.fields:  # now one for each cell
        fields = tuple(name if name in file.fields else "" for name in map(str.strip, names))
        return dataclasses.replace(file, dialect=dialect, fields=fields)
    return dataclasses.replace(file, column=(name.strip(),), dialect=dialect)


def lazy_batches(piece: Piece) -> Iterator[LazyBatch]:
    with opening.open_text(piece.file.path, piece.file.encoding) as text:
        gathered = base.gather(_documents(piece.file, text), text.fraction)
        while True:
            with _long_fields():
                lazy = next(gathered, None)
            if lazy is None:
                return
            yield lazy


@contextlib.contextmanager
def _long_fields() -> Iterator[None]:
    """The limit is global, so the last thread that leaves puts it back for the rest of the process."""
    with _limit_lock:
        _limits.append(csv.field_size_limit(base.MAX_DOCUMENT_BYTES))
    try:
        yield
    finally:
        with _limit_lock:
            csv.field_size_limit(_limits.pop())


def _documents(file: TextFile, text: opening.TextReader) -> Iterator[base.Row]:
    dialect = _Dialect._make(file.dialect)
    wrapper = io.TextIOWrapper(text.reader, charsets.UTF8.name, "surrogateescape", newline="")

    def too_long() -> DataError:  # never skipped: the end of such a row cannot be found
        return DataError(f"{file.path}, line {first}: {base.too_long().reason}. Split it, or close its quotes.")

    line = ""

    def lines() -> Iterator[str]:
        nonlocal line
        while line := wrapper.readline(base.MAX_DOCUMENT_BYTES + 1):
            if len(line) > base.MAX_DOCUMENT_BYTES:
                raise too_long()
            yield line

    reader = dialect.reader(lines())
    try:
        for number in itertools.count(1):
            first = reader.line_num + 1
            try:
                row = next(reader, None)
                if row is None:
                    return
                if number > dialect.header and any(map(str.strip, row)):
                    yield first, _text(row, dialect, file)
            except csv.Error as error:
                if "field limit" in str(error):
                    raise too_long() from None
                if number > dialect.header:
                    bad = _broken_quotes(error, reader.line_num, dialect).at(first)
                    if reader.line_num > first or line.count('"') % 2 or not line:  # where it ends cannot be told
                        raise DataError(f"{file.path}, line {first}: {bad.reason}. {bad.remedy}.") from None
                    yield bad
            except RowProblem as problem:
                yield problem.at(first)
    finally:
        if not wrapper.closed:
            wrapper.detach()


def _text(row: list[str], dialect: _Dialect, file: TextFile) -> str:
    if len(row) != dialect.width:
        remedy = f"Put quotes around text that has {dialect.separator!r} or a line break in it"
        raise RowProblem(f"it has {len(row)} field(s), and the header has {dialect.width}", remedy)
    if file.fields:
        return whole_rows.dump(
            {name: cell for name, cell in zip(file.fields, row, strict=True) if name and cell}, file.fields
        )
    return base.checked(row[dialect.text_index], file.encoding)


def _broken_quotes(error: csv.Error, last_line: int, dialect: _Dialect) -> RowProblem:
    remedy = "Close its quotes, and double those within the text"
    if dialect.separator == "\t":
        remedy += f"; or, if the file does not quote, pass text_format={UNQUOTED!r}"
    return RowProblem(f"its quotes are broken ({error}, on line {last_line})", remedy)
