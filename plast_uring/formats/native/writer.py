"""Writing documents into shards."""

import contextlib
import io
import os
import tempfile
from collections.abc import Iterable
from typing import Any, BinaryIO, Self

import numpy as np
from numpy.typing import NDArray

from ..._memory import mapped_file
from ...errors import storage_error, trying_to
from . import megatron_index
from .manifest import CHECKED_FILES, CHECKSUMS, INDEX, MASK, SHARD_FILES, TOKENS, ShardEntry
from .sidecar import Summer


class _ShardFile:
    def __init__(self, path: str) -> None:
        self.sums = Summer(os.path.dirname(path))
        with trying_to(f"write {path}"):
            self.file = open(path, "wb")  # noqa: SIM115

    def write(self, content: bytes | memoryview) -> None:
        try:
            self.sums.update(content)
            self.file.write(content)
        except OSError as error:
            raise storage_error(error.errno, f"write {self.file.name}", str(error)) from error


class ShardWriter:
    """Writes `PREFIX_0`, `PREFIX_1`, ... A shard ends before the document that would take it past `shard_size`.

    Without that, all goes into one shard. It may hold a whole corpus, so the documents' lengths wait on disk.
    A `mask` says of each token whether it is trained on. Pass one with all documents, or with none.
    """

    def __init__(self, folder: str, prefix: str, dtype: np.dtype[Any], shard_size: int | None = None) -> None:
        self._folder = folder
        self._prefix = prefix
        self._width = dtype.itemsize
        self._max_tokens = (2**62 if shard_size is None else shard_size) // dtype.itemsize
        self._entries: list[ShardEntry] = []
        self._sizes: dict[str, int] = {}
        self._files: dict[str, _ShardFile] = {}  # of the open shard, by suffix
        self._lengths: BinaryIO = tempfile.TemporaryFile(dir=folder) if shard_size is None else io.BytesIO()  # noqa: SIM115
        self._tokens = 0
        self._odd_bits = np.empty(0, np.bool_)  # of the mask: they do not fill a byte yet

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        """Closes a shard that an error has left open. Only `finish` completes one."""
        for file in (self._lengths, *(part for own in self._files.values() for part in (own.file, own.sums))):
            with contextlib.suppress(OSError):
                file.close()

    def add(self, tokens: NDArray[Any], lengths: NDArray[np.int64], mask: NDArray[np.bool_] | None = None) -> None:
        """Append documents, whose tokens lie back to back."""
        while len(lengths):
            if self._tokens + len(tokens) <= self._max_tokens:
                self.write([tokens], lengths, None if mask is None else [mask])
                return
            ends = np.cumsum(lengths)
            fitting = int(np.searchsorted(ends, self._max_tokens - self._tokens, "right"))
            if not fitting and self._tokens:
                self._end_shard()
                continue
            count = max(1, fitting)  # a document that is too long gets a shard to itself
            cut = ends[count - 1]
            self.write([tokens[:cut]], lengths[:count], None if mask is None else [mask[:cut]])
            tokens, lengths, mask = tokens[cut:], lengths[count:], None if mask is None else mask[cut:]

    def write(
        self,
        parts: Iterable[NDArray[Any]],
        lengths: NDArray[np.int64],
        mask_parts: Iterable[NDArray[np.bool_]] | None = None,
    ) -> None:
        """Append documents to the open shard, whatever its size. Their tokens and mask may come in any parts."""
        file = self._file(TOKENS)
        for tokens in parts:
            file.write(tokens.data)
            self._tokens += len(tokens)
        self._lengths.write(lengths.astype(np.int32).data)
        for mask in mask_parts or ():
            self._write_mask(mask)

    def finish(self) -> list[ShardEntry]:
        self._end_shard()
        return self._entries

    def sizes(self) -> dict[str, int]:
        """The names of the completed shards' files, with their bytes."""
        return self._sizes

    @property
    def _name(self) -> str:
        return f"{self._prefix}_{len(self._entries)}"

    def _file(self, suffix: str) -> _ShardFile:
        if suffix not in self._files:
            self._files[suffix] = _ShardFile(os.path.join(self._folder, self._name + suffix))
        return self._files[suffix]

    def _write_mask(self, mask: NDArray[np.bool_]) -> None:
        bits = np.concatenate([self._odd_bits, mask])
        whole = len(bits) // 8 * 8
        self._file(MASK).write(np.packbits(bits[:whole], bitorder="little").data)
        self._odd_bits = bits[whole:]

    def _end_shard(self) -> None:
        if not self._files:
            return
        if MASK in self._files:
            assert 8 * self._files[MASK].file.tell() + len(self._odd_bits) == self._tokens, "one bit for each token"
            self._write_mask(np.zeros(-self._tokens % 8, np.bool_))
        lengths = self._all_lengths()
        for part in megatron_index.encode(lengths, self._width):
            self._file(INDEX).write(part)
        for own in [self._files[suffix] for suffix in CHECKED_FILES if suffix in self._files]:
            with trying_to(f"write the checksums of {own.file.name}"):
                for section in own.sums.section():
                    self._file(CHECKSUMS).write(section)
        for suffix, own in self._files.items():
            with trying_to(f"write {own.file.name}"), own.file, contextlib.closing(own.sums):
                self._sizes[self._name + suffix] = own.file.tell()
        checksums = {SHARD_FILES[suffix]: own.sums.digest.hexdigest() for suffix, own in self._files.items()}
        self._entries.append(ShardEntry(self._name, self._tokens, len(lengths), **checksums))
        self._files, self._tokens = {}, 0
        self._lengths.truncate(self._lengths.seek(0))

    def _all_lengths(self) -> NDArray[np.int32]:
        if isinstance(self._lengths, io.BytesIO):
            return np.frombuffer(self._lengths.getvalue(), np.int32)
        self._lengths.flush()
        return mapped_file(self._lengths.fileno(), self._lengths.tell()).view(np.int32)
