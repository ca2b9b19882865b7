"""Web archives whose text has been extracted, such as Common Crawl's WET files. A row is a record.

Only the body of a record of text is a document: neither its header, nor the records that describe the crawl.
"""

import io
import itertools
import re
from collections.abc import Iterator

from ..errors import DataError
from . import base, opening, plain
from .base import BadRow, LazyBatch, Piece, RowProblem, TextFile

NAME = "warc"
MAGIC = rb"WARC/[01]\.[0-9]+\r?\n"
_ABOUT_THE_CRAWL = (b"warcinfo", b"request", b"metadata", b"revisit")
_MAX_LINE_BYTES = 2**20


def examine(file: TextFile, text: opening.TextReader, column: str | None) -> TextFile:
    return file


def lazy_batches(piece: Piece) -> Iterator[LazyBatch]:
    with opening.open_text(piece.file.path, piece.file.encoding) as text:
        yield from base.gather(_rows(piece.file.path, text.unpacked), text.fraction)


def _rows(path: str, reader: io.BufferedReader) -> Iterator[base.Row]:
    lines = iter(lambda: reader.readline(_MAX_LINE_BYTES), b"")
    for number, first in enumerate(filter(bytes.strip, lines), 1):
        fields = (line.lower().partition(b":") for line in itertools.takewhile(bytes.strip, lines))
        header = {name.strip(): value.strip() for name, _, value in fields}
        kind, length = header.get(b"warc-type"), header.get(b"content-length", b"")
        body, left = b"", int(length) if re.match(MAGIC, first) and re.fullmatch(rb"[0-9]{1,18}", length) else -1
        is_too_long = left > base.MAX_DOCUMENT_BYTES
        while left > 0 and (body := reader.read(min(left, base.MAX_DOCUMENT_BYTES))):
            left -= len(body)
        if left:
            raise DataError(f"{path} is cut off or damaged at record {number}. Download it again.")
        if kind in _ABOUT_THE_CRAWL:
            continue
        if kind != b"conversion" and not header.get(b"content-type", b"").startswith(b"text/plain"):
            remedy = "Use the crawl's WET files, or extract the text first"
            yield RowProblem("it is a raw web page, not extracted text", remedy).at(number)
        elif is_too_long:
            yield base.too_long().at(number)
        else:
            row = plain.document(body, number, "utf-8")
            yield RowProblem(row.reason).at(number) if isinstance(row, BadRow) else row
