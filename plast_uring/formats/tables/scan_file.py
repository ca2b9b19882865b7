"""The file that holds what a scan found, in the cache or as an offline index. docs/formats.md has its layout."""

import json
import struct
from collections.abc import Iterable
from typing import IO, Any, NamedTuple

import numpy as np
import orjson
import xxhash
from numpy.typing import NDArray

MAGIC = b"PLASTIDX"
VERSION = 1
_HEADER = struct.Struct("<8sQ")  # magic, version
_TRAILER = struct.Struct("<QQ")  # the length and the XXH3 of the JSON before it


class NewerVersion(ValueError):
    """The file is not damaged, but from a later release."""


class Scan(NamedTuple):
    """What a scan found in one file."""

    facts: dict[str, Any]  # plain JSON
    arrays: dict[str, NDArray[np.int64]]


def write(file: IO[bytes], about: dict[str, Any], results: Iterable[Scan]) -> None:
    file.write(_HEADER.pack(MAGIC, VERSION))
    entries = []
    for facts, arrays in results:
        places = {}
        for name, array in arrays.items():
            content = np.ascontiguousarray(array, "<i8").reshape(-1).data
            places[name] = [file.tell(), array.size, xxhash.xxh3_64_hexdigest(content)]
            file.write(content)
        entries.append({**facts, "arrays": places})
    text = json.dumps({**about, "files": entries}, separators=(",", ":")).encode()
    file.write(text + _TRAILER.pack(len(text), xxhash.xxh3_64_intdigest(text)))
    file.flush()


def parse(content: NDArray[np.uint8]) -> dict[str, Any]:
    """The JSON. This and `array` raise ValueError for damage."""
    if len(content) < _HEADER.size + _TRAILER.size or content[: len(MAGIC)].tobytes() != MAGIC:
        raise ValueError("it does not begin like an index")
    if (version := _HEADER.unpack_from(content.data)[1]) > VERSION:
        raise NewerVersion(f"it has format version {version}, and this release reads up to {VERSION}")
    if not version:
        raise ValueError("it has version 0")
    end = len(content) - _TRAILER.size
    length, checksum = _TRAILER.unpack_from(content.data, end)
    text = content[max(0, end - length) : end].data
    if xxhash.xxh3_64_intdigest(text) != checksum:
        raise ValueError("its checksum is wrong")
    try:
        parsed: dict[str, Any] = orjson.loads(text)
    except ValueError:  # orjson refuses the surrogates that stand for a file name's odd bytes
        parsed = json.loads(bytes(text))
    return parsed


def array(content: NDArray[np.uint8], entry: dict[str, Any], name: str, copy: bool) -> NDArray[np.int64]:
    offset, count, checksum = entry["arrays"][name]
    if not 0 <= offset <= offset + 8 * count <= len(content):
        raise ValueError("a table lies outside it")
    found = np.frombuffer(content, "<i8", count, offset)
    found = found.copy() if copy else found
    if xxhash.xxh3_64_hexdigest(found.data) != checksum:
        raise ValueError("a table's checksum is wrong")
    return found
