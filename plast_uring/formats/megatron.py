"""Megatron's pairs of `.bin` and `.idx`. A document may have any number of sequences."""

import bisect
import dataclasses
import functools
import itertools
import os
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..errors import DataError, MissingError, damaged
from ..files import Folder, file_list, finder, paths
from ..files.cache import Cache
from ..files.file_list import FileList
from . import raw
from .layout import Boundaries, Layout, Request, Shard, Shards
from .layout.made import Seam
from .native import megatron_index
from .tables.scan_cache import Documents, Scans, rises
from .tables.scan_file import Scan

NAME = "megatron"
RANK = 1
SUFFIXES = (".bin",)
_HEADER = np.dtype([("magic", "V9"), ("version", "<u8"), ("type", "u1"), ("sequences", "<u8"), ("entries", "<u8")])
_LENGTHS_AT = _HEADER.itemsize
_TYPES = {1: "uint8", 2: "int8", 3: "int16", 4: "int32", 5: "int64", 8: "uint16"}
_PART = re.compile(r"(.*)-([0-9]+)-of-[0-9]+\.bin", re.DOTALL)  # of a .bin that was cut, as Pythia's are
_STEP = 2**20  # entries that are checked at once


def recognises(request: Request) -> bool:
    if request.with_suffix((".idx",)):
        return True
    return request.folder is None and any(map(paths.exists, _with_suffix(request.files[:1], ".idx")))


def _with_suffix(files: Sequence[str], suffix: str) -> list[str]:
    """For each pair, named by either file or by its prefix, the file with this suffix."""
    return paths.on_servers_of(files, [(p[:-4] if p[-4:] in (".bin", ".idx") else p) + suffix for p in files])


def describe(request: Request) -> Layout:
    if "-of-" in request.text:
        request = dataclasses.replace(request, files=_without_parts(request.files))
    files = finder.shards(request, (".bin", ".idx"))
    # A pair that is named by both of its files counts once.
    both = {path[:-4] for path in files if path[-4:] == ".bin"}
    pairs = [path for path in files if not (path[-4:] == ".idx" and path[:-4] in both)]
    index_files, data_paths = file_list.find(_with_suffix(pairs, ".idx")), _with_suffix(pairs, ".bin")
    try:
        data = file_list.find(data_paths)
    except MissingError:
        found = [
            _in_parts(index, path, request.cache) for index, path in zip(index_files.paths, data_paths, strict=True)
        ]
        dtype = raw.one_dtype([(path, own) for path, (own, _) in zip(index_files.paths, found, strict=True)])
        return Layout(NAME, dtype, Shards.joined([shards for _, shards in found]))
    indexes = _Indexes(index_files, data, request.cache)
    return Layout(NAME, indexes.dtype, Shards.plain(indexes.data, indexes.tokens, 0, indexes))


def _without_parts(files: Sequence[str]) -> list[str]:
    """The index of a `.bin` stands for its parts."""
    known = set(files)
    return [
        path
        for path in files
        if not ((part := _PART.fullmatch(path)) and f"{part[1]}.idx" in known and f"{path[:-4]}.idx" not in known)
    ]


def _parts_of(path: str) -> FileList:
    """The files into which a `.bin` was cut, in order; or itself."""
    folder, name = Folder.around(path), os.path.basename(path)[:-4]
    names = [] if paths.exists(path) else folder.names()
    parts = sorted((int(part[2]), part[0]) for part in map(_PART.fullmatch, names) if part and part[1] == name)
    for (before, other), (number, part) in itertools.pairwise(parts):
        if number == before:
            raise DataError(f"{folder / other} and {part} are parts of two versions. Remove those of one.")
        if number > before + 1:
            raise MissingError(f"part {before + 1} of {path} is missing, after {other}. Download it.")
    return file_list.find(folder.paths_of(part for _, part in parts) or [path])


def _in_parts(index_path: str, path: str, cache: Cache) -> tuple[np.dtype[Any], Shards]:
    """The whole documents of each part are one shard, and each document that crosses a cut is another."""
    parts = _parts_of(path)
    whole = FileList([f"{path} in its {len(parts)} part(s)"], parts.table[:1].copy())
    whole.sizes[0] = parts.sizes.sum()
    index = _Indexes(file_list.find([index_path]), whole, cache)[0]
    width, starts = index.dtype.itemsize, [0, *np.cumsum(parts.sizes).tolist()]

    def byte_of(document: int) -> int:
        return width * (index.span(document)[0] if document < index.count else index.tokens)

    cuts = {0, index.count}
    for start in starts[1:-1]:
        after = bisect.bisect_left(range(index.count), start, key=byte_of)
        cuts |= {after, after - (byte_of(after) > start)}
    ranges = list(itertools.pairwise(sorted(cuts)))
    scanners = [functools.partial(index.scan_of, *documents) for documents in ranges]
    scans, shards = Scans([index.file] * len(ranges), [NAME, starts], scanners, cache), []
    for number, (first, stop) in enumerate(ranges):
        start, end = byte_of(first), byte_of(stop)
        spans = [
            (parts[n], max(start, a) - a, min(end, b) - max(start, a))
            for n, (a, b) in enumerate(itertools.pairwise(starts))
        ]
        spans = [span for span in spans if span[2] > 0] or [(parts[0], 0, 0)]
        (file, offset, _), tokens = spans[0], (end - start) // width
        shard = Shard(*file, tokens, offset, Documents(scans, number, stop - first, tokens))
        shards.append(shard if len(spans) == 1 else shard._replace(offset=0, blocks=Seam(spans)))
    return index.dtype, Shards.of(shards)


