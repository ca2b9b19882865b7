"""Tar archives of texts, JSON or CSV, read as a stream. Their documents are the rows, numbered across all members.

Neighbouring members whose names differ only in their suffix are one sample, as in WebDataset. Its text is taken once:
from its plain text, or from its JSON if it has no plain text or the user has named a column.
"""

import dataclasses
import io
import itertools
import os
import re
import tarfile
from collections.abc import Iterator
from typing import Any, NamedTuple, Self

from ..errors import DataError
from ..files import finder, signatures
from ..files.finder import splits
from ..formats.tables.columns import SAMPLED_ROWS, TEXT, ColumnError
from . import base, delimited, dict_rows, json_array, jsonl, opening, plain, whole_rows
from .base import BadRow, LazyBatch, Piece, Reading, RowProblem, TextFile

NAME = "tar"
_MAX_HELD_BYTES = 2**20  # of a member held until its sample ends. A larger one is taken for data, and read at once
_MAX_DEPTH = 4  # of archives within archives


class _Member(NamedTuple):
    name: str  # with those of the inner archives around it
    text: opening.TextReader
    format: str | None


def examine(file: TextFile, text: opening.TextReader, reading: Reading) -> TextFile:
    """The first member that gives a document decides the column for all."""
    walk = _Walk(file, reading)
    first_rows = itertools.islice(walk.rows(text.unpacked), SAMPLED_ROWS)
    first = (row for row in first_rows if isinstance(row, str))
    next(delimited.with_long_fields(first), None)
    return dataclasses.replace(file, column=walk.column, dialect=(reading,))


def lazy_batches(piece: Piece) -> Iterator[LazyBatch]:
    file = piece.file
    with opening.open_text(file.path, file.encoding) as text:
        found = enumerate(_Walk(file, file.dialect[0], may_guess=False).rows(text.unpacked), 1)
        rows = ((number, row) if isinstance(row, str) else row.at(number) for number, row in found)
        yield from delimited.with_long_fields(base.gather(rows, text.fraction))


