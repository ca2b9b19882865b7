"""Plain text, with a document for each file, line or paragraph, or between separators. Line ends become LF."""

import codecs
from collections.abc import Iterator

from .. import charsets
from . import base, lines, opening
from .base import BLANK, BadRow, LazyBatch, Piece, Reading, RowProblem, TextBatch, TextFile

NAME = "text"
DOCUMENT_PER = ("file", "line", "paragraph")


def dialect(reading: Reading) -> tuple[str, ...]:
    return (reading.document_per,) if reading.separator is None else ("separator", reading.separator)


def examine(file: TextFile, text: opening.TextReader, column: str | None) -> TextFile:
    return file


def pieces(file: TextFile, piece_bytes: int) -> list[Piece] | None:
    if file.dialect == ("file",):
        return [base.whole(file)]
    return lines.pieces(file, piece_bytes) if file.dialect == ("line",) else None


def lazy_batches(piece: Piece) -> Iterator[LazyBatch]:
    file = piece.file
    if file.dialect == ("line",):
        yield from lines.lazy_batches(piece, _parse_lines)
        return
    with opening.open_text(file.path, file.encoding) as text:
        yield from base.gather(rows(text, file.dialect), text.fraction)


def rows(text: opening.TextReader, dialect: tuple[str, ...]) -> Iterator[base.Row]:
    """The documents of a stream, from its start."""
    if dialect == ("file",):
        return _whole(text)
    if dialect == ("line",):
        return _lines(text)
    return _parted(text, dialect[1].encode() if dialect[0] == "separator" else b"")


def _lines(text: opening.TextReader) -> Iterator[base.Row]:
    first = 1
    for _, data in lines.runs(text.reader):
        yield from [base.too_long().at(first)] if data is None else _line_rows(data, first, text.encoding)
        first += 1 if data is None else data.count(b"\n")


def _line_rows(data: bytes, first: int, encoding: str) -> Iterator[base.Row]:
    for number, lf_line in enumerate(data.split(b"\n"), first):
        for line in lf_line.splitlines():
            try:
                if (text := base.decoded(line, encoding)).strip(BLANK):
                    yield number, text
            except RowProblem as problem:
                yield problem.at(number)


def _parse_lines(file: TextFile, data: bytes, first: int) -> TextBatch:
    batch = TextBatch([], [], [])
    for row in _line_rows(data, first, file.encoding):
        if isinstance(row, BadRow):
            batch.bad_rows.append(row)
        else:
            batch.rows.append(row[0])
            batch.texts.append(row[1])
    return batch


def _parted(text: opening.TextReader, separator: bytes) -> Iterator[base.Row]:
    """The documents between lines that say `separator`. For paragraphs that is empty."""

    def paragraph() -> base.Row:
        while separator and not held[-1].strip():
            held.pop()
        try:
            return first, base.decoded(b"\n".join(held), text.encoding)
        except RowProblem as problem:
            return problem.at(first)

    held: list[bytes] = []
    number = first = size = 0
    for _, data in lines.runs(text.reader):
        for stored in [None] if data is None else data.splitlines():
            number += 1
            # Joined files have byte-order marks mid-file. Decoding each line to drop them would halve the speed.
            line = stored.removeprefix(codecs.BOM_UTF8) if stored else b""
            if stored is not None and (bare := line.strip()) == separator:
                if held:
                    yield paragraph()
                held, size = [], 0
            elif stored is not None and not bare and not size:
                continue
            elif size <= base.MAX_DOCUMENT_BYTES + 1:  # past that, the rest of the paragraph is dropped
                first = first if held else number
                size += base.END if stored is None else len(line) + 1
                held.append(line if held else stored or b"")  # the codec drops the first line's
                if size > base.MAX_DOCUMENT_BYTES + 1:
                    held = []
                    yield base.too_long().at(first)
    if held:
        yield paragraph()


def _whole(text: opening.TextReader) -> Iterator[base.Row]:
    data = bytearray()
    while len(data) <= base.MAX_DOCUMENT_BYTES and (part := text.reader.read(base.BATCH_BYTES)):
        data += part
    if len(data) > base.MAX_DOCUMENT_BYTES:
        yield BadRow(1, base.too_long().reason, "Split it, or pass document_per='line' or 'paragraph', or separator")
        return
    yield document(bytes(data), 1, text.encoding)


def document(data: bytes, row: int, encoding: str) -> base.Row:
    """All of `data` as one document. A bad one has the number of the line that is to blame."""
    try:
        text = charsets.decode(data.replace(b"\r\n", b"\n").replace(b"\r", b"\n"), charsets.UTF8)
    except UnicodeDecodeError as error:
        before = error.object[: error.start]
        error.start -= before.rfind(b"\n") + 1  # counted within its line
        return base.undecodable(error, encoding).at(before.count(b"\n") + 1)
    # Blank lines at either end and the last line end are how a file was saved, not what it says.
    first = len(text) - len(text.lstrip(" \t\n"))
    end = text.find("\n", len(text.rstrip(" \t\n")))
    return row, text[text.rfind("\n", 0, first) + 1 : None if end < 0 else end] if first < len(text) else ""
