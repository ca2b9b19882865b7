"""Plain text, with a document for each file, line or paragraph. Line ends become LF."""

import codecs
import re
from collections.abc import Iterator

from .. import charsets
from . import base, lines, opening
from .base import BLANK, BadRow, LazyBatch, Piece, RowProblem, TextBatch, TextFile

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


def _parse_lines(file: TextFile, data: bytes, first: int) -> TextBatch:
    batch = TextBatch([], [], [])
    for number, lf_line in enumerate(data.split(b"\n"), first):
        for line in lf_line.splitlines():
            try:
                if (document := base.decoded(line, file.encoding)).strip(BLANK):
                    batch.texts.append(document)
                    batch.rows.append(number)
            except RowProblem as problem:
                batch.bad_rows.append(problem.at(number))
    return batch


def _paragraphs(text: opening.TextReader) -> Iterator[base.Row]:
    def paragraph() -> base.Row:
        try:
            return first, base.decoded(b"\n".join(held), text.encoding)
        except RowProblem as problem:
            return problem.at(first)

    held: list[bytes] = []
    number = first = size = 0
    for _, data in lines.runs(text.reader):
        for stored in [None] if data is None else data.splitlines():
            number += 1
            # Files get joined, so any line may have a mark. To decode each line would halve the speed.
            line = stored.removeprefix(codecs.BOM_UTF8) if stored else b""
            if stored is not None and not line.strip():
                if held:
                    yield paragraph()
                held, size = [], 0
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
        yield BadRow(1, base.too_long().reason, "Split it, or pass document_per='line' or 'paragraph'")
        return
    try:
        document = charsets.decode(bytes(data).replace(b"\r\n", b"\n").replace(b"\r", b"\n"), charsets.UTF8)
    except UnicodeDecodeError as error:
        before = error.object[: error.start]
        error.start -= before.rfind(b"\n") + 1  # counted within its line
        yield base.undecodable(error, text.encoding).at(before.count(b"\n") + 1)
        return
    # Blank lines at either end and the last line end are how a file was saved, not what it says.
    start = document.rfind("\n", 0, len(document) - len(document.lstrip(" \t\n"))) + 1
    end = document.find("\n", len(document.rstrip(" \t\n")))
    yield 1, document[start : None if end < 0 else end] if re.search(r"[^ \t\n]", document) else ""
