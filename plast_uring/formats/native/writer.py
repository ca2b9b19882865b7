"""Writing documents into shards."""

import contextlib
import os
from typing import Any, BinaryIO, Self

import numpy as np
import xxhash
from numpy.typing import NDArray

from ...errors import storage_error, trying_to
from . import megatron_index
from .manifest import ShardEntry


class ShardWriter:
    """Writes `PREFIX_0`, `PREFIX_1`, ... A shard ends before the document that would take it past `shard_size`."""

    def __init__(self, folder: str, prefix: str, dtype: np.dtype[Any], shard_size: int) -> None:
        self._folder = folder
        self._prefix = prefix
        self._width = dtype.itemsize
        self._max_tokens = shard_size // dtype.itemsize
        self._entries: list[ShardEntry] = []
        self._file: BinaryIO | None = None
        self._digest = xxhash.xxh3_64()
        self._lengths: list[NDArray[np.int32]] = []
        self._tokens = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        """Closes a shard that an error has left open. Only `finish` completes one."""
        if self._file is not None:
            with contextlib.suppress(OSError):
                self._file.close()

    def add(self, tokens: NDArray[Any], lengths: NDArray[np.int64]) -> None:
        """Append documents, whose tokens lie back to back."""
        while len(lengths):
            if self._tokens + len(tokens) <= self._max_tokens:
                self._write(tokens, lengths)
                return
            ends = np.cumsum(lengths)
            fitting = int(np.searchsorted(ends, self._max_tokens - self._tokens, "right"))
            if not fitting and self._tokens:
                self._end_shard()
                continue
            count = max(1, fitting)  # a document that is too long gets a shard to itself
            self._write(tokens[: ends[count - 1]], lengths[:count])
            tokens, lengths = tokens[ends[count - 1] :], lengths[count:]

    def finish(self) -> list[ShardEntry]:
        self._end_shard()
        return self._entries

    def sizes(self) -> dict[str, int]:
        """The names of the completed shards' files, with their bytes."""
        bins = {f"{entry.name}.bin": entry.tokens * self._width for entry in self._entries}
        return bins | {f"{entry.name}.idx": megatron_index.size(entry.documents) for entry in self._entries}

    @property
    def _name(self) -> str:
        return f"{self._prefix}_{len(self._entries)}"

    def _path(self, suffix: str) -> str:
        return os.path.join(self._folder, self._name + suffix)

    def _write(self, tokens: NDArray[Any], lengths: NDArray[np.int64]) -> None:
        self._digest.update(tokens.data)
        try:
            if self._file is None:
                self._file = open(self._path(".bin"), "wb")  # noqa: SIM115
            self._file.write(tokens.data)
        except OSError as error:
            raise storage_error(error.errno, f"write {self._path('.bin')}", str(error)) from error
        self._lengths.append(lengths.astype(np.int32))
        self._tokens += len(tokens)

    def _end_shard(self) -> None:
        if self._file is None:
            return
        with trying_to(f"write {self._file.name}"):
            self._file.close()
        lengths = np.concatenate(self._lengths)
        index_digest = xxhash.xxh3_64()
        path = self._path(".idx")
        with trying_to(f"write {path}"), open(path, "wb") as index:
            for part in megatron_index.encode(lengths, self._width):
                index.write(part)
                index_digest.update(part)
        digests = self._digest.hexdigest(), index_digest.hexdigest()
        self._entries.append(ShardEntry(self._name, self._tokens, len(lengths), *digests))
        self._file, self._digest, self._lengths, self._tokens = None, xxhash.xxh3_64(), [], 0
