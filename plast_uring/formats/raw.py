"""Bare token files, such as nanoGPT's: only ids, with no header. The user must say what type they have."""

import os
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..errors import ArgumentError, DataError, MissingError
from ..files import file_list, finder
from .layout import Layout, Request, Shards, bare

NAME = "raw"
RANK = 9
SUFFIXES = (".bin",)
CHECKED_AT_OPEN = 32 * 2**20  # a dataset's indexes are checked in full at once up to this size, and else on first use
_TEXT = re.compile(r"\.(jsonl?|txt|md|csv)(\.[a-z0-9]+)?$")


def recognises(request: Request) -> bool:
    return True


def whole_files(paths: Sequence[str], dtype: np.dtype[Any], request: Request, *, described: bool = False) -> Shards:
    """`described` says that files beside them have confirmed their sizes, so their content needs no look."""
    files = file_list.find(paths)
    if not described and request.format != NAME:
        bare.check(files, dtype, width_is_known=request.dtype is None)
    for number in np.flatnonzero(files.sizes % dtype.itemsize)[:1]:
        raise DataError(
            f"{paths[number]} has {files.sizes[number]} bytes, which is not a whole number of {dtype} tokens. "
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
    """The type of bare files. Metadata beside a file gives only its width, so `dtype` may still make it signed."""
    if known := [(path, dtype) for path, dtype in found if dtype is not None]:
        dtype = one_dtype(known)
        return request.dtype if request.dtype is not None and request.dtype.itemsize == dtype.itemsize else dtype
    if request.dtype is None:
        raise ArgumentError(
            f"{found[0][0]} does not record the type of its tokens. Pass dtype='uint16' or "
            "dtype='uint32' to open_dataset, or name the folder if it has a manifest.json."
        )
    return request.dtype


def describe(request: Request) -> Layout:
    if request.folder is not None and not request.with_suffix(SUFFIXES):
        raise MissingError(
            f"{request.place} holds no dataset: it has no manifest.json, and no shards of a format that we read. "
            "Check the path, or pretokenize text into it first."
        )
    files = finder.shards(request, SUFFIXES)
    if request.format is None and request.folder is None:
        _refuse_strangers(files, request)
    dtype = told_dtype([(files[0], None)], request)
    return Layout(NAME, dtype, whole_files(files, dtype, request))


def _refuse_strangers(files: Sequence[str], request: Request) -> None:
    """A glob such as `*` also finds logs and metadata, and any bytes pass for tokens."""
    if texts := [path for path in files if _TEXT.search(path)]:
        raise DataError(
            f"{texts[0]} is named like text. Run pretokenize on it, or pass format='raw' if it does hold token ids."
        )
    by_suffix = {os.path.splitext(path.rstrip("0123456789"))[1]: path for path in files}
    if len(by_suffix) > 1 and not request.by_name:
        one, other, *_ = by_suffix.values()
        raise ArgumentError(
            f"{one} and {other} differ in their suffix, so one of them may not hold tokens. Narrow the glob, or pass "
            "format='raw' to read all as tokens."
        )
