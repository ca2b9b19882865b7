"""Arrow's IPC files and streams, and the folders of `save_to_disk`. Uncompressed batches are read in place."""

import mmap
import struct
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...files import File, finder
from ...files.finder import indexes
from ..layout import Request
from .columns import Way
from .record_batches import RecordBatchTable, Records, text_array, texts_in, trimmed
from .table import ALL, Table, Texts, decoding

NAME = "arrow"
RANK = 2
SUFFIXES = (".arrow", ".arrows", ".feather", ".ipc")
_FILE_MAGIC = b"ARROW1\0\0"
_MARKER = b"\xff\xff\xff\xff"  # before each message


def recognises(request: Request) -> bool:
    # The marker alone could be two tokens, so it counts only where the user has not said that there are bare ones.
    return request.is_named(SUFFIXES, (_FILE_MAGIC,) if request.dtype else (_FILE_MAGIC, _MARKER))


def tables(request: Request) -> list[Table]:
    if not (request.folder and request.has("state.json")):
        return [ArrowTable(File.at(path)) for path in finder.shards(request, SUFFIXES)]
    finder.no_split(request)
    with indexes.parsing(request.folder / "state.json"):
        files = [request.folder.inside(name) for name in indexes.saved_names(request.folder) or ()]
        if not files or len(set(files)) < len(files):
            raise ValueError("it lists no file, or one twice")
    return [ArrowTable(File.at(path)) for path in files]


class ArrowTable(RecordBatchTable):
    def ipc(self) -> tuple[NDArray[np.uint8], NDArray[np.uint8] | None]:
        """The bytes of the file or stream, and the mapping in which they lie."""
        mapping = self.file.mapped()
        return mapping, mapping

    def schema(self) -> Any:
        import pyarrow as pa

        content = self.ipc()[0]
        reader = pa.ipc.open_file(pa.py_buffer(content)) if _is_file(content) else pa.ipc.open_stream(_stream(content))
        return reader.schema

    def batches(self, column: str | None, start: int, stop: int) -> Iterator[Records]:
        content, mapping = self.ipc()
        stream = _stream(content)
        part, first = (stream, 0) if (start, stop) == (0, ALL) else _part(stream, start, stop)
        for rows, _ in _read_stream(part, column):
            if (wanted := trimmed(rows, first, start, stop)).num_rows:
                yield Records(wanted, mapping=mapping)
            first += rows.num_rows

    def all_texts(self, way: Way, step: int) -> Iterator[tuple[Texts, float]]:
        """Each record batch, `step` rows at a time, with the fraction of the file that lies before them.

        The file may be one huge batch. What has been read is given back, or it would count as the process's memory.
        """
        with decoding(self.file.path, MemoryError):
            with open(self.file.local_path(), "rb") as stored:
                mapping = mmap.mmap(stored.fileno(), 0, access=mmap.ACCESS_READ)
            content, row, before = np.frombuffer(mapping, np.uint8), 0, 0.0
            for rows, after in _read_file(content) if _is_file(content) else _read_stream(_stream(content), way[0]):
                for texts in texts_in(text_array(rows, way), row, step):
                    yield texts, before + (after - before) * (texts.first_row - row) / rows.num_rows
                    mapping.madvise(mmap.MADV_DONTNEED)
                row, before = row + rows.num_rows, after


def _read_stream(stream: Any, column: str | None) -> Iterator[tuple[Any, float]]:
    """The record batches, each with the fraction of the stream at which it ends."""
    import pyarrow as pa

    fields = None if column is None else [pa.ipc.open_stream(stream).schema.names.index(column)]
    source = pa.BufferReader(stream)
    for rows in pa.ipc.open_stream(source, options=pa.ipc.IpcReadOptions(included_fields=fields, use_threads=False)):
        yield rows, source.tell() / source.size()
    if source.tell() != source.size():
        raise ValueError("its batches end before it does")


def _read_file(content: NDArray[np.uint8]) -> Iterator[tuple[Any, float]]:
    """Like `_read_stream`, but by the file's footer, which works even if no complete stream precedes it."""
    import pyarrow as pa

    reader = pa.ipc.open_file(pa.py_buffer(content))
    return ((reader.get_batch(i), (i + 1) / reader.num_record_batches) for i in range(reader.num_record_batches))


def _is_file(content: NDArray[np.uint8]) -> bool:
    is_file = content[: len(_FILE_MAGIC)].tobytes() == _FILE_MAGIC
    if is_file and content[-6:].tobytes() != _FILE_MAGIC[:6]:
        raise ValueError("it is truncated")
    return is_file


def _stream(content: NDArray[np.uint8]) -> Any:
    """A file is a stream between a magic and a footer. A stream that was cut between batches would pass for whole."""
    import pyarrow as pa

    if _is_file(content):
        (footer,) = struct.unpack("<I", content[-10:-6].tobytes())
        content = content[len(_FILE_MAGIC) : max(0, len(content) - 10 - footer)]
        content = content[int(np.argmax(content[:64] != 0)) // 8 * 8 :]  # some writers pad the magic further
    if content[-8:].tobytes() != _MARKER + bytes(4):
        raise ValueError("it lacks the mark at the end of an Arrow stream, so it is truncated or unfinished")
    return pa.py_buffer(content)


def _part(stream: Any, start: int, stop: int) -> tuple[Any, int]:
    """A stream of just the batches with these rows, and its first row. Nothing is unpacked to find them."""
    import pyarrow as pa

    kept, first, end = [], 0, 0
    for message in pa.ipc.MessageReader.open_stream(stream):
        if message.type == "record batch":
            end += _batch_rows(message.metadata.to_pybytes())
            if end <= start:
                first = end
                continue
        kept.append(message.serialize())
        if end >= stop:
            break
    return pa.py_buffer(b"".join(kept)), first


def _batch_rows(metadata: bytes) -> int:
    """`Message.header.length` from a FlatBuffer that pyarrow has verified, and whose fields it does not show."""

    def field(table: int, number: int) -> int:
        fields = table - struct.unpack_from("<i", metadata, table)[0]
        present = 4 + 2 * number < struct.unpack_from("<H", metadata, fields)[0]
        offset = struct.unpack_from("<H", metadata, fields + 4 + 2 * number)[0] if present else 0
        return table + offset if offset else 0

    header = field(struct.unpack_from("<I", metadata)[0], 2)
    length = field(header + struct.unpack_from("<I", metadata, header)[0], 0)
    return struct.unpack_from("<q", metadata, length)[0] if length else 0
