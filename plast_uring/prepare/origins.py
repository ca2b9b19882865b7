"""Keeping track of the row that each document came from.

A unit that begins in the middle of a file does not know how many rows lie before it. So it counts rows from its own
start, and the job adds the offsets at the end. After a shuffle, a document's key gives its number before the shuffle.
"""

import dataclasses
import itertools
import os
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from .._memory import mapped_file
from ..errors import trying_to
from ..files import durable, parallel
from ..formats.native import ShardEntry, manifest, origins
from . import report, shuffle
from .encode import ROWS_SUFFIX, Unit
from .tasks import Result

_Numbers = NDArray[np.int64]


def write(
    work: Path, done: Sequence[tuple[Unit, Result]], shuffled: Sequence[Result], seed: int | None
) -> list[ShardEntry]:
    """Give each shard its file of origins. `shuffled` has the results of the shuffle's last pass, if there was one."""
    results = shuffled or [result for _, result in done]
    shards = [shard for result in results for shard in result.shards]
    needed = [(result, ROWS_SUFFIX) for _, result in done] + [(result, shuffle.KEYS_SUFFIX) for result in shuffled]
    if not shards or not all(_path(work, result, suffix) for result, suffix in needed if result.shards):
        return shards  # release 0.1.0 did some of the work
    with trying_to(f"write to {work}"):
        names, firsts, runs = _runs(work, done)

    def write_one(job: tuple[ShardEntry, int, str | None]) -> ShardEntry:
        shard, first, keys_path = job
        if keys_path is None or seed is None:
            documents = np.arange(first, first + shard.documents)
        else:
            with trying_to(f"read {keys_path}"):
                documents = shuffle.numbers(seed, np.fromfile(keys_path, np.uint64, shard.documents, offset=8 * first))
        own = firsts.searchsorted(documents, "right") - 1
        content = origins.encode(runs[own, 0], runs[own, 1] + documents - firsts[own], names, shard.xxh3)
        path = work / (shard.name + manifest.ORIGINS)  # a job that is killed here writes it again
        with trying_to(f"write {path}"):
            path.write_bytes(content)
        durable.sync(path)
        return dataclasses.replace(shard, origins_xxh3=xxhash.xxh3_64_hexdigest(content))

    groups = [(result.shards, _path(work, result, shuffle.KEYS_SUFFIX)) for result in shuffled] or [(shards, None)]
    jobs = [(shard, first, path) for own, path in groups for shard, first in _with_first_documents(own)]
    return list(parallel.in_order(write_one, jobs))


def _with_first_documents(shards: Sequence[ShardEntry]) -> Iterator[tuple[ShardEntry, int]]:
    return zip(shards, itertools.accumulate((shard.documents for shard in shards), initial=0), strict=False)


def _path(work: Path, result: Result, suffix: str) -> str | None:
    return next((str(work / name) for name in result.files if name.endswith(suffix)), None)


def _runs(work: Path, done: Sequence[tuple[Unit, Result]]) -> tuple[list[str], _Numbers, _Numbers]:
    """The files' names; and for each run in the corpus its first document, and its file and first row.

    There may be a run for each document, so they wait on disk.
    """
    names: dict[str, int] = {}
    before = 0
    with tempfile.TemporaryFile(dir=work) as firsts, tempfile.TemporaryFile(dir=work) as runs:
        for result, pieces in report.places(done):
            if result.shards and (path := _path(work, result, ROWS_SUFFIX)):
                documents, piece, rows = np.fromfile(path, np.int64).reshape(-1, 3).T
                files, offsets = np.array([(names.setdefault(name, len(names)), at) for name, at in pieces]).T
                firsts.write((documents + before).tobytes())
                runs.write(np.stack([files[piece], rows + offsets[piece]], axis=1).tobytes())
                before += sum(shard.documents for shard in result.shards)
        return list(names), _mapped(firsts), _mapped(runs).reshape(-1, 2)


def _mapped(file: Any) -> _Numbers:
    file.flush()
    return mapped_file(file.fileno(), os.fstat(file.fileno()).st_size).view(np.int64)
