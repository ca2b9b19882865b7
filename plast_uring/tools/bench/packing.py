"""A warm, full shuffle with boundaries, with best fit and with a mixture: beside plain pairs, and beside peers."""

import functools
import itertools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ...config import Config
from ...dataset import Mixture, open_dataset
from ...engine.backend import uring_problem
from ...loader import Loader
from . import data, peer_loaders
from .job import BATCH_SIZE, RING_BYTES, SEQ_LEN, UNIT, warm
from .measure import Comparison, Results, medians

MAX_BYTES = 2**30
_SOURCES = 10
_CHARS_PER_TOKEN = 4
_WITH_POSITIONS = ("grain-positions", "datatrove-positions", "megatron-positions")
_BOUNDARIES = ["input_ids", "position_ids", "cu_seqlens"]


def write_documents(folder: Path, texts: Sequence[str], size: int) -> None:
    """Documents as long as the texts would be in subword tokens, each with an EOS."""
    count = size // 2 // _SOURCES
    tokens = np.resize(np.frombuffer("".join(texts).encode(), np.uint8), count).astype(np.uint16)
    ends = np.cumsum(np.resize([len(text) // _CHARS_PER_TOKEN + 1 for text in texts], count // 8))
    ends = np.append(ends[ends < count], count)
    tokens[ends - 1] = peer_loaders.EOS
    data.write_documents(folder, tokens, np.diff(ends, prepend=0), _SOURCES)
    warm(list(folder.iterdir()))


def compare(scratch: Path, texts: Sequence[str], size: int, rounds: int) -> Results:
    folder = scratch / "documents"
    write_documents(folder, texts, size)
    backend = "mmap" if uring_problem() else "uring"
    config = Config(
        backend=backend, direct=False, advice="auto", ring_size=RING_BYTES, queue_depth=256, cache_dir=scratch / "cache"
    )
    whole = open_dataset(folder)
    parts = {str(number): part for number, part in enumerate(whole.split(*[1] * _SOURCES))}
    steps = min(20 * RING_BYTES, 4 * size) // (2 * SEQ_LEN * BATCH_SIZE)

    def ours(source: Any = whole, **options: Any) -> float:
        options |= {"shuffle": "full", "repeat": True, "rank": 0, "world_size": 1, "config": config}
        with Loader(source, seq_len=SEQ_LEN, batch_size=BATCH_SIZE, **options) as loader:
            return peer_loaders.rate(itertools.islice(loader, steps), None)

    sides: dict[str, Callable[[], float]] = {
        "pairs": ours,
        "boundaries": lambda: ours(output=_BOUNDARIES),
        "best fit": lambda: ours(output=["input_ids", "position_ids", "segment_ids"], packing="best_fit"),
        "mixture": lambda: ours(Mixture(parts, {name: 10 + int(name) for name in parts})),
    }
    notes = []
    for job in (*_WITH_POSITIONS, "grain-best-fit"):
        if peer_loaders.is_installed(job):
            sides[job] = functools.partial(peer_loaders.rate_in_a_process, job, folder)
        else:
            notes.append(f"No figure for {job}: that library or torch is not installed.")
    rates = medians(sides, rounds)

    rows = {}
    for key, job, side, baselines, target in (
        ("boundaries_vs_pairs", "warm, with boundaries", "boundaries", ["pairs"], 0.5),
        ("boundaries_vs_peers", "warm, with boundaries", "boundaries", _WITH_POSITIONS, 20),
        ("best_fit_vs_grain", "warm, best fit", "best fit", ["grain-best-fit"], 20),
        ("mixture_vs_one", f"warm, {_SOURCES} sources", "mixture", ["pairs"], 0.8),
    ):
        if best := max((name for name in baselines if name in rates), key=rates.__getitem__, default=None):
            rows[key] = Comparison(job, UNIT, rates[side], best, rates[best], target)
    return Results(rows, notes)
