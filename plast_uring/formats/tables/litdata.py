"""Lightning's litData. Its index does not say which of five layouts a chunk has, so each is told from the file."""

import functools
import json
import re
import struct
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...errors import DataError
from ...files import File, Folder
from ...files.finder import indexes
from ..layout import Request
from .arrow import ArrowTable
from .cells import MAX_FILE_BYTES, Cells, item_offsets, items_of, one_type, outline, unpack
from .columns import Column, Holds, Way
from .parquet import ParquetTable
from .table import ALL, BATCH_ROWS, LazyRows, Table, Texts, TokenRows, decoding

NAME = "litdata"
RANK = 0
SUFFIXES = ()
_CHUNK = re.compile(r"/chunk-[0-9]+-[0-9]+(\.zstd[^/.\0]*)?\.bin\0")
_ZSTD = b"\x28\xb5\x2f\xfd"
_ARROW_TRAILER = b"LDARW01\0"
_FRAMED = b"LDFZ01\0\0"
_FRAMED_HEADER = struct.Struct("<8sHHIII")  # magic, version, flags, items, items in a frame, frames
_FRAME = struct.Struct("<IIQII")  # first item, items, offset, packed size, unpacked size
_MAX_ITEM_BYTES = 2**30
_TYPES = {
    "tensor": {11: "u1", 12: "i1", 13: "i2", 14: "i2", 15: "i4", 16: "i4", 17: "i8", 18: "i8", 20: "u2"},
    "numpy": dict(enumerate(("i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8"))),
}
_SCALARS = {"int": "<i8", "float": "<f8", "bool": "?"}


def recognises(request: Request) -> bool:
    return "chunks" in request.index_json or _CHUNK.search(request.text) is not None


def tables(request: Request) -> list[Table]:
    return indexes.listed(request, parse_index)


def parse_index(folder: Folder, index: Any) -> list[tuple[list[str], Callable[[], Table]]]:
    if not index["chunks"]:
        return []
    config = index["config"]
    loader = config.get("item_loader") or ("TokensLoader" if index["chunks"][0].get("dim") else "PyTreeLoader")
    if config.get("encryption"):
        raise DataError(f"the chunks in {folder} are encrypted. Write them again without encryption.")
    if loader not in ("TokensLoader", "PyTreeLoader", "ParquetLoader"):
        raise DataError(f"{folder} was written for {loader!r}. Only TokensLoader's and PyTreeLoader's chunks are read.")
    shared = {"bare": loader == "TokensLoader", "compressed": bool(config.get("compression"))}
    if loader != "ParquetLoader":
        names, serializers = _leaf_names(json.loads(config["data_spec"])[1]), config["data_format"]
        shared["leaves"] = leaves = dict(zip(names, map(str, serializers), strict=True))
        if len(leaves) < len(names) or (shared["bare"] and len(leaves) != 1):
            raise ValueError("its data_spec does not fit its item_loader")
    chunks: list[tuple[list[str], Callable[[], Table]]] = []
    for entry in index["chunks"]:
        path = folder.inside(entry["filename"])
        own = {key: indexes.count(entry, key) for key in ("chunk_size", "chunk_bytes")} | {"dim": entry.get("dim")}
        chunks.append(([path], functools.partial(_open, path, shared | own)))
    return chunks


def _open(path: str, settings: dict[str, Any]) -> Table:
    file = File.at(path)
    return ChunkTable(file, settings) if "leaves" in settings else ParquetTable(file)


def _leaf_names(spec: Any, prefix: str = "") -> list[str]:
    """The way to each leaf of an item, joined by dots. An item that is its own leaf is called "value"."""
    if spec["type"] is None:
        return [prefix[:-1] or "value"]
    children = spec["children_spec"]
    keys = json.loads(spec["context"]) if spec["type"].lower().endswith(".dict") else range(len(children))
    return [name for key, child in zip(keys, children, strict=True) for name in _leaf_names(child, f"{prefix}{key}.")]


@dataclass(frozen=True, kw_only=True)
class _Embedded(ArrowTable):
    content: NDArray[np.uint8]
    mapping: NDArray[np.uint8] | None

    def ipc(self) -> tuple[NDArray[np.uint8], NDArray[np.uint8] | None]:
        return self.content, self.mapping


