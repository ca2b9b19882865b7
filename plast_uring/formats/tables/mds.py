"""Mosaic's MDS. An unpacked shard is read in place, with a run for each sample."""

import functools
import json
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ...errors import DataError, damaged
from ...files import File, Folder, paths
from ...files.finder import indexes
from ..layout import Request
from .cells import MAX_FILE_BYTES, Cells, items_of, one_type, outline, require, unpack
from .columns import Column, Holds, Way
from .table import LazyRows, Table, Texts, TokenRows, decoding

NAME = "mds"
RANK = 0
SUFFIXES = ()
_SHARD = re.compile(r"\.mds(\.[a-z0-9:]+)?\0")
_CODECS = {"zstd": "zstd", "gz": "gzip", "bz2": "bz2", "br": "brotli", "snappy": "snappy"}
_INTEGERS = {bits + signed: f"{'' if signed else 'u'}int{bits}" for bits in (8, 16, 32, 64) for signed in (0, 1)}
_NUMBERS = _INTEGERS | {bits + 2: f"float{bits}" for bits in (16, 32, 64)}
_COLUMN_KEYS = ("column_names", "column_encodings", "column_sizes")


def recognises(request: Request) -> bool:
    if "shards" in request.index_json:
        return "format_version" not in request.index_json
    return _SHARD.search(request.text) is not None


def tables(request: Request) -> list[Table]:
    return indexes.listed(request, parse_index)


def parse_index(folder: Folder, index: Any) -> list[tuple[list[str], Callable[[], Table]]]:
    if index["version"] != 2:
        raise ValueError(f"its version is {index['version']!r}, and we read 2")
    shards: list[tuple[list[str], Callable[[], Table]]] = []
    for entry in index["shards"]:
        if entry["format"] != NAME:
            raise DataError(f"{folder} has shards in Mosaic's {entry['format']!r} format. Only MDS is read.")
        names, encodings, sizes = (entry[key] for key in _COLUMN_KEYS)
        if not len(set(names)) == len(names) == len(encodings) == len(sizes):
            raise ValueError("a shard's columns are listed unevenly")
        if not all(isinstance(text, str) for text in (*names, *encodings)):
            raise ValueError("a column's name or encoding is not text")
        for number in (number for number, size in enumerate(sizes) if size is not None):
            indexes.count(sizes, number, MAX_FILE_BYTES)
        indexes.count(entry, "samples", MAX_FILE_BYTES)
        forms = [entry["raw_data"]]
        if entry["compression"] is not None:
            if entry["compression"].partition(":")[0] not in _CODECS:
                raise ValueError(f"the compression {entry['compression']!r} is unknown")
            forms.append(entry["zip_data"])
        for form in forms:
            indexes.count(form, "bytes", MAX_FILE_BYTES)
        stored = [folder.inside(form["basename"]) for form in forms]
        shards.append((stored, functools.partial(_open, entry, stored, forms)))
    return shards


def _open(entry: dict[str, Any], stored: list[str], forms: list[dict[str, Any]]) -> Table:
    """Mosaic's reader leaves an unpacked shard beside the packed one, or in its place. That one costs no decoding."""
    packed = len(stored) > 1 and not (paths.exists(stored[0]) and File.at(stored[0]).size == forms[0]["bytes"])
    file = File.at(stored[packed])
    if file.size != forms[packed]["bytes"]:
        raise damaged(file.path, f"it has {file.size} bytes, and index.json says {forms[packed]['bytes']}")
    return MdsTable(file, entry, packed)


