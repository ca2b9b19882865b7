"""Plast's shards: `pretokenized_shard_N.bin`, bare uint32, numbered from 0."""

import re

import numpy as np

from ..errors import ArgumentError, DataError, MissingError
from ..files import finder
from . import raw
from .layout import Layout, Request

NAME = "plast"
RANK = 3
SUFFIXES = (".bin",)
_SHARD = re.compile(r"/pretokenized_shard_([0-9]+)\.bin\0")  # in `Request.text`


def recognises(request: Request) -> bool:
    return _SHARD.search(request.text) is not None


def describe(request: Request) -> Layout:
    if not (files := request.candidates(SUFFIXES)):
        raise DataError(f"{request.place} holds no pretokenized_shard_N.bin. Check the path.")
    if request.format is None and (strangers := [path for path in files if not _SHARD.search(f"{path}\0")]):
        raise ArgumentError(
            f"{strangers[0]} lies among Plast's shards, and is not named like them. Name the shards with a glob "
            "such as 'pretokenized_shard_*.bin', or pass format='plast' to read all the files as uint32."
        )
    numbers = set(map(int, _SHARD.findall(request.text)))
    if request.folder is not None and (missing := set(range(len(numbers))) - numbers):
        raise MissingError(
            f"{request.folder} lacks pretokenized_shard_{min(missing)}.bin. Restore it, or name the shards that you "
            "want with a list or a glob."
        )
    dtype = np.dtype("uint32")
    return Layout(NAME, dtype, raw.whole_files(finder.shards(request, SUFFIXES), dtype, request))
