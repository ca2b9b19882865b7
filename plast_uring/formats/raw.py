"""Bare token files, such as nanoGPT's. Nothing in them tells their width, so the user must."""

import os
import re
import struct
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..errors import ArgumentError, DataError, MissingError, printable
from ..files import file_list, finder
from .layout import Layout, Request, Shards
from .native import megatron_index

NAME = "raw"
RANK = 9
SUFFIXES = (".bin",)
CHECKED_AT_OPEN = 32 * 2**20  # a dataset's indexes are checked in full at once up to this size, and else on first use
_TEXT = re.compile(r"\.(jsonl?|txt|md|csv)(\.[a-z0-9]+)?$")
_HEADERS = {
    b"\x93NUMPY": "a NumPy file",
    struct.pack("<ii", 20240520, 1): "an llm.c shard",
    struct.pack("<ii", 20240801, 7): "an llm.c shard",
    megatron_index.MAGIC: "a Megatron index",
    b"PAR1": "a Parquet file",
    b"ARROW1": "an Arrow file",
    b"VTXF": "a Vortex file",
}
_SNIFF_BYTES = 4096


def recognises(request: Request) -> bool:
    return True


def whole_files(paths: Sequence[str], dtype: np.dtype[Any]) -> Shards:
    files = file_list.find(paths)
    for number in np.flatnonzero(files.sizes % dtype.itemsize)[:1]:
        raise DataError(
            f"{paths[number]} has {files.sizes[number]} bytes, which is no whole number of {dtype} tokens. "
            "It is truncated, or the dtype is wrong."
        )
    return Shards.plain(files, files.sizes // dtype.itemsize)


def one_dtype(found: Sequence[tuple[str, np.dtype[Any]]]) -> np.dtype[Any]:
    first_path, first = found[0]
    for path, dtype in found:
        if dtype != first:
            raise DataError(f"{first_path} holds {first} tokens, and {path} {dtype}. Open them separately.")
    return first


def told_dtype(found: Sequence[tuple[str, np.dtype[Any] | None]], request: Request) -> np.dtype[Any]:
    """The type of bare files, some of which have their width told by a file beside them. Only the user has the sign."""
    if known := [(path, dtype) for path, dtype in found if dtype is not None]:
        dtype = one_dtype(known)
        return request.dtype if request.dtype is not None and request.dtype.itemsize == dtype.itemsize else dtype
    if request.dtype is None:
        raise ArgumentError(
            f"the width of the tokens in {found[0][0]} cannot be told from the file. Pass dtype='uint16' or "
            "dtype='uint32' to open_dataset, or name the folder if it has a manifest.json."
        )
    return request.dtype


def describe(request: Request) -> Layout:
    if request.folder is not None and not request.with_suffix(SUFFIXES):
        raise MissingError(
            f"{request.place} holds no dataset: it has no manifest.json, and no shards of a format that we read. "
            "Check the path, or pretokenize text into it first. Shards in folders below it need a glob."
        )
    files = finder.shards(request, SUFFIXES)
    if request.format is None and request.folder is None:
        _refuse_strangers(files, request)
    dtype = told_dtype([(files[0], None)], request)
    shards = whole_files(files, dtype)
    if request.format is None:
        refuse_other_formats(shards, dtype)
    return Layout(NAME, dtype, shards)


def _refuse_strangers(files: Sequence[str], request: Request) -> None:
    """A glob such as `*` also finds logs and metadata, and any bytes pass for tokens."""
    if texts := [path for path in files if _TEXT.search(path)]:
        raise DataError(f"{texts[0]} is named like text. Run pretokenize on it, or pass format='raw' for bare tokens.")
    by_suffix = {os.path.splitext(path.rstrip("0123456789"))[1]: path for path in files}
    if len(by_suffix) > 1 and not request.by_name:
        one, other, *_ = by_suffix.values()
        raise ArgumentError(
            f"{one} and {other} differ in their suffix, so one may hold no tokens. Narrow the glob, or pass "
            "format='raw' to read all as tokens."
        )


def refuse_other_formats(shards: Shards, dtype: np.dtype[Any]) -> None:
    """Look at the two ends of the list only, so that opening does not read from each of 100,000 files."""
    remedy = "If it does hold bare tokens, pass format='raw'."
    numbers = range(len(shards))
    for shard in (shards.files[number] for number in sorted({*numbers[:8], *numbers[-8:]})):
        head = shard.read(0, _SNIFF_BYTES)
        for magic, kind in _HEADERS.items():
            if head.startswith(magic):
                raise DataError(f"{shard.path} is {kind}, whose header would be read as tokens. {remedy}")
        if dtype.itemsize == 2 and len(head) >= 256:
            halves = np.frombuffer(head, "<u2")
            if halves[1::2].max() < 8 and halves[::2].max() >= 64:
                warnings.warn(
                    f"every second {dtype} value in {printable(shard.path)} is tiny, so it looks like 32-bit tokens. "
                    "Pass dtype='uint32', or format='raw' if the width is right.",
                    RuntimeWarning,
                    stacklevel=5,
                )
                return
