"""What MDS and litData share: a table of items, each with the sizes of its columns and then their values.

All items of a file are parsed at once, with NumPy. Damage raises ValueError.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

from ...files import File
from .table import BATCH_ROWS, Texts, TokenRows

MAX_FILE_BYTES = 2**32 - 1  # offsets have 32 bits
_READ_BYTES = 16 * 2**20
_MAX_RANK = 64
_MAX_SNAPPY_RATIO = 32


class Cells(NamedTuple):
    """A range of bytes for each row. All lie within `content`."""

    content: NDArray[np.uint8]
    starts: NDArray[np.int64]
    ends: NDArray[np.int64]

    def peek(self, dtype: DTypeLike) -> NDArray[np.int64]:
        width = np.dtype(dtype).itemsize
        require(self.ends - self.starts >= width, "ends within its header")
        at_every_byte = np.ndarray(max(0, len(self.content) - width + 1), dtype, self.content, 0, (1,))
        return at_every_byte[self.starts].astype(np.int64)

    def take(self, dtype: DTypeLike) -> tuple[NDArray[np.int64], "Cells"]:
        """The number at the start of each, and the rest."""
        return self.peek(dtype), self._replace(starts=self.starts + np.dtype(dtype).itemsize)

    def only(self, rows: Any) -> "Cells":
        return Cells(self.content, self.starts[rows], self.ends[rows])

    def value(self) -> bytes:
        """The bytes of the only row."""
        return self.content[self.starts.item() : self.ends.item()].tobytes()

    def as_texts(self, first_row: int) -> Iterator[Texts]:
        for first in range(0, len(self.starts), BATCH_ROWS):
            part = self.only(slice(first, first + BATCH_ROWS))
            yield Texts(part.content.data, part.starts, part.ends, first_row + first)

    def column(self, sizes: Sequence[int | None], wanted: int) -> "Cells":
        """One column of items. Those whose size is None have it in a u32 at the front of the item."""
        rest, before, total = self, np.zeros_like(self.starts), np.zeros_like(self.starts)
        for number, fixed in enumerate(sizes):
            size, rest = rest.take("<u4") if fixed is None else (fixed, rest)
            if number == wanted:
                before, own = total, size
            total = total + size
        require(rest.starts + total == rest.ends, "is not as long as its columns")
        return Cells(self.content, rest.starts + before, rest.starts + before + own)

    def after_shape(self, ranks: NDArray[np.int64], dimension: DTypeLike, width: int) -> "Cells":
        """The data of arrays, which follows their dimensions and must fit them."""
        require(ranks <= _MAX_RANK, "has an array with too many dimensions")
        starts, elements = self.starts.copy(), np.ones(len(ranks))
        for axis in range(int(ranks.max(initial=0))):
            more = ranks > axis
            extent, rest = Cells(self.content, starts[more], self.ends[more]).take(dimension)
            elements[more] = np.clip(elements[more] * extent, -1, 2.0**53)
            starts[more] = rest.starts
        require(elements * width == self.ends - starts, "has an array that does not fit its shape")
        return self._replace(starts=starts)

    def as_tokens(self, dtype: np.dtype[Any], in_place: bool) -> TokenRows:
        lengths, rest = np.divmod(self.ends - self.starts, dtype.itemsize)
        require(rest == 0, f"is not a whole number of {dtype} tokens")
        return TokenRows(self.content, self.starts, lengths, dtype, 0 if in_place else None)


def require(holds: NDArray[np.bool_], problem: str) -> None:
    if not holds.all():
        raise ValueError(f"a row {problem}")


def item_offsets(content: NDArray[np.uint8], at: int, count: int) -> NDArray[np.int64]:
    """The `count` + 1 places that bound the items."""
    if at + 4 * (count + 1) > len(content):
        raise ValueError(f"it is too short for {count} rows")
    table = np.frombuffer(content, "<u4", count + 1, at).astype(np.int64)
    require(np.diff(table) >= 0, "ends before it starts")
    return table


def items_of(content: NDArray[np.uint8], count: int) -> Cells:
    """The items of a file that begins with their number and their offsets."""
    if (stored := int.from_bytes(content[:4].tobytes(), "little")) != count:
        raise ValueError(f"it has {stored} rows, and index.json says {count}")
    table = item_offsets(content, 4, count)
    if table[0] < 4 * (count + 2) or table[-1] != len(content):
        raise ValueError("its offsets do not fit its size")
    return Cells(content, table[:-1], table[1:])


def outline(file: File, count: int) -> NDArray[np.uint8]:
    """Such a file up to its first item, and then zeros, which take no memory."""
    head = file.read(0, max(4 * (count + 2), int.from_bytes(file.read(4, 4), "little")))
    content = np.zeros(file.size, np.uint8)
    content[: len(head)] = np.frombuffer(head, np.uint8)
    return content


def one_type(codes: NDArray[np.int64], types: dict[int, str]) -> np.dtype[Any]:
    if (code := int(codes[0])) not in types or (codes != code).any():
        raise ValueError("the column's arrays are not all of one integer type")
    return np.dtype(types[code])


def unpack(packed: NDArray[np.uint8], codec: str, size: int, exact: bool = True) -> NDArray[np.uint8]:
    """Memory grows with what really comes out, and never past `size`, whatever an index or a frame claims."""
    import pyarrow as pa

    if codec == "snappy":  # it has no streams, and begins with its size in groups of 7 bits
        groups = packed[: int(np.argmax(packed[:5] < 128)) + 1].tolist()
        claimed = sum((group & 127) << 7 * i for i, group in enumerate(groups))
        if claimed != size or size > _MAX_SNAPPY_RATIO * len(packed):
            raise ValueError(f"it does not unpack to {size} bytes")
        return np.frombuffer(pa.decompress(pa.py_buffer(packed), size, codec), np.uint8)
    stream, parts, total = pa.CompressedInputStream(pa.py_buffer(packed), codec), [], 0
    while total <= size and (part := stream.read_buffer(min(size + 1 - total, _READ_BYTES, 8 * len(packed) + total))):
        parts.append(np.frombuffer(part, np.uint8))
        total += part.size
    if total > size or (exact and total < size):
        raise ValueError(f"it does not unpack to {size} bytes" if exact else "a row unpacks to too many bytes")
    return parts[0] if len(parts) == 1 else np.concatenate([np.empty(0, np.uint8), *parts])
