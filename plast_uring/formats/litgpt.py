"""The chunks of lit-gpt's, lit-llama's and TinyLlama's `PackedDataset`: a header of 24 bytes, then tokens."""

import numpy as np

from ..errors import DataError, damaged
from ..files import file_list, finder
from . import megatron
from .layout import Layout, Request, Shards

NAME = "litgpt"
RANK = 2
SUFFIXES = (".bin",)
_MAGIC = b"LITPKDS"
_HEADER = np.dtype([("magic", "S7"), ("version", "<u8"), ("type", "u1"), ("tokens", "<i8")])  # types as Megatron's


def recognises(request: Request) -> bool:
    return request.begins_with(SUFFIXES, (_MAGIC,))


def describe(request: Request) -> Layout:
    files = file_list.find(finder.shards(request, SUFFIXES))
    headers = files.heads(_HEADER.itemsize).view(_HEADER)[:, 0]
    for n in np.flatnonzero(headers["magic"] != _MAGIC)[:1]:
        raise DataError(f"{files.paths[n]} lacks the header of the lit-gpt chunks beside it. Name those with a glob.")
    versions, codes, tokens = headers["version"], headers["type"], headers["tokens"].astype(np.int64)
    dtype = megatron.dtype_of(files.paths, versions, codes)
    for n in np.flatnonzero((tokens < 0) | (files.sizes != _HEADER.itemsize + tokens * dtype.itemsize))[:1]:
        reason = f"it has {files.sizes[n]} bytes, and its header calls for {tokens[n]} {dtype} tokens"
        raise damaged(files.paths[n], reason)
    return Layout(NAME, dtype, Shards.plain(files, tokens, _HEADER.itemsize))
