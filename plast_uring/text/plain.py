"""Plain text, with a document for each file, line or paragraph. Line ends become LF."""

import codecs
import re
from collections.abc import Iterator

from . import base, lines, opening
from .base import BadRow, LazyBatch, Piece, RowProblem, TextBatch, TextFile

NAME = "text"
DOCUMENT_PER = ("file", "line", "paragraph")  # the file's dialect is one of these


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
        yield from base.gather(_whole(text) if file.dialect == ("file",) else _paragraphs(text), text.fraction)


def _document(data: bytes, line: int, encoding: str) -> str | BadRow:
    try:
        return base.decoded(data, encoding)
    except RowProblem as problem:
        return problem.at(line)


def _split(data: bytes) -> list[bytes]:
    """At LF, CRLF and CR alone. A byte-order mark may stand on any line, since files get joined."""
    return [line.removeprefix(codecs.BOM_UTF8) for line in data.splitlines()]


def _parse_lines(file: TextFile, data: bytes, first: int) -> TextBatch:
    batch = TextBatch([], [])
    for number, lf_line in enumerate(data.split(b"\n"), first):
        for line in _split(lf_line):
            if line.strip():
                row = _document(line, number, file.encoding)
                batch.texts.append(row) if isinstance(row, str) else batch.bad_rows.append(row)
    return batch


def _paragraphs(text: opening.TextReader) -> Iterator[str | BadRow]:
    held: list[bytes] = []
    number = first = size = 0
    for _, data in lines.runs(text.reader):
        for line in [None] if data is None else _split(data):
            number += 1
            if line is not None and not line.strip():
                if held:
                    yield _document(b"\n".join(held), first, text.encoding)
                held, size = [], 0
            elif size <= base.MAX_DOCUMENT_BYTES + 1:  # past that, the rest of the paragraph is dropped
                first = first if held else number
                size += base.END if line is None else len(line) + 1
                held.append(line or b"")
                if size > base.MAX_DOCUMENT_BYTES + 1:
                    held = []
                    yield base.too_long().at(first)
    if held:
        yield _document(b"\n".join(held), first, text.encoding)


def _whole(text: opening.TextReader) -> Iterator[str | BadRow]:
    data = bytearray()
    while len(data) <= base.MAX_DOCUMENT_BYTES and (part := text.reader.read(base.BATCH_BYTES)):
        data += part
    if len(data) > base.MAX_DOCUMENT_BYTES:
        yield BadRow(1, base.too_long().reason, "Split it, or pass document_per='line' or 'paragraph'")
        return
    content = bytes(data).removeprefix(codecs.BOM_UTF8).replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    try:
        document = content.decode()
    except UnicodeDecodeError as error:
        start = content.rfind(b"\n", 0, error.start) + 1
        yield _document(content[start : error.end], content.count(b"\n", 0, start) + 1, text.encoding)
        return
    # Blank lines at either end and the last line end are how a file was saved, not what it says.
    start = document.rfind("\n", 0, len(document) - len(document.lstrip(" \t\n"))) + 1
    end = document.find("\n", len(document.rstrip(" \t\n")))
    yield document[start : None if end < 0 else end] if re.search(r"[^ \t\n]", document) else ""
