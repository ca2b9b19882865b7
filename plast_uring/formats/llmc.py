"""The shards of llm.c and modded-nanogpt: a header of 256 int32, then tokens."""

import struct
from typing import Any

import numpy as np

from ..errors import DataError, damaged
from ..files import file_list, finder
from . import raw
from .layout import Layout, Request, Shards

NAME = "llmc"
RANK = 2
SUFFIXES = (".bin",)
_HEADER_BYTES = 1024
_VARIANTS = {20240520: (1, "uint16"), 20240801: (7, "uint32")}  # by magic: the version, and the type
_NO_TOKENS = {
    20240522: "an evaluation set",
    20240328: "a tokenizer",
    **dict.fromkeys((20240326, 20240803, 20240327, 20240527), "weights or state"),
}


def header(dtype: np.dtype[Any], tokens: int) -> bytes:
    magic, version = next((magic, version) for magic, (version, own) in _VARIANTS.items() if own == dtype.name)
    return struct.pack("<iii", magic, version, tokens).ljust(_HEADER_BYTES, b"\0")


def recognises(request: Request) -> bool:
    magics = tuple(struct.pack("<i", magic) for magic in (*_VARIANTS, *_NO_TOKENS))
    return request.begins_with(SUFFIXES, magics)


def describe(request: Request) -> Layout:
    files = file_list.find(finder.shards(request, SUFFIXES))
    magics, versions, tokens = files.heads(12).view("<i4").astype(np.int64).T
    # The first file, and the first that is not of its kind.
    other = int(np.argmax((magics != magics[0]) | (versions != versions[0])))
    dtype = raw.one_dtype([(files.paths[n], _dtype(files.paths[n], magics[n], versions[n])) for n in (0, other)])
    for n in np.flatnonzero((tokens < 0) | (files.sizes != _HEADER_BYTES + tokens * dtype.itemsize))[:1]:
        reason = f"it has {files.sizes[n]} bytes, and its header calls for {tokens[n]} {dtype} tokens"
        raise damaged(files.paths[n], reason)
    return Layout(NAME, dtype, Shards.plain(files, tokens, _HEADER_BYTES))


def _dtype(path: str, magic: int, version: int) -> np.dtype[Any]:
    if magic not in _VARIANTS:
        kind = f"holds {_NO_TOKENS[magic]} of llm.c, not tokens" if magic in _NO_TOKENS else "lacks llm.c's header"
        raise DataError(f"{path} {kind}. Name the shards with a glob, or pass split=.")
    if version != _VARIANTS[magic][0]:
        raise damaged(path, f"its header has version {version} in place of {_VARIANTS[magic][0]}")
    return np.dtype(_VARIANTS[magic][1])
