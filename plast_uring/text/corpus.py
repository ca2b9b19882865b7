"""Telling the format of a file, and reading it with that format's module."""

import contextlib
import dataclasses
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import xxhash

from ..errors import DataError, printable, trying_to
from ..files import File, parallel, signatures
from ..files.remote import Object
from . import (
    archive,
    arrow,
    delimited,
    iterable,
    json_array,
    jsonl,
    lines,
    opening,
    parquet,
    plain,
    tables,
    warc,
    whole_rows,
)
from .base import END, BadRow, LazyBatch, Piece, TextBatch, TextFile, whole
from .base import Reading as Reading

TEXT_FORMATS = ("json", delimited.NAME, delimited.UNQUOTED, plain.NAME)  # what the user may pass
_READERS: dict[str, Any] = {
    r.NAME: r
    for r in (jsonl, json_array, delimited, plain, parquet, arrow, tables, iterable, whole_rows, archive, warc)
}
_BY_MAGIC = {
    rb"PAR1": parquet.NAME,
    rb"ARROW1|\xff\xff\xff\xff": arrow.NAME,
    signatures.TAR: archive.NAME,
    warc.MAGIC: warc.NAME,
}
_USUAL_COMPRESSION = 4
_SAMPLE_WINDOWS = 16
_SAMPLE_WINDOW_BYTES = 16 * 1024
_FULLY_SAMPLED_BYTES = _SAMPLE_WINDOWS * _SAMPLE_WINDOW_BYTES
_EXAMINING_THREADS = 8


