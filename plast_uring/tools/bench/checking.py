"""What checksums cost: the loader as it is by default, beside the same with `verify=False`."""

import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ...engine.backend import uring_problem
from ...engine.machine import direct_alignment
from . import loops
from .job import RING_BYTES, UNIT, drop_cache, loader_for, shards_in, timed, token_bytes, warm
from .measure import Comparison, Results, medians

MAX_WARM_BYTES = 2**30
_WARM_JOBS = (("full", 0.75), ("block", 0.9))


def compare(large: Path, small: Path, rounds: int) -> Iterator[Results]:
    yield when_warm(small, rounds)
    yield when_cold(large, rounds)


def when_warm(folder: Path, rounds: int) -> Results:
    def rate(backend: str, shuffle: str, verify: bool) -> float:
        with loader_for(folder, backend, shuffle=shuffle, verify=verify, repeat=True) as loader:
            return timed(loader, token_bytes(folder)).rate

    warm(shards_in(folder))
    rows = {}
    for backend in ("mmap",) if uring_problem() else ("auto", "uring"):
        for shuffle, target in _WARM_JOBS:
            rates = medians(_both(rate, backend, shuffle), rounds)
            job = f"warm, {shuffle} shuffle, {backend}, checked"
            rows[f"checked_warm_{shuffle}_{backend}"] = _against_unchecked(job, rates, target)
    return Results(rows, [])


def when_cold(folder: Path, rounds: int) -> Results:
    shards, total = shards_in(folder), token_bytes(folder)
    if problem := uring_problem() or (direct_alignment(str(shards[0])) is None and f"{folder} refuses O_DIRECT"):
        return Results({}, [f"No cold rows for checksums: {problem}."])
    size = min(10 * RING_BYTES, total // 2)

    def rate(shuffle: str, verify: bool) -> float:
        drop_cache(shards)
        with loader_for(folder, "uring", shuffle=shuffle, verify=verify, direct=True) as loader:
            return timed(loader, size).rate

    def nanogpt() -> float:
        drop_cache(shards)
        return timed(loops.nanogpt(shards), size, total // 4).rate

    full, block = medians(_both(rate, "full") | {"nanoGPT": nanogpt}, rounds), medians(_both(rate, "block"), rounds)
    job = "cold, full shuffle, checked"
    rows = {
        "checked_cold_full": _against_unchecked(job, full, 0.6),
        "checked_cold_vs_nanogpt": Comparison(job, UNIT, full["checked"], "nanoGPT's loop", full["nanoGPT"], 10),
        "checked_cold_block": _against_unchecked("cold, block shuffle, checked", block, 0.9),
    }
    return Results(rows, [])


def _both(rate: Any, *arguments: str) -> dict[str, Any]:
    return {name: functools.partial(rate, *arguments, name == "checked") for name in ("checked", "unchecked")}


def _against_unchecked(job: str, rates: dict[str, float], target: float) -> Comparison:
    return Comparison(job, UNIT, rates["checked"], "unchecked", rates["unchecked"], target)