@dataclass(frozen=True)
class ChunkTable(Table):
    is_outline: bool = False

    def outlined(self) -> Table | None:
        are_bare = self.settings["bare"] and all(
            kind.startswith("no_header_") for kind in self.settings["leaves"].values()
        )
        if not are_bare or self.settings["compressed"]:
            return None
        is_classic = not self.file.read(0, 8).startswith((_ZSTD, _FRAMED)) and not self._has_trailer()
        return replace(self, is_outline=True) if is_classic else None

    def all_columns(self) -> list[Column]:
        with decoding(self.file.path):
            if self._has_trailer() and (inner := self._embedded()):
                return inner.all_columns()
            return [Column((name,), kind, _holds(kind)) for name, kind in self.settings["leaves"].items()]

    def count(self) -> int:
        return int(self.settings["chunk_size"])

    def tokens(self, column: str, dtype: np.dtype[Any] | None, start: int, stop: int) -> Iterator[TokenRows]:
        count = tokens = 0
        with decoding(self.file.path):
            inner = self._embedded()
            for rows in inner.tokens(column, dtype, start, stop) if inner else self._tokens(column, dtype, start, stop):
                count, tokens = count + len(rows.lengths), tokens + int(rows.lengths.sum())
                yield rows
            if stop == ALL and count != self.count():
                raise ValueError(f"it has {count} rows, and index.json says {self.count()}")
            # The writer takes the type from the first item, and stores items of any other as they are.
            if stop == ALL and self.settings["bare"] and self.settings["dim"] not in (None, tokens):
                raise ValueError(f"it has {tokens} tokens of the index's type, which counts {self.settings['dim']}")

    def texts(self, way: Way, start: int, stop: int) -> Iterator[Texts]:
        with decoding(self.file.path):
            if inner := self._embedded():
                yield from inner.texts(way, start, stop)
                return
            for part, _ in self._items(start, stop):
                yield from self._cells(part, way[0]).as_texts(start)
                start += len(part.starts)

    def rows(self, names: Sequence[str], start: int) -> Iterator[LazyRows]:
        with decoding(self.file.path):
            if inner := self._embedded():
                yield from inner.rows(names, start)
                return
            for items, _ in self._items(0, ALL):
                yield from self._lazily(len(items.starts), functools.partial(self._values, items, names))

    def _row(self, number: int) -> dict[str, Any]:
        if inner := self._embedded():
            return inner.row(number)
        ((item, _),) = self._items(number, number + 1)
        return self._values(item, self.settings["leaves"], 0, 1)[0]

    def _values(self, items: Cells, names: Iterable[str], start: int, stop: int) -> list[dict[str, Any]]:
        part, kinds = items.only(slice(start, stop)), self.settings["leaves"]
        columns = {name: self._cells(part, name) for name in names}
        rows = range(stop - start)
        return [{name: _value(cells.only([row]), kinds[name]) for name, cells in columns.items()} for row in rows]

    def _tokens(self, column: str, dtype: np.dtype[Any] | None, start: int, stop: int) -> Iterator[TokenRows]:
        serializer = self.settings["leaves"][column]
        for part, in_place in self._items(start, stop):
            cells = self._cells(part, column)
            cells, stored = (cells, dtype) if serializer == "bytes" else _array(cells, serializer)
            assert stored is not None
            yield cells.as_tokens(stored, in_place)

    def _cells(self, part: Cells, column: str) -> Cells:
        names = list(self.settings["leaves"])
        return part if self.settings["bare"] else part.column([None] * len(names), names.index(column))

    def _mapped(self) -> NDArray[np.uint8]:
        if self.file.size != self.settings["chunk_bytes"] and self.file.read(0, 4) != _ZSTD:
            raise ValueError(f"it has {self.file.size} bytes, and index.json says {self.settings['chunk_bytes']}")
        return outline(self.file, self.count()) if self.is_outline else self.file.mapped()

    def _has_trailer(self) -> bool:
        return self.file.read(max(0, self.file.size - 8), 8) == _ARROW_TRAILER

    def _embedded(self) -> _Embedded | None:
        content = self._mapped()
        if content[-8:].tobytes() != _ARROW_TRAILER or content[:4].tobytes() == _ZSTD:
            return None
        size = int.from_bytes(content[-12:-8].tobytes(), "little")
        return _Embedded(self.file, content=content[max(0, len(content) - 12 - size) : -12], mapping=content)

    def _items(self, start: int, stop: int) -> Iterator[tuple[Cells, bool]]:
        """The items in parts, each with whether it lies in the file as it is."""
        content, stop = self._mapped(), min(stop, self.count())
        if content[:8].tobytes() == _FRAMED:
            yield from ((part, False) for part in _frames(content, self.count(), start, stop))
            return
        if packed := content[:4].tobytes() == _ZSTD:
            content = unpack(content, "zstd", min(self.settings["chunk_bytes"], MAX_FILE_BYTES))
        whole = items_of(content, self.count())
        if start == stop:
            return
        if whole.starts[0] != 4 * (self.count() + 2):
            raise ValueError("its items do not follow its offsets")
        if packed or not self.settings["compressed"]:
            yield whole.only(slice(start, stop)), not packed
            return
        for first in range(start, stop, BATCH_ROWS):
            _, starts, ends = whole.only(slice(first, min(stop, first + BATCH_ROWS)))
            parts = [unpack(content[a:b], "zstd", _MAX_ITEM_BYTES, False) for a, b in zip(starts, ends, strict=True)]
            bounds = np.cumsum([0, *map(len, parts)])
            yield Cells(np.concatenate(parts), bounds[:-1], bounds[1:]), False


