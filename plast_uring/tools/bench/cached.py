"""Warm reads: our loader beside the least that NumPy can do with a mapping."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np

from ...engine.backend import uring_problem
from . import loops
from .job import UNIT, loader_for, shards_in, timed, token_bytes, warm
from .measure import Comparison, Results, medians

MAX_BYTES = 2**30
_PASSES = 4


def _gib_per_second(epoch: Callable[[], Iterable[Any]], size: int) -> float:
    highest = np.maximum.reduce  # the quickest way that we found to make NumPy read every byte
    return timed((highest(batch, None) for _ in range(_PASSES) for batch in epoch()), size).rate * 2e6 / 2**30


def compare(folder: Path, rounds: int) -> Results:
    shards, total = shards_in(folder), token_bytes(folder)
    size = _PASSES * total
    warm(shards)

    def shuffled(backend: str, **options: Any) -> float:
        with loader_for(folder, backend, output="tokens", repeat=True, **options) as loader:
            return timed(loader, size).rate

    def views() -> float:
        with loader_for(folder, "mmap", shuffle=False, output="tokens", dtype="stored", copy=False) as loader:
            return _gib_per_second(lambda: loader, size)

    sides: dict[str, Callable[[], float]] = {
        "gather": lambda: timed(loops.numpy_gather(shards), size).rate,
        "mmap": lambda: shuffled("mmap"),
        "views": views,
        "memmap": lambda: _gib_per_second(lambda: loops.memmap_views(shards), size),
    }
    if not (problem := uring_problem()):
        sides["uring"] = lambda: shuffled("uring")
        sides["one reader"] = lambda: shuffled("uring", dtype="stored", readers=1)
        sides["two readers"] = lambda: shuffled("uring", dtype="stored", readers=2)
    rates = medians(sides, rounds)
    rows = {
        f"{backend}_vs_gather": Comparison(
            f"warm, full shuffle, {backend}", UNIT, rates[backend], "NumPy gather", rates["gather"], target
        )
        for backend, target in (("mmap", 1), ("uring", 0.7))
        if backend in rates
    }
    if not problem:
        rows["two_readers"] = Comparison(
            "warm, stored width, two io_uring readers", UNIT, rates["two readers"], "one", rates["one reader"], 1.15
        )
    rows["views"] = Comparison("warm, copy=False", "GiB/s", rates["views"], "memmap loop", rates["memmap"], 0.9)
    return Results(rows, [f"No warm io_uring rows: {problem}."] if problem else [])