def examine_all(paths: Sequence[str], reading: Reading) -> list[TextFile]:
    """Many at once, since a network filesystem takes its time for each file."""

    def examine_some(start: int) -> list[TextFile]:
        return [examine(path, reading) for path in paths[start : start + step]]

    step = min(256, max(16, len(paths) // _EXAMINING_THREADS))
    with ThreadPoolExecutor(_EXAMINING_THREADS) as threads:
        return [file for some in threads.map(examine_some, range(0, len(paths), step)) for file in some]


def examine(path: str, reading: Reading, *, sampled: bool = True) -> TextFile:
    """Find a file's format and column. `sampled=False` skips `sample_xxh3`, which takes many requests at a URL."""
    status = File.at(path).status
    if shard := tables.table_at(path):
        path, status = shard.file
        with trying_to(f"read {path}"):
            sample = _sample(path, status.st_size) if sampled else ""
        file = TextFile(path, status.st_size, status.st_mtime_ns, sample, tables.NAME, status.st_size, seekable=False)
        if reading.fields:
            return whole_rows.examine(dataclasses.replace(file, fields=reading.fields))
        return tables.examine(file, shard, reading.text_column)
    with trying_to(f"read {path}"), opening.open_text(path, reading.encoding) as text:
        name = _format(path, text, reading)
        if name in _BY_MAGIC.values():
            text = text._replace(reader=text.unpacked, encoding="utf-8")
        head_bytes = len(text.reader.peek())
        measured = text.compression is None or head_bytes < opening.HEAD_BYTES
        unpacked_bytes = head_bytes if measured else max(head_bytes, status.st_size * _USUAL_COMPRESSION)
        file = TextFile(
            path=path,
            size=status.st_size,
            modified_ns=status.st_mtime_ns,
            sample_xxh3=_sample(path, status.st_size) if sampled else "",
            format=delimited.NAME if name == delimited.UNQUOTED else name,
            text_bytes=unpacked_bytes if text.compression else status.st_size,
            measured=measured,
            seekable=text.compression is None and text.encoding == "utf-8",
            encoding=text.encoding,
            fields=reading.fields,
        )
        if reading.fields and name in (plain.NAME, warc.NAME):
            raise DataError(f"{path} is plain text, which has no conversations. Leave it out, or pass text_format.")
        if reading.fields and name in whole_rows.TABLE_FORMATS:
            return whole_rows.examine(file)
        if name == archive.NAME:
            return archive.examine(file, text, reading)
        if file.format in (delimited.NAME, plain.NAME):
            file = dataclasses.replace(file, dialect=plain.dialect(reading) if name == plain.NAME else (name,))
        examined: TextFile = _READERS[file.format].examine(file, text, reading.text_column)
    return examined


def _format(path: str, text: opening.TextReader, reading: Reading) -> str:
    """The format: from the first bytes of a binary file, else from `text_format`, else from the content or name."""
    start = text.unpacked.peek()
    binary, remedy = signatures.explain(start, _BY_MAGIC), signatures.explain(start)
    by_suffix = opening.format_by_name(path)
    if binary in (parquet.NAME, arrow.NAME) and text.compression:
        remedy = f"It is {binary} compressed with {text.compression}: decompress it first"
    elif not binary and by_suffix in _BY_MAGIC.values():
        remedy = remedy or "It is empty or damaged: download or write it again"
    if remedy:
        raise DataError(f"cannot read {path}. {remedy}.")
    if binary:
        return binary
    head, name = text.head(), reading.text_format
    if name is None and json_array.LOOKS_LIKE_JSON.match(head):
        if by_suffix not in (None, "json"):
            raise DataError(
                f"{path} is named like {by_suffix} but begins like JSON. Pass text_format='json' or "
                f"text_format={by_suffix!r}."
            )
        name = "json"
    name = name or by_suffix or ("json" if not head else plain.NAME if plain.dialect(reading) != ("file",) else None)
    if name is None:
        raise DataError(
            f"cannot tell the format of {path}. Pass one of {', '.join(map(repr, TEXT_FORMATS))} as text_format, "
            "or, if the file is not part of the corpus, leave it out."
        )
    if name == "json":
        return json_array.NAME if json_array.SPANS_LINES.match(head) else jsonl.NAME
    return name


def _sample(path: str, size: int) -> str:
    digest = xxhash.xxh3_64()
    last_start = max(0, size - _SAMPLE_WINDOW_BYTES)
    starts = sorted({last_start * i // (_SAMPLE_WINDOWS - 1) for i in range(_SAMPLE_WINDOWS)})
    if isinstance(known := File.at(path).status, Object):
        windows = parallel.in_order(lambda at: known.kept(at, min(size, at + _SAMPLE_WINDOW_BYTES)), starts, True)
        return xxhash.xxh3_64_hexdigest(b"".join(windows))
    with opening.open_stored(path) as stored:
        for start in starts:
            stored.seek(start)
            digest.update(stored.read1(_SAMPLE_WINDOW_BYTES))
    return digest.hexdigest()


def stamp(file: TextFile) -> int:
    """The file's modification time, or 0 if the file is so small that `sample_xxh3` covers all of it."""
    return file.modified_ns if file.size > _FULLY_SAMPLED_BYTES else 0


def is_blamed(file: TextFile, error: DataError) -> bool:
    return any(printable(file.path) + after in str(error) for after in ",.: ")


def check_unchanged(file: TextFile) -> None:
    if file.format != iterable.NAME:
        now = File.at(file.path).status  # of a remote file, each read has compared the version
        if (now.st_size, now.st_mtime_ns) != (file.size, file.modified_ns):
            raise DataError(f"{file.path} changed while it was read. Run the job again once the file is complete.")


def pieces(file: TextFile, piece_bytes: int) -> list[Piece] | None:
    """None for a file that can only be read from its start, and whose length shows only then."""
    reader = _READERS[file.format]
    with trying_to(f"read {file.path}"):
        return reader.pieces(file, piece_bytes) if hasattr(reader, "pieces") else None


def name_of(file: TextFile) -> str:
    return iterable.PLACE if file.format == iterable.NAME else file.path


def refusal(piece: Piece, batch: TextBatch) -> DataError:
    """The error for the first bad row of a batch."""
    file, bad = piece.file, batch.bad_rows[0]
    if piece.entry and file.format in (jsonl.NAME, plain.NAME):
        with trying_to(f"read {file.path}"):
            bad = BadRow(bad.row + lines.count_before(piece), bad.reason, bad.remedy)
    noun = "line" if file.format in (jsonl.NAME, plain.NAME, delimited.NAME) else "row"
    return DataError(
        f"{name_of(file)}, {noun} {bad.row}: {bad.reason}. {bad.remedy}. "
        "To leave out bad rows, pass on_error='skip' (--on-error skip)."
    )


def documents(file: TextFile) -> Generator[str, None, None]:
    """All texts of a file. A bad row raises."""
    found = pieces(file, END)
    with contextlib.closing(PieceReader()) as reader:
        for piece in [whole(file)] if found is None else found:
            for batch in reader.read(piece):
                if batch.bad_rows:
                    raise refusal(piece, batch)
                yield from batch.texts


class PieceReader:
    """Reads pieces. It keeps its place, so that a later piece of the same stream does not begin at the start again."""

    def __init__(self) -> None:
        self._piece: Piece | None = None  # the last one, if it was read to its end
        self._lazy_batches: Generator[LazyBatch, None, None] | None = None
        self._next: LazyBatch | None = None

    def read(self, piece: Piece) -> Iterator[TextBatch]:
        last, self._piece = self._piece, None
        with trying_to(f"read {piece.file.path}"):
            if not (self._lazy_batches and last and last[:2] == piece[:2] and last.stop <= piece.start):
                self.close()
                self._lazy_batches = _READERS[piece.file.format].lazy_batches(piece)
                self._next = next(self._lazy_batches, None)
            while self._next and self._next.place < piece.stop:
                if self._next.place >= piece.start:
                    yield self._next.parse()
                self._next = next(self._lazy_batches, None)
        self._piece = piece

    @property
    def at_end(self) -> bool:
        return self._next is None

    @property
    def fraction(self) -> float:
        """The share of the file that has been read."""
        return 1 if self._next is None else self._next.fraction

    def close(self) -> None:
        if self._lazy_batches:
            self._lazy_batches.close()
        self._piece = self._lazy_batches = self._next = None