def _frames(content: NDArray[np.uint8], count: int, start: int, stop: int) -> Iterator[Cells]:
    _, version, _, stored, _, frames = _FRAMED_HEADER.unpack_from(content.data)
    if (version, stored) != (1, count):
        raise ValueError(f"it has version {version} and {stored} rows, in place of version 1 and {count} rows")
    offsets = item_offsets(content, _FRAMED_HEADER.size, count)
    at, end = _FRAMED_HEADER.size + 4 * len(offsets), 0
    for first, rows, offset, packed, size in _FRAME.iter_unpack(content[at : at + frames * _FRAME.size].data):
        if first != end or (end := first + rows) > count or offsets[end] - offsets[first] != size:
            raise ValueError(f"its frame at row {first} does not fit its offsets")
        if max(first, start) < min(end, stop):
            bounds = offsets[max(first, start) : min(end, stop) + 1] - offsets[first]
            yield Cells(unpack(content[offset : offset + packed], "zstd", size), bounds[:-1], bounds[1:])
    if end != count:
        raise ValueError(f"its frames have {end} of its {count} rows")


def _holds(serializer: str) -> Holds:
    kind, _, code = serializer.removeprefix("no_header_").partition(":")
    if kind in _TYPES:
        return "tokens" if not code or code in map(str, _TYPES[kind]) else "other"
    return "text" if kind == "str" else "bytes" if kind == "bytes" else "other"


def _array(cells: Cells, serializer: str) -> tuple[Cells, np.dtype[Any]]:
    kind, _, code = serializer.removeprefix("no_header_").partition(":")
    if serializer.startswith("no_header_"):
        return cells, np.dtype(_TYPES[kind][int(code)])
    number = ">u4" if kind == "tensor" else "<u4"
    codes, cells = cells.take(number)
    ranks, cells = cells.take(number)
    dtype = one_type(codes, _TYPES[kind])
    return cells.after_shape(ranks, number, dtype.itemsize), dtype


def _value(cell: Cells, serializer: str) -> Any:
    content = cell.value()
    if _holds(serializer) == "tokens":
        try:
            cell, dtype = _array(cell, serializer)
        except ValueError:  # its header shows that it is not of integers
            return content
        return np.frombuffer(cell.value(), dtype)
    if serializer in _SCALARS:
        return np.frombuffer(content, _SCALARS[serializer]).item()
    return content.decode(errors="replace") if serializer in ("str", "json") else content
