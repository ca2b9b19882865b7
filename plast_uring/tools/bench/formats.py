"""A warm, full shuffle of other tools' shards: beside each tool's own loader, and beside our own format."""

import functools
import itertools
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ...config import Config
from ...dataset import open_dataset
from ...engine.backend import uring_problem
from ...loader import Loader
from . import foreign_files, peer_loaders
from .job import BATCH_SIZE, RING_BYTES, SEQ_LEN, UNIT, warm
from .measure import Comparison, Results, medians

MAX_BYTES = 512 * 2**20


def compare(folder: Path, texts: Sequence[str], size: int, rounds: int) -> Results:
    """One format at a time is on the disk beside ours."""
    foreign_files.write(folder / "ours", "native", texts, size)
    backend = "mmap" if uring_problem() else "uring"
    config = Config(
        backend=backend, direct=False, advice="auto", ring_size=RING_BYTES, queue_depth=256,
        cache_dir=folder / "cache", cache_size=4 * size,
    )  # fmt: skip
    steps = min(20 * RING_BYTES, 4 * size) // (2 * SEQ_LEN * BATCH_SIZE)

    def ours(name: str) -> float:
        dataset = open_dataset(folder / name, config=config)
        options: dict[str, Any] = {"shuffle": "full", "repeat": True, "rank": 0, "world_size": 1, "config": config}
        with Loader(dataset, seq_len=SEQ_LEN, batch_size=BATCH_SIZE, **options) as loader:
            return peer_loaders.rate(itertools.islice(loader, steps), None)

    rows, notes = {}, []
    for name in foreign_files.FORMATS:
        foreign_files.write(folder / name, name, texts, size, windows=name == "mds")
        warm([*(folder / name).iterdir(), *(folder / "ours").iterdir()])
        sides = {"foreign": functools.partial(ours, name), "native": functools.partial(ours, "ours")}
        for side in sides.values():
            side()  # scans, and decodes what must be
        if peer_loaders.is_installed(name):
            sides["peer"] = functools.partial(peer_loaders.rate_in_a_process, name, folder / name)
        elif name in peer_loaders.PACKAGES:
            notes.append(f"No row for the own loader of {name}: it or torch is not installed.")
        rates = medians(sides, rounds)
        job, rate = f"warm, full shuffle, {name}", rates.pop("foreign")
        rows[f"{name}_vs_ours"] = Comparison(job, UNIT, rate, "our format", rates.pop("native"), 0.7)
        if rates:
            rows[f"{name}_vs_own_loader"] = Comparison(job, UNIT, rate, "its own loader", rates["peer"], 5)
        shutil.rmtree(folder / name)
    return Results(rows, notes)
