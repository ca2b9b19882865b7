"""Shuffling whole documents across a corpus that is larger than memory.

Each document gets a random key from the seed and its number in the corpus, and the result is the corpus sorted by key.
So the order depends on nothing else. It takes two passes over the tokens: `Deal` splits one shard by ranges of keys,
the buckets, and `Gather` sorts one bucket from all that was dealt.

A dealt file begins with the offsets of its buckets and of its end. A bucket has the number of its documents, their
keys, their lengths, and their tokens. All but the tokens are 64-bit integers. Tokens with a mask are dealt as 32
bits, of which the highest, which no id uses, is set for a token that is trained on.
"""

import hashlib
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from ..errors import DataError, trying_to
from ..formats.native import INDEX, MASK, TOKENS, ShardEntry, ShardWriter, megatron_index
from . import units
from .encode import JobSettings
from .tasks import Result, Tools

MIN_HELD_BYTES = 8 * 2**20
MAX_HELD_BYTES = 512 * 2**20
_BYTES_PER_DOCUMENT = 64  # of memory, beside its tokens
_STEP_BYTES = 2**20
_MIXING = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1))  # shifts and factors
KEYS_SUFFIX = ".keys"  # those of a bucket's documents, in their new order
_TRAINED = np.uint32(2**31)


def held_bytes(total_bytes: int) -> int:
    """How much a worker holds at once. Each bucket is read from each shard, so a small size means very many reads."""
    return max(MIN_HELD_BYTES, min(MAX_HELD_BYTES, units.unit_bytes(total_bytes)))


def _salts(seed: int) -> NDArray[np.uint64]:
    return np.frombuffer(hashlib.sha256(f"documents {seed}".encode()).digest(), "<u8", 2)


def keys(seed: int, first: int, count: int) -> NDArray[np.uint64]:
    """Rounds of SplitMix64's mixing step, which is one to one: no two documents share a key."""
    values = np.arange(first, first + count, dtype=np.uint64)
    for salt in _salts(seed):
        values += salt
        for shift, factor in _MIXING:
            values ^= values >> np.uint64(shift)
            values *= np.uint64(factor)
    return values


def numbers(seed: int, values: NDArray[np.uint64]) -> NDArray[np.int64]:
    """The inverse of `keys`: the numbers of the documents that have these keys."""
    for salt in _salts(seed)[::-1]:
        for shift, factor in reversed(_MIXING):
            values = values * np.uint64(pow(factor, -1, 2**64))
            values ^= (values >> np.uint64(shift)) ^ (values >> np.uint64(2 * shift))
        values -= salt
    return values.astype(np.int64)


def _picked(
    tokens: NDArray[Any], starts: NDArray[np.int64], lengths: NDArray[np.int64], order: NDArray[np.intp]
) -> Iterator[tuple[NDArray[Any], NDArray[np.int64]]]:
    """The documents that `order` names, and their lengths, a few at a time."""
    costs = np.cumsum(lengths[order] * tokens.itemsize + _BYTES_PER_DOCUMENT) // _STEP_BYTES
    for chosen in np.split(order, np.flatnonzero(np.diff(costs)) + 1) if len(order) else ():
        spans = zip(starts[chosen].tolist(), lengths[chosen].tolist(), strict=True)
        yield np.concatenate([tokens[start : start + length] for start, length in spans]), lengths[chosen]


@dataclass(frozen=True)
class _Step:
    settings: JobSettings
    name: str
    size: int
    has_masks: bool

    @property
    def folder(self) -> str:
        return self.settings.folder

    @property
    def doing(self) -> str:
        return "shuffled documents"


