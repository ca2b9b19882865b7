"""Arrow files and streams, as in a folder that `datasets` has saved. A place counts bytes of text and batches."""

import dataclasses
import mmap
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ..files import File, remote
from . import columnar, opening
from .base import LazyBatch, Piece, TextFile

NAME = "arrow"
_END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"
_SLICE_ROWS = 1024


def _local(path: str) -> str:
    return File.at(path).local_path() if remote.is_url(path) else path


@contextmanager
def _open(path: str) -> Iterator[tuple[Any, Iterator[tuple[Any, float, float]], mmap.mmap]]:
    """The schema, and the record batches with the fractions of the file before and after each.

    The file is mapped, because it may be one huge record batch, which would have to be read as a whole.
    """
    import pyarrow as pa

    def from_file() -> Iterator[tuple[Any, float, float]]:
        for i in range(count := reader.num_record_batches):
            yield reader.get_batch(i), i / count, (i + 1) / count

    def from_stream() -> Iterator[tuple[Any, float, float]]:
        end = 0
        for record_batch in reader:
            start, end = end, content.tell()
            yield record_batch, start / len(mapping), end / len(mapping)
        # A stream that is cut between two batches is valid, but lacks the marker.
        if content.tell() != len(mapping) or end == len(mapping) or mapping[-8:] != _END_OF_STREAM:
            raise OSError("it does not end in the marker that closes a stream")

    with columnar.decoding(path), open(_local(path), "rb") as stored:
        mapping = mmap.mmap(stored.fileno(), 0, access=mmap.ACCESS_READ)
        stored.close()  # the mapping has a descriptor of its own
        content, is_file = pa.BufferReader(pa.py_buffer(mapping)), mapping[:6] == b"ARROW1"
        reader = (pa.ipc.open_file if is_file else pa.ipc.open_stream)(content)
        yield reader.schema, from_file() if is_file else from_stream(), mapping


def examine(file: TextFile, text: opening.TextReader, column: str | None) -> TextFile:
    with _open(file.path) as (schema, _, _):
        return dataclasses.replace(file, column=columnar.choose_column(file.path, schema, column))


def pieces(file: TextFile, piece_bytes: int) -> None:
    return None


def lazy_batches(piece: Piece) -> Iterator[LazyBatch]:
    file = piece.file
    row = place = 0
    with _open(file.path) as (_, record_batches, mapping):
        for record_batch, before, after in record_batches:
            record_batch.validate()
            array = columnar.text_array(record_batch, file.column)
            columnar.validate_references(array)
            for start in range(0, len(array), _SLICE_ROWS):
                fraction = before + (after - before) * start / len(array)
                for _, size, parse in columnar.batches(file, array[start : start + _SLICE_ROWS], row + start):
                    yield LazyBatch(place, fraction, parse)
                    place += size + 1
                mapping.madvise(mmap.MADV_DONTNEED)  # else all that was read counts as the worker's memory
            row += len(array)
