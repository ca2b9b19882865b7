"""Checks for bare tokens: files of ids with no header or index. Are they tokens at all, and is `dtype` right?"""

import re
import struct
import warnings
from typing import Any

import numpy as np

from ...errors import DataError, printable
from ...files import parallel, signatures
from ...files.file_list import FileList

SAMPLE_BYTES = 4096
_MIN_SAMPLE_BYTES = 128
_LARGE_VOCABULARY = 2**19  # twice the largest in common use
_FEW_FILES = 256  # so many local ones are all looked at
_ENDS = 8
_OWN_FORMAT = "Open it separately, and leave format and dtype out"
_HEADERS = {
    b"\x93NUMPY": "a NumPy file",
    struct.pack("<ii", 20240520, 1): "an llm.c shard",
    struct.pack("<ii", 20240801, 7): "an llm.c shard",
    b"LITPKDS": "a chunk of lit-gpt",
    b"MMIDIDX\0\0": "a Megatron index",
    b"PAR1": "a Parquet file",
    b"ARROW1": "an Arrow file",
    b"VTXF": "a Vortex file",
}
_NO_TOKENS = {
    **signatures.UNREADABLE,
    **{
        # Two bytes alone would be an id, so gzip's method and flags count too.
        rb"\x1f\x8b\x08[\0-\x1f]" if name == "gzip" else pattern: f"It is compressed with {name}: unpack it first"
        for name, pattern in signatures.COMPRESSIONS.items()
    },
    signatures.TAR: "It is a tar archive: unpack it first",
    **{re.escape(magic): f"It is {kind}. {_OWN_FORMAT}" for magic, kind in _HEADERS.items()},
    rb"(?s)\xff{4}..\0\0\x10\0\0\0": f"It is an Arrow stream. {_OWN_FORMAT}",
    rb"(?s)\x80\x02\x8a\x0a\x6c\xfc|\x80[\4\5]\x95.{4}\0{4}": "It is a pickle, which is never loaded: save it as .npy",
    rb'(?s)\x89HDF\r\n|GGUF.\0\0\0|.{3}\0{5}\{"': "It is an HDF5, GGUF or safetensors file: save its tokens as .npy",
    rb"(?s)LDFZ01\0\0": "It is a chunk of litData: name the folder with its index.json",
}
# Single bytes may well be the tokens of such text.
_NO_WIDE_TOKENS = _NO_TOKENS | {
    rb'(?i)\s*(<!doctype|<html|<\?xml|\{\s*"[ -~]{8})': "It is a web page or JSON: download the shard again"
}


def check(files: FileList, dtype: np.dtype[Any], *, width_is_known: bool) -> None:
    """Check the files' first bytes. Of many files, read only the first, the last and the smallest (error pages)."""
    numbers = list(range(len(files)))
    if files.is_remote or len(files) > _FEW_FILES:
        by_size = np.argsort(files.sizes, kind="stable")
        smallest = by_size[files.sizes[by_size] > 0][:_ENDS]
        numbers = sorted({*numbers[:_ENDS], *numbers[-_ENDS:], *smallest[files.sizes[smallest] < 2**16].tolist()})
    heads = list(parallel.in_order(lambda number: files[number].read(0, SAMPLE_BYTES), numbers, files.is_remote))
    for number, head in zip(numbers, heads, strict=True):
        if said := signatures.explain(head, _NO_WIDE_TOKENS if dtype.itemsize > 1 else _NO_TOKENS):
            raise DataError(
                f"{files.paths[number]} is not a file of raw tokens. {said}. If it really is one, pass format='raw'."
            )
    if width_is_known or (files.sizes % dtype.itemsize).any():  # the caller refuses that
        return
    for number, head in zip(numbers, heads, strict=True):
        if bits := likelier_bits(head, dtype):
            warn_of_width(files.paths[number], dtype, bits, ", or format='raw' if the width is right")
            return


def likelier_bits(sample: bytes, dtype: np.dtype[Any]) -> int | None:
    """The width that the bytes seem to have, if it is not that of `dtype`.

    Read at the right width, ids fit a vocabulary. Read too narrow, every second value is the upper half
    of an id, and so is tiny. Read too wide, two ids merge into one huge number.
    """
    if len(sample) < _MIN_SAMPLE_BYTES:
        return None
    values = {width: np.frombuffer(sample, f"<u{width}", len(sample) // width) for width in (1, 2, 4, 8)}
    own = dtype.itemsize
    for width in (8, 4):
        if width > own and values[width].max() < _LARGE_VOCABULARY and np.median(values[own][:: width // own]) >= 32:
            return 8 * width
    if own > 2 and np.median(np.frombuffer(sample, dtype, len(sample) // own)) >= 4 * _LARGE_VOCABULARY:
        upper_halves = np.unique(values[own] >> (4 * own))
        if len(upper_halves) > 8:  # large ids that lie close together have few
            return 32 if own == 8 and values[4].max() < _LARGE_VOCABULARY else 16
    return None


def warn_of_width(path: str, dtype: np.dtype[Any], bits: int, other_remedy: str = "") -> None:
    sign = f"every second {dtype} value in {path} is tiny"
    if bits < 8 * dtype.itemsize:
        sign = f"most {dtype} values in {path} are too large for any vocabulary"
    name = "int64" if bits == 64 else f"uint{bits}"
    message = f"{sign}, so it looks like {bits}-bit tokens. Pass dtype={name!r}{other_remedy}."
    warnings.warn(printable(message), RuntimeWarning, stacklevel=6)
