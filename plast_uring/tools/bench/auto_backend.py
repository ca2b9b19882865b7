"""`backend="auto"` beside the better of the two backends, on cached data and on cold data."""

import functools
from pathlib import Path

from ...engine.backend import uring_problem
from .job import UNIT, bytes_from_disk, drop_cache, loader_for, shards_in, timed, token_bytes, warm
from .measure import Comparison, Results, medians

MAX_BYTES = 3 * 2**29
_WARM_PASSES = 2
_ORDERS = (("shuffled", "full shuffle", True), ("in_order", "stored order", False))


def compare(folder: Path, rounds: int) -> Results:
    if problem := uring_problem():
        return Results({}, [f"No rows for backend='auto': {problem}."])
    shards, total = shards_in(folder), token_bytes(folder)

    def rate(backend: str, shuffle: bool, cold: bool) -> float:
        size = _WARM_PASSES * total
        if cold:
            drop_cache(shards)
            size = total // 8 if shuffle else total  # a row also brings in parts of its neighbours
        with loader_for(folder, backend, shuffle=shuffle, output="tokens", dtype="stored", repeat=True) as loader:
            return timed(loader, size).rate

    rows, before = {}, bytes_from_disk()
    for state in ("warm", "cold"):
        if state == "warm":
            warm(shards)
        for key, order, shuffle in _ORDERS:
            sides = {
                name: functools.partial(rate, name, shuffle, state == "cold") for name in ("auto", "uring", "mmap")
            }
            rates = medians(sides, rounds)
            better = max("uring", "mmap", key=rates.__getitem__)
            job = f"{state}, {order}, auto"
            rows[f"auto_{state}_{key}"] = Comparison(job, UNIT, rates["auto"], better, rates[better], 0.9)
    if bytes_from_disk() == before:
        return Results(
            rows, [f"No read from a disk was counted, so auto's cold rows in {folder.parent} were not cold."]
        )
    return Results(rows, [])