class _Indexes:
    """Opening checks the header and the ends of each, and all of them if they are small."""

    def __init__(self, files: FileList, data: FileList, cache: Cache) -> None:
        self.files, self.data, self.cache = files, data, cache
        self._made: dict[int, _Index] = {}
        is_small = files.sizes.sum() <= raw.CHECKED_AT_OPEN and not files.is_remote
        source = file_list.Loaded(files) if is_small else files
        self.dtype, self.sequences, self.listed = _headers(source)
        # GPT-NeoX's merge lists no documents, and its trainer takes each sequence for one.
        self.counts = np.where(self.listed == 0, self.sequences, self.listed)
        self.tokens = self._tokens(source)
        self.plain = self._are_plain(source) if is_small else np.zeros(len(files), bool)
        for number in np.flatnonzero(~self.plain).tolist() if is_small else ():
            self[number].check_now()

    def __getitem__(self, number: int) -> "_Index":
        return self._made.get(number) or self._made.setdefault(number, _Index(self, number))

    def _tokens(self, source: FileList) -> NDArray[np.int64]:
        starts_at, documents_at = _LENGTHS_AT + 4 * self.sequences, _LENGTHS_AT + 12 * self.sequences
        places = np.stack([starts_at - 4, documents_at - 8, documents_at, documents_at + 8 * self.listed], axis=1)
        ends = source.read(places, [4, 8, 8, 8]).view("<i4,<i8,<i8,<i8")
        length, start, first, last = (ends[f"f{field}"].astype(np.int64) for field in range(4))
        sizes: NDArray[np.int64] = np.where(self.sequences > 0, start + length * self.dtype.itemsize, 0)
        for n in np.flatnonzero((sizes != self.data.sizes) | (sizes % self.dtype.itemsize != 0))[:1]:
            raise DataError(
                f"{self.data.paths[n]} has {self.data.sizes[n]} bytes, and {self.files.paths[n]} calls for {sizes[n]}. "
                "One of them is truncated or damaged: copy both again."
            )
        for n in np.flatnonzero((first != 0) | ((last != self.sequences) & (self.listed > 0)))[:1]:
            raise damaged(self.files.paths[n], "its documents do not cover its sequences")
        return sizes // self.dtype.itemsize

    def _are_plain(self, source: FileList) -> NDArray[np.bool_]:
        """Which indexes are valid and have one sequence per document. Only the others must be checked one by one."""
        plain: NDArray[np.bool_] = self.listed == self.sequences
        counts = self.counts * plain

        def column(before: int, kind: str) -> NDArray[Any]:
            lengths = np.dtype(kind).itemsize * counts
            return source.read((_LENGTHS_AT + before * counts)[:, None], lengths[:, None]).view(kind)

        owners, firsts = np.repeat(np.arange(len(counts)), counts), np.repeat(np.cumsum(counts) - counts, counts)
        sizes = column(0, "<i4").astype(np.int64) * self.dtype.itemsize
        starts = np.cumsum(sizes) - sizes
        plain[owners[(sizes < 0) | (column(4, "<i8") != starts - starts[firsts])]] = False
        plain[owners[column(12, "<i8") != np.arange(len(firsts)) - firsts]] = False
        return plain


def _headers(files: FileList) -> tuple[np.dtype[Any], NDArray[np.int64], NDArray[np.int64]]:
    """The type, and each one's sequences and documents."""
    headers = files.heads(_HEADER.itemsize).view(_HEADER)[:, 0]
    for n in np.flatnonzero((headers["magic"] != np.void(megatron_index.MAGIC)) | (files.sizes < _LENGTHS_AT))[:1]:
        if headers["magic"][n].tobytes().startswith(b"TNTIDX\0\0"):
            raise DataError(f"{files.paths[n]} is an old TNTIDX index. Write it again with Megatron's mmap builder.")
        raise DataError(
            f"{files.paths[n]} is not a Megatron index. For files of raw tokens, pass format='raw' and dtype."
        )
    dtype = dtype_of(files.paths, headers["version"], headers["type"])
    sequences, entries = (
        np.minimum(headers[key], np.uint64(2**58)).astype(np.int64) for key in ("sequences", "entries")
    )
    rest = files.sizes - _LENGTHS_AT - 12 * sequences - 8 * entries  # a multimodal index has a byte for each sequence
    for n in np.flatnonzero((entries == 0) | ((rest != 0) & (rest != sequences)))[:1]:
        *_, count, stored = headers[n].tolist()
        raise damaged(files.paths[n], f"its size does not fit {count} sequences and {stored - 1} documents")
    return dtype, sequences, entries - 1


