"""Cold reads: our loader beside fio, which gives the limit of the disk, and beside loops written by hand."""

import functools
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ...engine.backend import uring_problem
from ...engine.machine import direct_alignment
from . import fio, loops
from .job import RING_BYTES, UNIT, Run, bytes_from_disk, drop_cache, loader_for, shards_in, timed, token_bytes
from .measure import Comparison, Results, in_turn, median_of

_RATES = (
    ("random_vs_fio", "cold, full shuffle, O_DIRECT", "random", "fio random", 0.9),
    ("random_vs_nanogpt", "cold, full shuffle, O_DIRECT", "random", "nanoGPT's loop", 10),
    ("random_vs_fadvise", "  the same, int64 tokens", "random tokens", "fadvise loop", 1),
    ("mmap_vs_nanogpt", "cold, full shuffle, mmap", "mmap", "nanoGPT's loop", 5),
    ("sequential_vs_fio", "cold, sequential, O_DIRECT", "sequential", "fio sequential", 0.85),
    ("sequential_stored_vs_fio", "  the same, at stored width", "stored", "fio sequential", 0.9),
)
_COSTS = (
    ("random_cpu", "cold, full shuffle, int64", "random tokens", "fadvise loop"),
    ("sequential_cpu", "cold, sequential, stored", "stored", "memmap loop"),
)


def compare(folder: Path, rounds: int) -> Results:
    shards, total = shards_in(folder), token_bytes(folder)
    random_bytes, cache_limit = min(10 * RING_BYTES, total // 2), total // 4

    def ours(backend: str, shuffle: bool, **options: Any) -> Run:
        with loader_for(folder, backend, shuffle=shuffle, direct=backend == "uring", **options) as loader:
            return timed(loader, random_bytes if shuffle else total, cache_limit if backend == "mmap" else None)

    def fadvise(ahead: int) -> Run:
        return timed(loops.fadvise(shards, ahead), random_bytes, cache_limit)

    def cold(side: Callable[[], Run]) -> Run:
        drop_cache(shards)
        return side()

    def by_fio(job: Callable[..., float], *arguments: int) -> Callable[[], Run]:
        return lambda: Run(job(shards, *arguments), cpu=float("nan"))

    sides: dict[str, Callable[[], Run]] = {
        "nanoGPT's loop": lambda: timed(loops.nanogpt(shards), random_bytes, cache_limit),
        "mmap": lambda: ours("mmap", True),
    }
    notes = [] if total >= 4 * 2**30 else ["The cold rows ran on less than 4 GiB, so the disk's own cache may show."]
    alignment = direct_alignment(str(shards[0]))
    if problem := uring_problem() or (alignment is None and f"{folder.parent} refuses O_DIRECT"):
        notes.append(f"No O_DIRECT rows: {problem}.")
    else:
        # A baseline that runs in two ways counts with the better figure.
        sides |= {f"fadvise loop {ahead}": functools.partial(fadvise, ahead) for ahead in (4, 8)}
        sides["memmap loop"] = lambda: timed(loops.memmap_copies(shards), total)
        sides["random tokens"] = lambda: ours("uring", True, output="tokens")
        sides["random"] = lambda: ours("uring", True)
        sides["sequential"] = lambda: ours("uring", False)
        sides["stored"] = lambda: ours("uring", False, output="tokens", dtype="stored")
        if shutil.which("fio") and alignment:
            sides |= {f"fio random {n}": by_fio(fio.random, random_bytes, alignment, n) for n in (1, 32)}
            sides |= {f"fio sequential {n}": by_fio(fio.sequential, total, n) for n in (8, 64)}
        else:
            notes.append("No fio rows: fio is not installed (apt-get install fio).")
    before = bytes_from_disk()
    runs = in_turn({name: functools.partial(cold, side) for name, side in sides.items()}, rounds)
    if bytes_from_disk() == before:
        notes.append(f"No read from a disk was counted, so {folder.parent} may be in memory, and nothing was cold.")

    rates, costs = median_of(runs, lambda run: run.rate), median_of(runs, lambda run: run.cpu)
    rows = {}
    for key, job, side, baseline, target in _RATES:
        candidates = [rate for other, rate in rates.items() if other.startswith(baseline)]
        if side in rates and candidates:
            rows[key] = Comparison(job, UNIT, rates[side], baseline, max(candidates), target)
    for key, job, side, baseline in _COSTS:
        if side in costs:
            least = min(cost for other, cost in costs.items() if other.startswith(baseline))
            rows[key] = Comparison(job, "CPU s/GiB", costs[side], baseline, least, 0.5, at_most=True)
    return Results(rows, notes)