class _Walk:
    def __init__(self, file: TextFile, reading: Reading, *, may_guess: bool = True) -> None:
        self._file, self._reading = file, reading
        self._wanted = reading.text_column or (None if may_guess else ".".join(file.column) or TEXT)
        self._prefers_json = bool(reading.text_column or reading.fields)
        self._splits = splits.Arriving(file.path)
        self.column = file.column

    def rows(self, stream: io.BufferedReader) -> Iterator[str | RowProblem]:
        for _, sample in itertools.groupby(self._members(stream, "", 0), lambda member: _stem(member.name)):
            held: list[_Member] = []
            unknown: list[str] = []
            is_served = False
            for member in sample:
                if member.format is None:
                    unknown.append(member.name)
                elif self._is_second_choice(member):
                    held.append(member._replace(text=member.text.in_memory()))
                else:
                    is_served = True
                    yield from self._documents(member)
            for member in () if is_served else held:
                yield from self._documents(member)
            for name in () if is_served or held else unknown:
                yield RowProblem(
                    f"the format of its member {name} is not recognised", "If it is text, pass text_format"
                )

    def _is_second_choice(self, member: _Member) -> bool:
        if self._reading.text_format or member.text.stored_bytes > _MAX_HELD_BYTES:
            return False
        return member.format == plain.NAME if self._prefers_json else member.name.lower().endswith(".json")

    def _members(self, stream: io.BufferedReader, above: str, depth: int) -> Iterator[_Member]:
        place = f"{self._file.path}/{above}".removesuffix("/")
        if depth > _MAX_DEPTH:
            raise DataError(f"{place} is nested in {depth} archives. Unpack the outer ones.")
        for name, size, content in _files_in(stream, place):
            if any(step.startswith((".", "__MACOSX")) for step in name.split("/")) or finder.is_side_file(name):
                continue
            text = opening.text_in(content, size, f"{place}/{name}", self._reading.encoding)
            if re.match(signatures.TAR, text.unpacked.peek()):
                yield from self._members(text.unpacked, f"{above}{name}/", depth + 1)
            else:
                self._splits.add(above + name)
                yield _Member(above + name, text, self._format(name, text))

    def _format(self, name: str, text: opening.TextReader) -> str | None:
        found = self._reading.text_format or opening.format_by_name(name)
        if found is None and json_array.LOOKS_LIKE_JSON.match(text.head()):
            return json_array.NAME
        return found if found in (json_array.NAME, plain.NAME, delimited.NAME, delimited.UNQUOTED) else None

    def _documents(self, member: _Member) -> Iterator[str | RowProblem]:
        place, text = f"{self._file.path}/{member.name}", member.text
        try:
            if member.format == json_array.NAME:
                rows = self._json_rows(place, text)
            elif member.format != plain.NAME:
                file = dataclasses.replace(self._file, path=place, encoding=text.encoding, dialect=(member.format,))
                file = delimited.examine(file, text, ".".join(self.column) or self._wanted)
                self.column, rows = file.column, delimited.rows(file, text)
            elif self._reading.fields:
                rows = iter([RowProblem("it is plain text, which has no conversations").at(1)])
            else:
                rows = plain.rows(text, plain.dialect(self._reading))
        except ColumnError as error:
            yield RowProblem(*str(error).removesuffix(".").rsplit(". ", 1))
            return
        for row in rows:
            if isinstance(row, BadRow):
                yield RowProblem(f"at row {row.row} of its member {member.name}, {row.reason}", row.remedy)
            else:
                yield row[1]

    def _json_rows(self, place: str, text: opening.TextReader) -> Iterator[base.Row]:
        fields = self._reading.fields
        reader = json_array.Items if json_array.SPANS_LINES.match(text.head()) else jsonl.items
        items = iter(reader(place, text, int if fields else float))
        if not self.column and not fields:
            items, sample = itertools.tee(items)
            first = list(itertools.islice(sample, SAMPLED_ROWS))
            if any(isinstance(item, dict) for item in first):
                self.column = dict_rows.text_column(place, first, self._wanted)

        def document(number: int, item: Any) -> base.Row:
            try:
                if isinstance(item, RowProblem):
                    raise item
                if fields:
                    return number, whole_rows.dump(item, fields)
                if isinstance(item, str):
                    return number, base.checked(item, text.encoding)
                return number, dict_rows.text_of(item, self.column or (TEXT,), text.encoding)
            except RowProblem as problem:
                return problem.at(number)

        return itertools.starmap(document, enumerate(items, 1))


def _stem(name: str) -> str:
    return os.path.splitext(opening.COMPRESSED_SUFFIX.sub("", name))[0]


def _files_in(stream: io.BufferedReader, place: str) -> Iterator[tuple[str, int, io.BufferedReader]]:
    """The name, size and content of each regular file. A link is a copy, so it is left out."""
    may_end = False

    def damage(reason: object) -> DataError:
        return DataError(f"{place} is cut off or damaged (tar: {reason}). Download or write it again.")

    class Header(tarfile.TarInfo):
        @classmethod
        def fromtarfile(cls, archive: tarfile.TarFile) -> Self:
            """`tarfile` treats a damaged or missing header as the archive's end. We accept only a header of zeros."""
            nonlocal may_end
            try:
                header, may_end = super().fromtarfile(archive), False
            except tarfile.HeaderError as error:
                kind = type(error).__name__
                if kind != "EOFHeaderError" and not (may_end and kind != "InvalidHeaderError"):
                    raise damage(error) from None
                may_end = True
                raise
            return header

    def chunks(content: Any) -> Iterator[bytes]:
        try:
            yield from iter(lambda: content.read(opening.HEAD_BYTES), b"")
        except tarfile.TarError as error:
            raise damage(error) from None

    try:
        with tarfile.open(fileobj=stream, mode="r|", tarinfo=Header, ignore_zeros=True) as archive:  # `cat` joins them
            while (member := archive.next()) is not None:
                vars(archive)["members"].clear()  # it would keep millions of headers
                if member.isreg():
                    content = opening.buffered(chunks(archive.extractfile(member)))
                    yield os.path.normpath(member.name).removeprefix("/").replace("../", ""), member.size, content
    except tarfile.TarError as error:
        raise damage(error) from None
