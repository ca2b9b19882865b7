"""A whole epoch over more data than the page cache can hold, with the loader left to choose how it reads."""

import ctypes
import mmap
import statistics
from pathlib import Path

import numpy as np

from ...engine.backend import uring_problem
from ...engine.machine import memory_limit
from .job import BATCH_BYTES, UNIT, drop_cache, loader_for, shards_in, timed, token_bytes
from .measure import Comparison, Results

_PARTS = 20


def cached_bytes(path: Path) -> int:
    mapped = np.memmap(path, np.uint8, "r")
    pages = np.zeros(-(-len(mapped) // mmap.PAGESIZE), np.uint8)
    libc = ctypes.CDLL(None, use_errno=True)
    if libc.mincore(mapped.ctypes, ctypes.c_size_t(len(mapped)), pages.ctypes):
        raise OSError(ctypes.get_errno(), f"mincore failed on {path}")
    return int(np.count_nonzero(pages & 1)) * mmap.PAGESIZE


def compare(folder: Path) -> Results:
    total, limit = token_bytes(folder), memory_limit()
    if total <= limit:
        remedy = f"Pass a --size above {limit / 2**30:.1f} GiB, or run under a cgroup with less memory."
        return Results({}, [f"No rows for data beyond memory. {remedy}"])
    if problem := uring_problem():
        return Results({}, [f"No rows for data beyond memory: {problem}."])
    drop_cache(shards_in(folder))
    with loader_for(folder, "uring", direct="auto") as loader:
        part_bytes, batches = len(loader) // _PARTS * BATCH_BYTES, iter(loader)
        rates = [timed(batches, part_bytes).rate for _ in range(_PARTS)]
    first, last = statistics.median(rates[: _PARTS // 4]), statistics.median(rates[-_PARTS // 4 :])
    cached = sum(map(cached_bytes, shards_in(folder))) / 2**20
    rows = {
        "rate_holds": Comparison("beyond memory, last quarter", UNIT, last, "first quarter", first, 0.9),
        "page_cache": Comparison("beyond memory, left in cache", "MiB", cached, "the data", total / 2**20, 0.01, True),
    }
    return Results(rows, [])
