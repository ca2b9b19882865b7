"""datatrove's `NAME.ds`: bare tokens, with their documents' ends and their width in two files beside them."""

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..errors import DataError, damaged
from ..files import File, Status, finder, parallel, paths
from . import raw
from .layout import Boundaries, Layout, Masks, Request, Shards, byte_masks
from .tables.scan_cache import rises

NAME = "datatrove"
RANK = 1
SUFFIXES = (".ds",)
_SIDECARS = (".ds.index", ".ds.metadata", ".ds.loss")
_MASKS = Masks("loss", bits=8, keep_whole=False)  # its documents are text for pretraining
_MAX_METADATA_BYTES = 65536


def recognises(request: Request) -> bool:
    return bool(request.with_suffix((*SUFFIXES, ".ds.index")))


def describe(request: Request) -> Layout:
    for index in request.with_suffix((".ds.index",)):
        File.at(paths.swap_suffix(index, ".index", ""))  # a shard that is lost must not go unnoticed
    files = finder.shards(request, SUFFIXES, _SIDECARS)
    found = list(parallel.in_order(_examine, files))
    dtype = raw.told_dtype([(path, dtype) for path, (dtype, _) in zip(files, found, strict=True)], request)
    bare = raw.whole_files(files, dtype, request, described=all(own is not None for own, _ in found))
    shards = [shard._replace(documents=ends) for shard, (_, ends) in zip(bare, found, strict=True)]
    indexes = [ends for _, ends in found if ends is not None]
    if sum(ends.file.size for ends in indexes) <= raw.CHECKED_AT_OPEN and not shards[0].is_remote:
        for ends in indexes:
            ends.boundaries()
    masks = [shard.file.sidecar(".loss") if request.mask else None for shard in shards]
    return byte_masks.beside(Layout(NAME, dtype, Shards.of(shards)), masks, _MASKS)


def _examine(path: str) -> "tuple[np.dtype[Any] | None, _Ends | None]":
    """The type, if the files beside a shard tell it, and its documents."""
    file = File.at(path)
    size, width, ends = file.size, None, None
    if metadata := file.sidecar(".metadata"):
        lines = metadata.read(0, _MAX_METADATA_BYTES).splitlines()
        if len(lines) < 2 or not lines[1].strip().isdigit() or len(lines[1]) > 20:
            raise damaged(metadata.path, "its second line is not a count of tokens")
        width = _width(path, size, metadata.path, int(lines[1]))
        _, bar, stated = lines[0].strip().rpartition(b"|")
        if bar and width and stated != b"%d" % width:
            raise _misfit(path, size, metadata.path, int(lines[1]))
    if index := file.sidecar(".index"):
        if index.size % 8:
            raise damaged(index.path, "its size is not a multiple of 8")
        tokens = int.from_bytes(index.read(max(0, index.size - 8), 8), "little")
        own = _width(path, size, index.path, tokens)
        if width not in (None, own):
            raise _misfit(path, size, index.path, tokens)
        width, ends = own, _Ends(index, tokens)
    return np.dtype(f"u{width}") if width else None, ends


def _width(path: str, size: int, witness: str, tokens: int) -> int | None:
    if size not in (2 * tokens, 4 * tokens):
        raise _misfit(path, size, witness, tokens)
    return size // tokens if tokens else None


def _misfit(path: str, size: int, witness: str, tokens: int) -> DataError:
    return DataError(
        f"{path} has {size} bytes, which does not fit {witness} and its {tokens} tokens. One of them is truncated or "
        "damaged: copy both again."
    )


@dataclass(frozen=True)
class _Ends:
    file: File
    tokens: int

    @property
    def count(self) -> int:
        return self.file.size // 8

    @property
    def status(self) -> Status:
        return self.file.status

    def span(self, document: int) -> tuple[int, int]:
        ends = self.boundaries().places
        return int(ends[document - 1]) if document else 0, int(ends[document])

    def boundaries(self) -> Boundaries:
        if not self._in_order:
            raise damaged(self.file.path, "its documents are out of order")
        return Boundaries(self.file.path, self.file.mapped().view("<i8"))

    @functools.cached_property
    def _in_order(self) -> bool:
        ends = self.file.mapped().view("<i8")
        return not len(ends) or bool(ends[0] >= 0 and rises(ends, ends[0], self.tokens))