def dtype_of(files: Sequence[str], versions: NDArray[Any], codes: NDArray[Any]) -> np.dtype[Any]:
    """The token type that all the files share, from the version and the type code in each header."""
    for n in np.flatnonzero((versions != 1) | ~np.isin(codes, list(_TYPES)))[:1]:
        reason = f"it has version {versions[n]} and type {codes[n]}, in place of version 1 and an integer type"
        raise damaged(files[n], reason)
    first_other = int(np.argmax(codes != codes[0]))
    return raw.one_dtype([(files[n], np.dtype(_TYPES[codes[n]])) for n in (0, first_other)])


class _Index:
    """What opening has not checked is checked once, when a document is first asked for."""

    def __init__(self, indexes: _Indexes, number: int) -> None:
        self.file, self.data, self.dtype = indexes.files[number], indexes.data[number], indexes.dtype
        self.status, self._cache = self.file.status, indexes.cache
        self.count, self.tokens = int(indexes.counts[number]), int(indexes.tokens[number])
        self._sequences, self._listed = int(indexes.sequences[number]), int(indexes.listed[number])
        self._scans: Scans | None = None
        self._plain = bool(indexes.plain[number])  # whether each document is known to be one sequence

    def check_now(self) -> None:
        self._plain = self._check()

    def span(self, document: int) -> tuple[int, int]:
        _, places, unit, *_ = self.boundaries()
        start, end = [*(places[document : document + 2] // unit).tolist(), self.tokens][:2]
        return start, end

    def boundaries(self) -> Boundaries:
        if not self._plain and self._scans is None:
            scans = Scans([self.file, self.data], NAME, [self._scan], self._cache)
            self._plain = scans.facts(0)["plain"]
            self._scans = None if self._plain else scans
        if self._scans is not None:
            return Documents(self._scans, 0, self.count, self.tokens).boundaries()
        lengths, starts, _ = self._arrays()
        return Boundaries(self.file.path, starts, self.dtype.itemsize, lengths)

    def scan_of(self, first: int, stop: int) -> Scan:
        """Some of the documents, as those of a shard of their own."""
        _, places, unit, *_ = self.boundaries()
        own = np.append(places[first : stop + 1] // unit, self.tokens)[: stop - first + 1]
        return Scan({}, {"documents": own - own[0]})

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_scans": None}

    def _arrays(self) -> tuple[NDArray[np.int32], NDArray[np.int64], NDArray[np.int64]]:
        content, count = self.file.mapped(), self._sequences
        return (
            np.frombuffer(content, "<i4", count, _LENGTHS_AT),
            np.frombuffer(content, "<i8", count, _LENGTHS_AT + 4 * count),
            np.frombuffer(content, "<i8", self._listed + 1, _LENGTHS_AT + 12 * count),
        )

    def _check(self) -> bool:
        lengths, starts, documents = self._arrays()
        end, plain = 0, self.count == self._sequences
        for first in range(0, self._sequences, _STEP):
            sizes = lengths[first : first + _STEP].astype(np.int64) * self.dtype.itemsize
            ends = end + np.cumsum(sizes)
            if (wrong := (sizes < 0) | (starts[first : first + _STEP] != ends - sizes)).any():
                raise self._damaged(f"sequence {first + int(wrong.argmax())} does not follow the one before it")
            end = int(ends[-1])
        for first in range(0, self._listed, _STEP):
            part = documents[first : first + _STEP + 1]
            if not rises(part, int(part[0]), int(part[-1])):
                raise self._damaged("its documents are out of order")
            plain = plain and np.array_equal(part, np.arange(first, first + len(part)))
        return bool(plain)

    def _scan(self) -> Scan:
        if self._check():
            return Scan({"plain": True}, {})
        _, starts, documents = self._arrays()
        places = np.full(len(documents), self.tokens)
        inner = int(np.searchsorted(documents, self._sequences))
        places[:inner] = starts[documents[:inner]] // self.dtype.itemsize
        return Scan({"plain": False}, {"documents": places})

    def _damaged(self, reason: str) -> DataError:
        return damaged(self.file.path, reason)