@dataclass(frozen=True)
class Deal(_Step):
    shard: ShardEntry
    seed: int
    first_document: int
    buckets: int

    def run(self, tools: Tools, prefix: str, report: Callable[[int], object]) -> Result:
        tokens = np.frombuffer(self._read(TOKENS), self.settings.dtype)
        if self.has_masks:
            bits = np.unpackbits(np.frombuffer(self._read(MASK), np.uint8), count=len(tokens), bitorder="little")
            tokens = tokens | bits * _TRAINED
        lengths = megatron_index.lengths_in(self._read(INDEX), self.shard.documents).astype(np.int64)
        starts = np.cumsum(lengths) - lengths
        key = keys(self.seed, self.first_document, len(lengths))
        order = np.argsort(key)
        lowest_keys = np.array([(bucket << 64) // self.buckets for bucket in range(1, self.buckets)], np.uint64)
        path = os.path.join(self.folder, name := f"{prefix}.dealt")
        with trying_to(f"write {path}"), open(path, "wb") as file:
            offsets = [file.seek(8 * (self.buckets + 1))]
            for chosen in np.split(order, np.searchsorted(key[order], lowest_keys)):
                file.writelines((np.int64(len(chosen)).tobytes(), key[chosen].data, lengths[chosen].data))
                file.writelines(picked.data for picked, _ in _picked(tokens, starts, lengths, chosen))
                offsets.append(file.tell())
            file.seek(0)
            file.write(np.array(offsets, np.int64).data)
        return Result(self.name, {name: offsets[-1]}, self.size)

    def _read(self, suffix: str) -> bytes:
        path = os.path.join(self.folder, name := self.shard.name + suffix)
        with trying_to(f"read {path}"), open(path, "rb") as file:
            content = file.read()
        if xxhash.xxh3_64_hexdigest(content) != self.shard.files()[name]:
            raise DataError(f"{path} is damaged. Remove it, and run the job again.")
        return content


@dataclass(frozen=True)
class Gather(_Step):
    dealt: Sequence[str]
    bucket: int

    def run(self, tools: Tools, prefix: str, report: Callable[[int], object]) -> Result:
        dtype, content = self.settings.dtype, bytearray()
        columns: list[tuple[NDArray[Any], ...]] = []
        for name in self.dealt:
            with trying_to(f"read {(path := os.path.join(self.folder, name))}"), open(path, "rb") as file:
                file.seek(8 * self.bucket)
                start, stop = np.frombuffer(file.read(16), np.int64).tolist()
                file.seek(start)
                (count,) = np.frombuffer(file.read(8), np.int64).tolist()
                columns.append(tuple(np.frombuffer(file.read(8 * count), kind) for kind in (np.uint64, np.int64)))
                content += file.read(stop - file.tell())
        key, lengths = map(np.concatenate, zip(*columns, strict=True))
        tokens = np.frombuffer(content, _TRAINED.dtype if self.has_masks else dtype)
        if lengths.sum() != len(tokens):
            raise DataError(f"a file in {self.folder} is damaged. Remove the folder, and run the job again.")
        with ShardWriter(self.folder, prefix, dtype, self.settings.shard_size) as writer:
            for picked, own_lengths in _picked(tokens, np.cumsum(lengths) - lengths, lengths, np.argsort(key)):
                if self.has_masks:
                    writer.add((picked & ~_TRAINED).astype(dtype), own_lengths, picked >= _TRAINED)
                else:
                    writer.add(picked, own_lengths)
            shards = writer.finish()
        with trying_to(f"write {(path := os.path.join(self.folder, prefix + KEYS_SUFFIX))}"), open(path, "wb") as out:
            files = writer.sizes() | {prefix + KEYS_SUFFIX: out.write(np.sort(key).data)}
        return Result(self.name, files, self.size, shards)


def deals(settings: JobSettings, shards: Sequence[ShardEntry], seed: int) -> list[Deal]:
    has_masks = any(shard.mask_xxh3 for shard in shards)
    width = _TRAINED.itemsize if has_masks else settings.dtype.itemsize
    total = sum(shard.tokens * width + shard.documents * _BYTES_PER_DOCUMENT for shard in shards)
    buckets = -(-total // held_bytes(total))
    contents = [(shard.tokens, shard.documents, *shard.files().values()) for shard in shards]
    corpus = xxhash.xxh3_128_hexdigest(str(contents).encode())
    tasks, first = [], 0
    for number, shard in enumerate(shards):
        name = f"deal-{corpus}-{seed}-{number}"
        tasks.append(Deal(settings, name, shard.tokens * width, has_masks, shard, seed, first, buckets))
        first += shard.documents
    return tasks


def gathers(dealt: Sequence[Deal], results: Sequence[Result]) -> list[Gather]:
    first, files = dealt[0], [name for result in results for name in result.files]
    size = sum(deal.size for deal in dealt) // first.buckets
    return [
        Gather(first.settings, f"{first.name}-bucket-{i}", size, first.has_masks, files, i)
        for i in range(first.buckets)
    ]
