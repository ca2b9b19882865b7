"""What a reader of a text format works with.

A file is split into pieces, so that several workers can share it. A piece is a range of places. Each format chooses
what a place counts, such as bytes of text in JSON Lines, or rows in Parquet.

A reader is a module with a `NAME`, a line in `corpus.py`, and these functions:

- `examine(file, stream, column)` looks at the file's start, and returns the `TextFile` with its column and dialect
  filled in. The reader of archives gets the whole `Reading` in place of `column`.
- `pieces(file, piece_bytes)` splits the file. If that takes reading all of it, the function is absent or returns None.
- `lazy_batches(piece)` yields batches of rows from `piece.entry` on. It may run past `piece.stop`.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from .. import charsets

BATCH_BYTES = 2**20  # of text that is encoded at once. With less, the code around the tokenizer shows in the profile
MAX_DOCUMENT_BYTES = 128 * 2**20
END = 2**62  # a place past the end of any file
BLANK = " \t\n\r\v\f"  # all else is text

ENCODING_REMEDY = "If the file has another encoding, pass it as encoding (such as --encoding cp1252)"


@dataclass(frozen=True)
class Reading:
    """The arguments that say how files are read."""

    text_column: str | None = None
    text_format: str | None = None
    document_per: str = "file"
    encoding: str | None = None
    separator: str | None = None
    fields: tuple[str, ...] = ()  # for chat: read these fields of each row, and not one column; any may be missing


@dataclass(frozen=True)
class TextFile:
    path: str
    size: int
    modified_ns: int
    sample_xxh3: str  # of evenly spread windows, which cover all of a small file
    format: str
    text_bytes: int  # an estimate
    measured: bool = True  # whether the estimate is close; that of a compressed file may be far off
    seekable: bool = True  # whether its bytes are the text's: no compression, and UTF-8
    encoding: str = "utf-8"
    column: tuple[str, ...] = ()  # the path to the text through nested fields, such as ("page", "body")
    dialect: tuple[Any, ...] = ()  # what else its reader has found out
    fields: tuple[str, ...] = ()  # where whole rows are read in place of a column: see whole_rows.py


class Piece(NamedTuple):
    """The batches of a file that begin from `start` up to `stop`. Places are in the format's own measure."""

    file: TextFile
    entry: int  # the last place up to `start` at which reading can begin
    start: int
    stop: int
    size: int  # about how many bytes of text that is


def whole(file: TextFile) -> Piece:
    return Piece(file, 0, 0, END, file.text_bytes)


class RowProblem(Exception):
    """Why a row gives no document. Its reader adds the row's number."""

    def __init__(self, reason: str, remedy: str = "Fix or remove it") -> None:
        self.reason = reason
        self.remedy = remedy

    def at(self, row: int) -> "BadRow":
        return BadRow(row, self.reason, self.remedy)


class BadRow(NamedTuple):
    row: int  # from 1
    reason: str
    remedy: str


Row = tuple[int, str] | BadRow  # a document comes after its row's number


class TextBatch(NamedTuple):
    texts: list[str]
    rows: list[int]  # of the texts, counted as those of bad rows are
    bad_rows: list[BadRow]
    # A piece that begins in mid-file cannot know its first line's number. It counts from its own start, and its
    # batches say how many lines they cover, which the later pieces of the file have to add.
    lines: int = 0


class LazyBatch(NamedTuple):
    """Rows that are not parsed yet, so that passing over them is cheap."""

    place: int
    fraction: float  # of the stored file that has been read
    parse: Callable[[], TextBatch]


def too_long() -> RowProblem:
    limit = f"{MAX_DOCUMENT_BYTES / 2**20:g} MiB"
    return RowProblem(f"it is longer than {limit}, the limit for one document", "Split the document")


def undecodable(error: UnicodeDecodeError, encoding: str) -> RowProblem:
    return RowProblem(f"byte {error.start + 1} is not {encoding.upper()}", ENCODING_REMEDY)


def decoded(line: bytes, encoding: str) -> str:
    """Decode a line, dropping a byte-order mark: joined files have them mid-file. `encoding` is for the message."""
    if len(line) > MAX_DOCUMENT_BYTES:
        raise too_long()
    try:
        return charsets.decode(line, charsets.UTF8)
    except UnicodeDecodeError as error:
        raise undecodable(error, encoding) from None


def checked(text: str, encoding: str | None = None) -> str:
    """Raise unless the text is valid Unicode and short enough. Pass `encoding` if bad bytes became surrogates."""
    try:
        size = len(text) if text.isascii() else len(text.encode())
    except UnicodeEncodeError as error:
        place = f"character {error.start + 1} of its text"
        if encoding and "\udc80" <= text[error.start] <= "\udcff":
            raise RowProblem(f"{place} is not {encoding.upper()}", ENCODING_REMEDY) from None
        raise RowProblem(f"{place} is a lone surrogate") from None
    if size > MAX_DOCUMENT_BYTES:
        raise too_long()
    return text


def gather(rows: Iterable[Row], fraction: Callable[[], float]) -> Iterator[LazyBatch]:
    """Group parsed rows into batches, for formats that cannot skip rows unparsed. Places count characters and rows."""
    batch, first, place = TextBatch([], [], []), 0, 0
    for row in rows:
        if isinstance(row, BadRow):
            batch.bad_rows.append(row)
        else:
            batch.rows.append(row[0])
            batch.texts.append(row[1])
            place += len(row[1]) + 8
        if place - first >= BATCH_BYTES or batch.bad_rows:  # at once, since it may end the job
            yield ready(first, fraction(), batch)
            batch, first = TextBatch([], [], []), place
    yield ready(first, 1, batch)


def ready(place: int, fraction: float, batch: TextBatch) -> LazyBatch:
    return LazyBatch(place, fraction, lambda: batch)
