"""The loops that people write by hand over bare uint16 shards, as baselines."""

import contextlib
import itertools
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .job import BATCH_SIZE, SAMPLE_BYTES, SEQ_LEN


def nanogpt(shards: list[Path]) -> Iterator[Any]:
    """nanoGPT's method, without its torch calls: a new memmap for each batch, and two slices for each row."""
    generator = np.random.default_rng()
    for shard in itertools.cycle(shards):
        tokens = np.memmap(shard, np.uint16, "r")
        starts = generator.integers(len(tokens) - SEQ_LEN, size=BATCH_SIZE)
        yield [np.stack([tokens[i : i + SEQ_LEN].astype(np.int64) for i in starts + shift]) for shift in (0, 1)]


def mapped(shard: Path, *shape: int) -> NDArray[np.uint16]:
    """As a plain array, since indexing NumPy's `memmap` class takes longer."""
    tokens, each = np.asarray(np.memmap(shard, np.uint16, "r")), int(np.prod(shape))
    return tokens[: len(tokens) // each * each].reshape(-1, *shape)


def _shuffled(shards: list[Path]) -> Iterator[tuple[int, NDArray[np.int64]]]:
    """For each batch a shard and rows of it, which is less work than rows of any shard. No end."""
    generator = np.random.default_rng()
    steps = min(shard.stat().st_size for shard in shards) // SAMPLE_BYTES // BATCH_SIZE
    while True:
        orders = [generator.permutation(steps * BATCH_SIZE).reshape(steps, BATCH_SIZE) for _ in shards]
        for turn in zip(*orders, strict=True):
            yield from enumerate(turn)


def numpy_gather(shards: list[Path]) -> Iterator[NDArray[np.int64]]:
    rows = [mapped(shard, SEQ_LEN) for shard in shards]
    for shard, ids in _shuffled(shards):
        yield rows[shard][ids].astype(np.int64)


def fadvise(shards: list[Path], ahead: int = 8) -> Iterator[NDArray[np.int64]]:
    """Announces each row so many batches ahead, and then reads it."""
    with contextlib.ExitStack() as stack:
        files = [stack.enter_context(open(shard, "rb", buffering=0)).fileno() for shard in shards]
        batch = np.empty((BATCH_SIZE, SEQ_LEN), np.uint16)
        buffers = [[row.data] for row in batch]
        announced: list[tuple[int, list[int]]] = []
        for shard, ids in _shuffled(shards):
            announced.append((files[shard], (ids * SAMPLE_BYTES).tolist()))
            for offset in announced[-1][1]:
                os.posix_fadvise(files[shard], offset, SAMPLE_BYTES, os.POSIX_FADV_WILLNEED)
            if len(announced) > ahead:
                file, offsets = announced.pop(0)
                for buffer, offset in zip(buffers, offsets, strict=True):
                    os.preadv(file, buffer, offset)
                yield batch.astype(np.int64)


def memmap_views(shards: list[Path]) -> Iterator[NDArray[np.uint16]]:
    """Plast's method: slices of a mapping, in stored order."""
    for shard in shards:
        yield from mapped(shard, BATCH_SIZE, SEQ_LEN)


def memmap_copies(shards: list[Path]) -> Iterator[NDArray[np.uint16]]:
    return map(np.array, memmap_views(shards))
