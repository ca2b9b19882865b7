"""One job for every loader that is installed, each on its own format: a full shuffle into int64, warm and cold."""

import functools
import shutil
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from ...engine.backend import uring_problem
from . import foreign_files, loops, peer_loaders
from .job import RING_BYTES, UNIT, drop_cache, files_in, loader_for, shards_in, timed, warm
from .measure import Comparison, Results, medians

WARM_BYTES = 2**30
COLD_BYTES = 4 * 2**30
OURS = {"uring": "plast_uring (io_uring)", "mmap": "plast_uring (mmap)"}
UNCHECKED = {backend: f"{name[:-1]}, verify=False)" for backend, name in OURS.items()}
_PEERS = {  # the name of each job's library, and the format that it reads
    "megatron": ("megatron-core", "native"),
    "datatrove": ("datatrove", "native"),
    "grain": ("grain", "native"),
    "litdata": ("litdata", "litdata"),
    "mds": ("mosaicml-streaming", "mds"),
    "datasets": ("datasets", "arrow"),
}


def _rates(folder: Path, texts: Sequence[str], size: int, rounds: int, jobs: list[str], state: str) -> dict[str, float]:
    cold = state == "cold"
    for name in {"native", *(_PEERS[job][1] for job in jobs)}:
        foreign_files.write(folder / name, name, texts, size, windows=name in ("mds", "arrow"))
    native, shards = folder / "native", shards_in(folder / "native")
    read_bytes, cache_limit = (min(10 * RING_BYTES, size // 2), size // 4) if cold else (2 * size, None)

    def ours(backend: str, verify: bool) -> float:
        (drop_cache if cold else warm)(files_in(native))
        with loader_for(native, backend, direct=cold, verify=verify, output="tokens", repeat=True) as loader:
            return timed(loader, read_bytes, cache_limit if backend == "mmap" else None).rate

    def by_hand(loop: Callable[[list[Path]], Iterator[Any]], share: float) -> float:
        (drop_cache if cold else warm)(files_in(native))
        return timed(loop(shards), int(share * read_bytes), cache_limit).rate

    sides: dict[str, Callable[[], float]] = {
        names[backend]: functools.partial(ours, backend, names is OURS)
        for backend in (["mmap"] if uring_problem() else OURS)
        for names in (OURS, UNCHECKED)
    }
    sides["NumPy gather"] = lambda: by_hand(loops.numpy_gather, 1)
    sides["fadvise loop"] = lambda: by_hand(loops.fadvise, 1 if cold else 0.5)
    sides["nanoGPT's loop"] = lambda: by_hand(loops.nanogpt, 0.1)
    for job in jobs:
        sides[_PEERS[job][0]] = functools.partial(peer_loaders.rate_in_a_process, job, folder / _PEERS[job][1], state)
    rates = medians(sides, rounds)
    shutil.rmtree(folder)
    return rates


def compare(folder: Path, texts: Sequence[str], size: int, rounds: int) -> Results:
    jobs = list(filter(peer_loaders.is_installed, _PEERS))
    notes = [f"No figure for {_PEERS[job][0]}: it or torch is not installed." for job in _PEERS if job not in jobs]
    cold_jobs = [job for job in jobs if job != "datasets"]  # opening its files reads them, and it keeps them mapped
    rates = {
        "warm": _rates(folder / "warm", texts, min(size, WARM_BYTES), rounds, jobs, "warm"),
        "cold": _rates(folder / "cold", texts, min(size, COLD_BYTES), rounds, cold_jobs, "cold"),
    }
    rows = {}
    for state, own_jobs, target in (("warm", jobs, 4), ("cold", cold_jobs, 1)):
        best = max((_PEERS[job][0] for job in own_jobs), key=rates[state].__getitem__, default=None)
        for backend, name in OURS.items():
            if best is not None and name in rates[state]:
                rows[f"{state}_{backend}"] = Comparison(
                    f"{state}, full shuffle, {backend}", UNIT, rates[state][name], best, rates[state][best], target
                )
    return Results(rows, notes, rates)
