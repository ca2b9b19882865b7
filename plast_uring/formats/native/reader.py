"""Recognising our format, and saying where its tokens and documents lie."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ...errors import ArgumentError, DataError
from ...files import Folder, file_list, finder
from ...files.file_list import FileList
from ...files.publish import WORK_FOLDER
from ..layout import Layout, Request, Shards
from . import manifest, megatron_index
from .folder import shard_name
from .manifest import INDEX, TOKENS

NAME = manifest.FORMAT
RANK = 0
SUFFIXES = ()


def recognises(request: Request) -> bool:
    return any(map(request.has, (manifest.NAME, WORK_FOLDER, shard_name(0) + INDEX)))


def describe(request: Request) -> Layout:
    folder = request.folder
    if folder is None:
        raise ArgumentError(f"{request.place} is a file. Name the folder that holds {manifest.NAME}.")
    finder.no_split(request)
    if not folder.has(manifest.NAME):
        raise DataError(
            f"{folder} has no {manifest.NAME}, so the dataset is unfinished: its job is still running or was stopped, "
            "or a copy is incomplete. Run the pretokenize job to its end, or copy the folder again. "
            "For Megatron's own files, pass format='megatron'."
        )
    content, columns = manifest.read_apart(folder)
    dtype, vocabulary = np.dtype(content.dtype), content.tokenizer["vocabulary_sha256"]
    found = shards(folder, columns, dtype.itemsize, content.boundaries)
    return Layout(NAME, dtype, found, content.highest_id, content.bos, content.eos, vocabulary)


def shards(folder: Folder, columns: manifest.Columns, width: int, with_documents: bool) -> Shards:
    tokens, counts = np.array(columns.tokens, np.int64), np.array(columns.documents, np.int64)
    data = _sized(folder.paths_of([name + TOKENS for name in columns.names]), tokens * width)
    files = _sized(folder.paths_of([name + INDEX for name in columns.names]), megatron_index.size(counts))
    return Shards.plain(
        data, tokens, 0, _Indexes(files, counts, tokens, width) if with_documents else None, columns.xxh3
    )


def _sized(paths: list[str], sizes: NDArray[np.int64]) -> FileList:
    files = file_list.find(paths, sizes)
    for number in np.flatnonzero(files.sizes != sizes)[:1]:
        size, wanted = files.sizes[number], sizes[number]
        raise DataError(
            f"{paths[number]} is {'truncated' if size < wanted else 'too long'}: it has {size} bytes, and the "
            f"manifest calls for {wanted}. Copy it again, or pretokenize again with overwrite."
        )
    return files


@dataclass(frozen=True, eq=False)
class _Indexes:
    files: FileList
    counts: NDArray[np.int64]
    tokens: NDArray[np.int64]
    width: int

    def __getitem__(self, number: int) -> megatron_index.Index:
        return megatron_index.Index(self.files[number], int(self.counts[number]), int(self.tokens[number]), self.width)
