"""Recognising our format, and saying where its tokens and documents lie."""

import itertools
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ...errors import ArgumentError, DataError, MissingError
from ...files import Folder, file_list, finder
from ...files.crc import size_for
from ...files.file_list import FileList, Sidecars
from ...files.publish import WORK_FOLDER
from ..layout import Layout, Masks, Request, Shards
from . import manifest, megatron_index
from .folder import shard_name
from .manifest import CHECKSUMS, INDEX, MASK, TOKENS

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
            "or a copy is incomplete. Finish the pretokenize job, or copy the folder again. "
            "For Megatron's own files, pass format='megatron'."
        )
    content, columns = manifest.read_apart(folder)
    dtype, vocabulary = np.dtype(content.dtype), content.tokenizer["vocabulary_sha256"]
    masks = Masks("mask") if request.mask is not None and any(columns.mask_xxh3) else None
    found = shards(folder, columns, dtype.itemsize, content.boundaries, request.verify, masks is not None)
    markers = content.bos, content.eos
    return Layout(
        NAME, dtype, found, content.highest_id, *markers, vocabulary, tokenizer=content.tokenizer, masks=masks
    )


def shards(
    folder: Folder, columns: manifest.Columns, width: int, with_documents: bool, verify: bool, masked: bool = False
) -> Shards:
    tokens, counts = np.array(columns.tokens, np.int64), np.array(columns.documents, np.int64)
    files = shard_files(folder, columns, file_sizes(columns, width), verify)
    indexes = _Indexes(files[INDEX], counts, tokens, width) if with_documents else None
    found = Shards.plain(files[TOKENS], tokens, 0, indexes, columns.xxh3)
    if not masked:
        return found
    masks = Shards.plain(files[MASK], files[MASK].sizes, checksums=columns.mask_xxh3)
    return Shards.of([shard._replace(mask=mask) for shard, mask in zip(found, masks, strict=True)])


def file_sizes(columns: manifest.Columns, width: int) -> dict[str, NDArray[np.int64]]:
    """The expected size of each shard's `.bin`, `.idx` and `.mask`, by suffix."""
    tokens = np.array(columns.tokens, np.int64)
    sizes = {TOKENS: tokens * width, INDEX: megatron_index.size(np.array(columns.documents, np.int64))}
    if any(columns.mask_xxh3):
        sizes[MASK] = -(-tokens // 8)
    return sizes


def shard_files(
    folder: Folder, columns: manifest.Columns, sizes: dict[str, NDArray[np.int64]], verify: bool
) -> dict[str, FileList]:
    """The files of each kind. With `verify`, reads of them are checked wherever the shard has checksums."""
    files = {kind: _sized(folder.paths_of([name + kind for name in columns.names]), sizes[kind]) for kind in sizes}
    has_sidecar = np.array([digest is not None for digest in columns.crc_xxh3])
    if not verify or not has_sidecar.any():
        return files
    sections = {kind: size_for(sizes[kind]) for kind in manifest.CHECKED_FILES if kind in sizes}
    sidecars = _sidecars(folder, columns.names, has_sidecar, np.sum(list(sections.values()), axis=0))
    offsets = np.zeros(len(has_sidecar), np.int64)
    for kind, section in sections.items():
        digests = bytes.fromhex("".join(getattr(columns, manifest.SHARD_FILES[kind])))
        salts = np.frombuffer(digests, ">u8").astype(np.uint64)
        files[kind].sidecars = Sidecars(sidecars, np.where(has_sidecar, offsets, -1), salts)
        offsets = offsets + section
    return files


def _sidecars(folder: Folder, names: list[str], has_sidecar: NDArray[np.bool_], sizes: NDArray[np.int64]) -> FileList:
    """The `.crc` of each shard. A shard of release 0.1.0 has none, and gets another's as an unused placeholder."""
    paths = folder.paths_of([name + CHECKSUMS for name in itertools.compress(names, has_sidecar)])
    try:
        found = _sized(paths, sizes[has_sidecar])
    except (MissingError, DataError) as error:
        raise type(error)(f"{error} Or run `plast-uring index`, which rebuilds checksum files.") from None
    numbers = np.maximum(0, np.cumsum(has_sidecar) - 1)
    return FileList([found.paths[number] for number in numbers.tolist()], found.table[numbers])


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
