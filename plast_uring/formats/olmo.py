"""The shards of OLMo and dolma: bare tokens named `.npy`, with their documents' spans in a `.csv.gz` beside them."""

import dataclasses
import functools
import os
from collections.abc import Iterator
from typing import Any

import numpy as np

from ..errors import DataError, damaged
from ..files import File, finder, paths
from . import npy, raw
from .layout import Layout, Masks, Request, Shards, byte_masks
from .tables.record_batches import numbers
from .tables.scan_cache import Documents, Scans, rises
from .tables.scan_file import Scan
from .tables.table import decoding

NAME = "olmo"
RANK = 3
SUFFIXES = (".npy",)
_SIDECAR = ".csv.gz"


def recognises(request: Request) -> bool:
    return bool(request.with_suffix(SUFFIXES))


def describe(request: Request) -> Layout:
    for sidecar in request.with_suffix((_SIDECAR,)):
        if os.path.basename(sidecar).startswith("part-"):
            File.at(paths.swap_suffix(sidecar, _SIDECAR, ".npy"))  # a shard that is lost must not go unnoticed
    all_masks = set(map(npy.label_mask_of, request.files))
    request = dataclasses.replace(request, files=[path for path in request.files if path not in all_masks])
    files = finder.shards(request, SUFFIXES, (_SIDECAR,))
    masks = _masks(files) if request.mask else [None] * len(files)
    sidecars = {path: paths.swap_suffix(path, ".npy", _SIDECAR) for path in files}
    spans = {path: File.at(sidecar) for path, sidecar in sidecars.items() if paths.exists(sidecar)}
    scans = Scans(
        list(spans.values()), NAME, [functools.partial(_scan, file) for file in spans.values()], request.cache
    )
    documents = {path: Documents(scans, n, **scans.facts(n)["sizes"]) for n, path in enumerate(spans)}
    types = []
    for path in files:
        size, tokens = File.at(path).size, documents[path].tokens if path in documents else None
        if tokens and size not in (tokens, 2 * tokens, 4 * tokens, 8 * tokens):
            raise DataError(
                f"{path} has {size} bytes, which does not fit {sidecars[path]} and its {tokens} tokens. One of them "
                "is unfinished or damaged: copy both again."
            )
        if not tokens and File.at(path).read(0, len(npy.MAGIC)) == npy.MAGIC:
            raise DataError(f"{path} has NumPy's header, and the files beside it have none. Open them separately.")
        # A writer that got no documents leaves its file at full size, and all zeros.
        if tokens == 0 and any(File.at(path).read(0, 4096)):
            raise damaged(sidecars[path], f"it lists no tokens, and {path} has some")
        types.append((path, np.dtype(f"u{size // tokens}") if tokens else None))
    dtype = raw.told_dtype(types, request)
    bare = raw.whole_files(files, dtype, request, described=len(spans) == len(files))
    shards = [s._replace(tokens=own.tokens, documents=own) if (own := documents.get(s.path)) else s for s in bare]
    return byte_masks.beside(Layout(NAME, dtype, Shards.of(shards)), masks, Masks("labels_mask", bits=8))


def _masks(files: list[str]) -> list[File | None]:
    """If any shard has a mask, all must."""
    masks = list(map(npy.label_mask_of, files))
    are_there = any(path and paths.exists(path) for path in masks)
    return [File.at(path) if are_there and path else None for path in masks]


def _batches(sidecar: File) -> Iterator[Any]:
    """The first two columns: each document's start and end."""
    import pyarrow as pa
    from pyarrow import csv

    with sidecar.for_arrow() as source:
        if not sidecar.size or not pa.CompressedInputStream(source, "gzip").read(1):
            return
    types = dict.fromkeys(("f0", "f1"), pa.int64())
    with sidecar.for_arrow() as source:
        yield from csv.open_csv(
            pa.CompressedInputStream(source, "gzip"),
            csv.ReadOptions(autogenerate_column_names=True, use_threads=False),
            csv.ParseOptions(newlines_in_values=True),
            csv.ConvertOptions(column_types=types, include_columns=list(types), null_values=[]),
        )


def _scan(sidecar: File) -> Scan:
    places = [np.zeros(1, np.int64)]
    with decoding(sidecar.path):
        for batch in filter(len, _batches(sidecar)):
            starts, ends = map(numbers, batch.columns)
            if not np.array_equal(starts, np.append(places[-1][-1], ends[:-1])):
                raise ValueError("its documents do not follow one another")
            places.append(ends)
        documents = np.concatenate(places)
        if not rises(documents, 0, documents[-1]):
            raise ValueError("a document ends before it starts")
    return Scan({"sizes": {"count": len(documents) - 1, "tokens": int(documents[-1])}}, {"documents": documents})
