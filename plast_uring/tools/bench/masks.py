"""Best fit on conversations with their loss masks, beside the same rows with the masks ignored."""

import functools
import itertools
from pathlib import Path

import numpy as np

from ...config import Config
from ...dataset import open_dataset
from ...loader import Loader
from . import data, peer_loaders
from .job import BATCH_SIZE, RING_BYTES, SEQ_LEN, UNIT, warm
from .measure import Comparison, Results, medians

MAX_BYTES = 2**29
_SHARDS = 8
_TURN_TOKENS = 185  # the mean. A conversation has two questions and two answers


def write_conversations(folder: Path, size: int) -> None:
    random = np.random.default_rng(0)
    turns = random.geometric(1 / _TURN_TOKENS, (max(1, size // 2 // _SHARDS // (4 * _TURN_TOKENS)), 4))
    turns = np.minimum(turns, SEQ_LEN // 4)
    mask = np.repeat(np.resize([False, True], turns.size), turns.ravel())
    data.write_documents(folder, random.integers(0, 256, len(mask), np.uint16), turns.sum(axis=1), _SHARDS, mask=mask)
    warm(list(folder.iterdir()))


def compare(scratch: Path, size: int, rounds: int) -> Results:
    write_conversations(folder := scratch / "conversations", size)
    config = Config(ring_size=RING_BYTES, cache_dir=scratch / "cache")
    steps = min(20 * RING_BYTES, 4 * size) // (2 * SEQ_LEN * BATCH_SIZE)

    def rate(output: str, mask: str | None) -> float:
        with Loader(
            open_dataset(folder, mask=mask),
            seq_len=SEQ_LEN,
            batch_size=BATCH_SIZE,
            output=output,
            packing="best_fit",
            repeat=True,
            rank=0,
            world_size=1,
            config=config,
        ) as loader:
            return peer_loaders.rate(itertools.islice(loader, steps), None)

    rows = {}
    for output in ("transformers", "pairs"):
        rates = medians({str(mask): functools.partial(rate, output, mask) for mask in ("auto", None)}, rounds)
        job = f"warm, {output}, loss masks"
        rows[f"masks_{output}"] = Comparison(job, UNIT, rates["auto"], "without masks", rates["None"], 0.8)
    return Results(rows, [])
