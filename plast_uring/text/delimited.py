"""CSV and TSV. The header, which may stand below a title, tells the separator."""

import csv
import dataclasses
import io
import itertools
import re
import threading
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

from .. import charsets
from ..errors import DataError
from ..formats.tables import columns
from . import base, opening, whole_rows
from .base import LazyBatch, Piece, RowProblem, TextFile

NAME = "csv"
UNQUOTED = "unquoted-tsv"  # a file's dialect begins with this or with NAME
_SEPARATORS = ",;\t|"
# Numbers, dates, times and the usual words for a missing or a true or false value.
_NOT_TEXT = re.compile(r"[-+0-9.,:/ ]*([0-9][et][-+0-9.:]+)?z?|[-+]?inf(inity)?|nan|n/a|null|true|false", re.IGNORECASE)
_COLUMN_NAME = re.compile(r"\s*[^\W\d][\w.-]*\s*")
_QUOTED = re.compile(r'"[^"]*("|\Z)')
_T = TypeVar("_T")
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


class _Table(NamedTuple):
    """One way to read the start of a file."""

    separator: str
    rows: list[list[str]]  # one that cannot be parsed is empty
    header: int = 0

    @property
    def names(self) -> list[str]:
        return self.rows[self.header]

    @property
    def above(self) -> list[list[str]]:
        return list(filter(_filled, self.rows[: self.header]))

    @property
    def below(self) -> list[list[str]]:
        return list(filter(_filled, self.rows[self.header + 1 :]))

    def is_regular(self) -> bool:
        """Whether most rows have a cell for each name."""
        return 2 * sum(len(row) == len(self.names) for row in self.below) >= len(self.below)

    def loses_no_data(self, is_asked_for: bool) -> bool:
        """Whether all that stands above the header can only be a title."""
        if not (above := self.above):
            return True
        if any(cell.strip() and _NOT_TEXT.fullmatch(cell.strip()) for cell in self.names) or not self.is_regular():
            return False
        is_apart = not _filled(self.rows[self.header - 1])
        if len(above[0]) >= len(self.names) and all(map(str.strip, above[0][1:])):  # it may be a header itself
            return is_apart and len(above) == 1 and (is_asked_for or not _are_names(above[0]))
        return max(map(_filled, above)) < max(
            _filled(self.names), 3 * is_apart
        )  # a label and its value may stand apart


def _are_names(row: list[str]) -> bool:
    return all(_COLUMN_NAME.fullmatch(name) for name in row if name.strip())


def _sample(head: str, dialect: _Dialect) -> list[list[str]]:
    reader, rows = dialect.reader(io.StringIO(head, newline="")), []
    for _ in range(columns.SAMPLED_ROWS):
        try:
            rows.append(next(reader))
        except csv.Error:
            rows.append([])
        except StopIteration:
            break
    return rows


def _find_header(samples: dict[str, list[list[str]]], wanted: Sequence[str], is_asked_for: bool) -> _Table:
    """The first row that names a wanted column, or that names all columns of a table. Else the first row."""
    tables = [
        _Table(separator, rows, number)
        for number in range(max(map(len, samples.values())))
        for separator, rows in samples.items()
        if number < len(rows) and _filled(rows[number])
    ]
    named = (own for own in tables if any(columns.same_name(cell, name) for cell in own.names for name in wanted))
    wide = (own for own in tables if _filled(own.names) > 1 and _are_names(own.names) and own.is_regular())
    by_name, by_shape = (next((own for own in some if own.loses_no_data(is_asked_for)), None) for some in (named, wide))
    if by_name and not (by_shape and by_shape.header < by_name.header and by_shape.separator != by_name.separator):
        return by_name
    firsts = [table for table in tables if table.header == tables[0].header]
    first = max(firsts, key=lambda own: own.is_regular() * len(own.names), default=_Table(",", [[]]))
    return by_shape or first