@dataclass(frozen=True)
class MdsTable(Table):
    packed: bool = False
    is_outline: bool = False

    @property
    def hashes(self) -> Mapping[str, str]:
        return self.settings["zip_data" if self.packed else "raw_data"].get("hashes") or {}

    def outlined(self) -> Table | None:
        """Any other sample has sizes or a shape in front of its tokens."""
        arrays = [encoding for encoding in self.settings["column_encodings"] if encoding.startswith("ndarray")]
        is_fixed = None not in self.settings["column_sizes"] and all(encoding.count(":") == 2 for encoding in arrays)
        return replace(self, is_outline=True) if is_fixed and not self.packed else None

    def all_columns(self) -> list[Column]:
        named = zip(self.settings["column_names"], self.settings["column_encodings"], strict=True)
        return [Column((name,), encoding, _holds(encoding)) for name, encoding in named]

    def count(self) -> int:
        return int(self.settings["samples"])

    def tokens(self, column: str, dtype: np.dtype[Any] | None, start: int, stop: int) -> Iterator[TokenRows]:
        with decoding(self.file.path):
            cells, encoding = self._cells(self._samples().only(slice(start, stop)), column), self.columns()[column].type
            if len(cells.starts):
                cells, stored = (cells, dtype) if encoding == "bytes" else _array(cells, encoding, _INTEGERS)
                assert stored is not None
                yield cells.as_tokens(stored, not self.packed)

    def texts(self, way: Way, start: int, stop: int) -> Iterator[Texts]:
        with decoding(self.file.path):
            yield from self._cells(self._samples().only(slice(start, stop)), way[0]).as_texts(start)

    def rows(self, names: Sequence[str], start: int) -> Iterator[LazyRows]:
        with decoding(self.file.path):
            samples = self._samples()
        return self._lazily(self.count(), lambda *bounds: self._values(samples.only(slice(*bounds)), names))

    def _row(self, number: int) -> dict[str, Any]:
        return self._values(self._samples().only([number]), self.columns())[0]

    def _values(self, samples: Cells, names: Iterable[str]) -> list[dict[str, Any]]:
        columns = [(name, self._cells(samples, name), self.columns()[name].type) for name in names]
        rows = range(len(samples.starts))
        return [{name: _value(cells.only([row]), kind) for name, cells, kind in columns} for row in rows]

    def _samples(self) -> Cells:
        entry = self.settings
        content = outline(self.file, self.count()) if self.is_outline else self.file.mapped()
        if self.packed:
            content = unpack(content, _CODECS[entry["compression"].partition(":")[0]], entry["raw_data"]["bytes"])
        samples = items_of(content, self.count())
        own = json.loads(content[4 * (self.count() + 2) : samples.starts[0] if self.count() else None].tobytes())
        if any(own[key] != entry[key] for key in _COLUMN_KEYS):
            raise ValueError("its columns are not those that index.json gives")
        return samples

    def _cells(self, samples: Cells, column: str) -> Cells:
        return samples.column(self.settings["column_sizes"], self.settings["column_names"].index(column))


def _holds(encoding: str) -> Holds:
    kind, *details = encoding.split(":")
    if kind == "ndarray":
        return "tokens" if not details or details[0] in _INTEGERS.values() else "other"
    return "text" if encoding == "str" else "bytes" if encoding == "bytes" else "other"


def _array(cells: Cells, encoding: str, types: dict[int, str]) -> tuple[Cells, np.dtype[Any]]:
    """Pass over what the encoding leaves to each sample: a byte for the type, and the shape."""
    _, *details = encoding.split(":")
    if details:
        dtype = np.dtype(details[0])
    else:
        codes, cells = cells.take("u1")
        dtype = one_type(codes, types)
    if len(details) > 1:
        size = math.prod(map(int, details[1].split(","))) * dtype.itemsize
        require(cells.ends - cells.starts == size, "has an array that does not fit its shape")
        return cells, dtype
    shapes, cells = cells.take("u1")
    starts = cells.starts.copy()
    for k in range(4):  # the shape byte is 4 * rank + k, and a dimension has 2**k bytes
        own = shapes % 4 == k
        starts[own] = cells.only(own).after_shape(shapes[own] // 4, f"<u{2**k}", dtype.itemsize).starts
    return cells._replace(starts=starts), dtype


def _value(cell: Cells, encoding: str) -> Any:
    kind, *details = encoding.split(":")
    if kind == "ndarray" and (not details or details[0] in _NUMBERS.values()):
        cell, dtype = _array(cell, encoding, _NUMBERS)
        return np.frombuffer(cell.value(), dtype)
    content = cell.value()
    if kind == "int" or kind in _NUMBERS.values():
        return np.frombuffer(content, "<i8" if kind == "int" else kind).item()
    if kind == "json":
        return json.loads(content)
    return content.decode(errors="replace") if kind.startswith("str") else content
