"""What a training loop on the CPU sees: the cost of torch's tensors, and the wait between steps."""

import ctypes
import functools
import importlib.util
import time
from pathlib import Path

from ...engine.backend import uring_problem
from .job import BATCH_BYTES, RING_BYTES, UNIT, drop_cache, loader_for, shards_in, timed, token_bytes, warm
from .measure import Comparison, Results, medians

_STEP_MICROSECONDS = 5000


def _percent_waiting(folder: Path, backend: str, steps: int) -> float:
    hold_the_gil = ctypes.PyDLL(None).usleep  # unlike a loop in Python, this never lets another thread in
    drop_cache(shards_in(folder))
    with loader_for(folder, backend, direct=backend == "uring") as loader:
        batches, waited, started = iter(loader), 0.0, time.perf_counter()
        for _ in range(steps):
            asked = time.perf_counter()
            batch = next(batches)
            waited += time.perf_counter() - asked
            hold_the_gil(_STEP_MICROSECONDS)
            del batch  # as a step frees it, and not the next call
        return 100 * waited / (time.perf_counter() - started)


def _warm_rate(folder: Path, framework: str) -> float:
    with loader_for(folder, "mmap", framework=framework) as loader:
        return timed(loader, 20 * RING_BYTES).rate


def compare(folder: Path, rounds: int) -> Results:
    backend = "mmap" if uring_problem() else "uring"
    steps = min(10 * RING_BYTES, token_bytes(folder) // 4) // BATCH_BYTES
    waiting = medians({"ours": lambda: _percent_waiting(folder, backend, steps)}, rounds)["ours"]
    rows = {"wait": Comparison("cold, 5 ms steps hold the GIL", "% waiting", waiting, "the limit", 2, 1, at_most=True)}
    if importlib.util.find_spec("torch") is None:
        return Results(rows, ["No torch row: torch is not installed."])
    warm(shards_in(folder))
    sides = {name: functools.partial(_warm_rate, folder, name) for name in ("numpy", "torch")}
    rates = medians(sides, rounds)
    rows["torch_vs_numpy"] = Comparison("warm, torch on the CPU", UNIT, rates["torch"], "NumPy", rates["numpy"], 0.8)
    return Results(rows, [])