def _is_spaced(head: str, separator: str) -> bool:
    """Whether each row has a space after its separators, as a typed table does. Else a space belongs to its text."""
    rows = [row for row in _QUOTED.sub('"', head).splitlines() if separator in row.rstrip(separator)]
    is_tight = re.compile(re.escape(separator) + '[^ "]').search
    return bool(rows) and all(separator + " " in row and not is_tight(row) for row in rows)


def examine(file: TextFile, text: opening.TextReader, column: str | None) -> TextFile:
    head = charsets.decode(text.reader.peek(), charsets.UTF8, "replace")
    if not head.strip() and len(text.reader.peek()) < opening.HEAD_BYTES:
        return dataclasses.replace(file, dialect=_Dialect(NAME, ","))
    kind, head = str(file.dialect[0]), re.sub(r"\Asep=.(?=[\r\n])", "", head)  # a note for Excel, and no row
    usual = "\t" if re.search(r"\.(tsv|tab)(\.\w+)?$", file.path, re.IGNORECASE) else ","
    separators = "\t" if kind == UNQUOTED else usual + _SEPARATORS
    dialects = {own: _Dialect(kind, own, _is_spaced(head, own)) for own in separators}
    samples = {separator: _sample(head, dialect) for separator, dialect in dialects.items()}
    table = _find_header(samples, file.fields or [column or columns.TEXT], bool(column or file.fields))
    names = table.names
    if file.fields:
        column = next((name for name in file.fields if name in map(str.strip, names)), file.fields[0])
    name = _text_column(file.path, table, column)
    dialect = dialects[table.separator]._replace(
        header=table.header + 1, width=len(names), text_index=names.index(name)
    )
    if file.fields:  # now one for each cell
        fields = tuple(name if name in file.fields else "" for name in map(str.strip, names))
        return dataclasses.replace(file, dialect=dialect, fields=fields)
    return dataclasses.replace(file, column=(name.strip(),), dialect=dialect)


def _text_column(path: str, table: _Table, wanted: str | None) -> str:
    names, below = table.names, table.below
    # Where the first row may be data, taking it for a header would lose it unnoticed.
    may_guess = _are_names(names)
    values = [
        [row[i] for row in below if len(row) > i and not _NOT_TEXT.fullmatch(row[i].strip())] for i in range(len(names))
    ]
    found = [
        columns.Column((name,), "string", "text" if may_guess and own else "other")
        for name, own in zip(names, values, strict=True)
    ]
    try:
        name = columns.choose_text(path, found, wanted, lambda own: values[names.index(own.name)]).name
    except columns.ColumnError as error:
        hint = "" if may_guess else " If its first row is data, add a header, or pass text_format='text'."
        raise columns.ColumnError(f"{error}{hint}") from None
    if wanted is None and len(names) == 1 and not columns.same_name(name, columns.TEXT):
        second = next(row for row in range(table.header + 1, len(table.rows)) if _filled(table.rows[row]))
        if second > table.header + 1 and columns.same_name(below[0][0], columns.TEXT):
            raise columns.ColumnError(
                f"{path} begins with {name!r}, which may be a title or the header. Pass {below[0][0]!r} or {name!r} as "
                "text_column."
            )
    return name


def lazy_batches(piece: Piece) -> Iterator[LazyBatch]:
    with opening.open_text(piece.file.path, piece.file.encoding) as text:
        yield from with_long_fields(base.gather(rows(piece.file, text), text.fraction))


def with_long_fields(batches: Iterator[_T]) -> Iterator[_T]:
    """Raise `csv`'s limit on field size while each batch is parsed. It is global, so the last thread restores it."""
    while True:
        with _limit_lock:
            _limits.append(csv.field_size_limit(base.MAX_DOCUMENT_BYTES))
        try:
            batch = next(batches, None)
        finally:
            with _limit_lock:
                csv.field_size_limit(_limits.pop())
        if batch is None:
            return
        yield batch


def rows(file: TextFile, text: opening.TextReader) -> Iterator[base.Row]:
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
                if dialect.spaced and reader.line_num == first and '"' not in line:  # further spaces are text
                    row = (
                        line.rstrip("\r\n").replace(dialect.separator + " ", dialect.separator).split(dialect.separator)
                    )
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
