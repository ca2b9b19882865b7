"""NumPy's files, of any shape, in row-major order. Big-endian and Fortran arrays are decoded."""

import ast
import math
import os
import re
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..errors import DataError, damaged
from ..files import File, cache, finder, parallel, paths
from ..files.finder import indexes
from . import raw
from .layout import Layout, Request, Shard, Shards

NAME = "npy"
RANK = 2
SUFFIXES = (".npy",)
MAGIC = b"\x93NUMPY"
_MAX_HEADER_BYTES = 4096
_BLOCK_BYTES = 4 * 2**20


def recognises(request: Request) -> bool:
    return request.begins_with(SUFFIXES, (MAGIC,))


def describe(request: Request) -> Layout:
    with warnings.catch_warnings(action="ignore"):  # Python warns of odd escapes in a damaged header
        found = list(parallel.in_order(_shard, finder.shards(request, SUFFIXES)))
    for mask in filter(None, (label_mask_of(shard.path) for shard, _ in found if request.mask)):
        if paths.exists(mask):
            raise DataError(
                f"the mask {mask} is named like OLMo's, but its tokens have a NumPy header, which OLMo's files do not. "
                "Write tokens and masks with tofile(), or pass mask=None to ignore the masks."
            )
    dtype = raw.one_dtype([(shard.path, dtype) for shard, dtype in found])
    return Layout(NAME, dtype, Shards.of([shard for shard, _ in found]))


def label_mask_of(path: str) -> str | None:
    """Where OLMo keeps the loss mask of a shard, if that is named as its fine-tuning data is."""
    name = os.path.basename(path)
    is_named = name.startswith("token_ids") and name.endswith(SUFFIXES)
    return paths.swap_suffix(path, name, name.replace("token_ids", "labels_mask", 1)) if is_named else None


def _shard(path: str) -> tuple[Shard, np.dtype[Any]]:
    file = File.at(path)
    head = file.read(0, _MAX_HEADER_BYTES)
    if not head.startswith(MAGIC) or head[6:7] not in (b"\1", b"\2", b"\3"):
        raise damaged(path, "it lacks the header of a NumPy file of version 1 to 3")
    start = 10 if head[6] == 1 else 12
    offset = start + int.from_bytes(head[8:start], "little")
    try:
        header = ast.literal_eval(re.sub(r"(?<=[0-9])L", "", head[start:offset].decode()))  # L is Python 2's
        descr, fortran, shape = header["descr"], header["fortran_order"], tuple(header["shape"])
        tokens = math.prod(indexes.count(shape, axis) for axis in range(len(shape)))
    except (ValueError, SyntaxError, LookupError, TypeError, RecursionError, MemoryError):
        raise damaged(path, "its header cannot be parsed") from None
    if not isinstance(descr, str) or not re.fullmatch(r"[<>|=]?[iu][1248]", descr):
        raise DataError(f"{path} holds {descr!r}, not integers, and a pickle is never loaded. Save integer arrays.")
    dtype = np.dtype(descr)
    if file.size != offset + tokens * dtype.itemsize:
        raise damaged(path, f"it has {file.size} bytes, and its header calls for {shape} of {dtype.name}")
    fortran = bool(fortran) and sum(extent > 1 for extent in shape) > 1
    if tokens and (fortran or not dtype.isnative):
        return Shard(*file, tokens, blocks=_Reordered(file, offset, dtype, shape, fortran)), np.dtype(dtype.name)
    return Shard(*file, tokens, offset), np.dtype(dtype.name)


@dataclass(frozen=True)
class _Reordered:
    file: File
    offset: int
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    fortran: bool

    @property
    def key(self) -> str:
        return cache.key(NAME, self.file.path, self.file.stamp, _BLOCK_BYTES)

    @property
    def starts(self) -> NDArray[np.int64]:
        size = self.file.size - self.offset
        return np.append(np.arange(0, size, _BLOCK_BYTES), size)

    def make(self, block: int) -> Iterator[NDArray[Any]]:
        array = np.ndarray(self.shape, self.dtype, self.file.mapped(), self.offset, order="F" if self.fortran else "C")
        tokens = _BLOCK_BYTES // self.dtype.itemsize
        yield array.flat[block * tokens : (block + 1) * tokens].astype(self.dtype.name)
