"""Megatron's `.idx`, with one sequence per document, as our shards have it."""

import struct
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...errors import DataError
from ...files import File, Status
from ...files.checksums import CheckedFile
from ..layout import Boundaries

MAGIC = b"MMIDIDX\0\0"
_HEADER = struct.Struct("<9sQBQQ")  # magic, version, dtype code, sequences, documents + 1
_CODE_BY_WIDTH = {2: 8, 4: 4}  # uint16 and int32: there is no code for uint32
_STEP = 2**20  # entries that are encoded at once


def size(documents: Any) -> Any:
    """The bytes in an index of so many documents. It takes one count, or an array of them."""
    return _HEADER.size + 20 * documents + 8


def _header(documents: int, width: int) -> bytes:
    return _HEADER.pack(MAGIC, 1, _CODE_BY_WIDTH[width], documents, documents + 1)


def lengths_in(content: bytes, documents: int) -> NDArray[np.int32]:
    return np.frombuffer(content, "<i4", documents, _HEADER.size)


def encode(lengths: NDArray[Any], width: int) -> Iterator[bytes]:
    """The file's content, in parts of bounded size."""
    yield _header(len(lengths), width)
    parts = [lengths[first : first + _STEP] for first in range(0, len(lengths), _STEP)]
    for part in parts:
        yield part.astype("<i4").tobytes()
    before = 0
    for part in parts:
        ends = before + np.cumsum(part, dtype="<i8")
        yield ((ends - part) * width).tobytes()
        before = int(ends[-1])
    for first in range(0, len(lengths) + 1, _STEP):
        yield np.arange(first, min(first + _STEP, len(lengths) + 1), dtype="<i8").tobytes()


@dataclass(slots=True)
class Index:
    """Reads single entries, so that opening a dataset does not depend on the number of its documents."""

    file: File
    count: int
    tokens: int
    width: int

    @property
    def status(self) -> Status:
        return self.file.status

    def span(self, document: int) -> tuple[int, int]:
        header = self._read(0, _HEADER.size)
        (length,) = struct.unpack("<i", self._read(_HEADER.size + 4 * document, 4))
        start, end = struct.unpack("<qq", self._read(_HEADER.size + 4 * self.count + 8 * document, 16))
        if document == self.count - 1:
            end = self.tokens * self.width
        if (
            header != _header(self.count, self.width)
            or start % self.width
            or not 0 <= start <= end <= self.tokens * self.width
            or end - start != length * self.width
        ):
            raise DataError(
                f"{self.file.path} is damaged: its header or its entry for document {document} does not fit the shard. "
                "Restore it, or pretokenize again with overwrite."
            )
        return start // self.width, end // self.width

    def boundaries(self) -> Boundaries:
        mapping = self.file.checked_mapping() if isinstance(self.file, CheckedFile) else None
        content = self.file.mapped() if mapping is None else mapping.content
        header = content[: _HEADER.size] if mapping is None else mapping.copy(content[: _HEADER.size])
        if header.tobytes() != _header(self.count, self.width):
            raise DataError(
                f"{self.file.path} is damaged: its header does not fit the shard. "
                "Restore it, or pretokenize again with overwrite."
            )
        lengths = np.frombuffer(content, "<i4", self.count, _HEADER.size)
        places = np.frombuffer(content, "<i8", self.count, _HEADER.size + lengths.nbytes)
        return Boundaries(self.file.path, places, self.width, lengths, mapping)

    def _read(self, offset: int, length: int) -> bytearray:
        content = bytearray(length)
        self.file.read_into(offset, memoryview(content))
        return content
