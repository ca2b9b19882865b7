"""What it costs that a run can change: the warm rate, the time to jump, and what one rank of a mixture fetches."""

import itertools
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from ...config import Config
from ...dataset import Dataset, Mixture, open_dataset, source_of
from ...engine.backend import uring_problem
from ...loader import Loader
from . import packing, peer_loaders
from .job import BATCH_SIZE, RING_BYTES, SEQ_LEN, UNIT
from .measure import Comparison, Results, medians
from .proxy import Proxy
from .web_server import WebServer

MAX_BYTES = 2**30
ROWS = (
    "grown",
    "max_seq_len",
    "no_weights",
    "short_row",
    "order_2",
    "order_2_block",
    "split",
    "without",
    "seek",
    "resume",
    "one_of_32",
)
_WEIGHTS = {"web": 0.5, "code": 0.25, "books": 0.15, "math": 0.1}
_SHARDS = 10


def compare(folder: Path, texts: Sequence[str], size: int, rounds: int) -> Iterator[Results]:
    yield rates(folder, texts, size, rounds)
    yield jumps(folder, rounds)
    yield fetching(folder, size)


def rates(folder: Path, texts: Sequence[str], size: int, rounds: int) -> Results:
    packing.write_documents(folder / "documents", texts, size)
    backend = "mmap" if uring_problem() else "uring"
    config = Config(backend=backend, direct=False, ring_size=RING_BYTES, cache_dir=folder / "cache")
    whole = open_dataset(folder / "documents")
    parts = dict(zip(_WEIGHTS, whole.split(*[1] * len(_WEIGHTS)), strict=True))
    shared: Any = {"seq_len": SEQ_LEN, "batch_size": BATCH_SIZE, "rank": 0, "world_size": 1, "config": config}
    with Loader(Dataset(source_of(whole).first_shards(_SHARDS - 1)), **shared) as before_append:
        next(iter(before_append))

    def rate(data: Any = whole, state: Any = None, **options: Any) -> float:
        with Loader(data, **shared, **options) as loader:
            if state:
                loader.load_state_dict(state)
            return peer_loaders.rate(itertools.islice(loader, len(before_append) - 1), None)

    mixture = Mixture(parts, _WEIGHTS)
    train, clean = whole.split(99, 1, seed=0)[0], whole.without(range(0, whole.num_documents or 0, 100))
    sides = {
        "plain": rate,
        "split": lambda: rate(train),
        "without": lambda: rate(clean),
        "grown": lambda: rate(state=before_append.state_dict()),
        "max_seq_len": lambda: rate(max_seq_len=8 * SEQ_LEN),
        "no_weights": lambda: rate(Mixture(parts)),
        "short_row": lambda: rate(order=2, drop_last=False),
        "order 1": lambda: rate(mixture),
        "order_2": lambda: rate(mixture, order=2),
        "order 1, block": lambda: rate(mixture, shuffle="block"),
        "order_2_block": lambda: rate(mixture, shuffle="block", order=2),
    }
    found = medians(sides, rounds)
    jobs = (
        ("grown", "warm, after an append", "plain"),
        ("max_seq_len", "warm, with max_seq_len", "plain"),
        ("split", "warm, a seeded split", "plain"),
        ("without", "warm, without 1%", "plain"),
        ("no_weights", "warm, no weights", "plain"),
        ("short_row", "warm, with the short row", "plain"),
        ("order_2", "warm, order 2", "order 1"),
        ("order_2_block", "warm, order 2, block", "order 1, block"),
    )
    return Results({key: Comparison(job, UNIT, found[key], other, found[other], 0.9) for key, job, other in jobs}, [])


def jumps(folder: Path, rounds: int) -> Results:
    """In a block-shuffled mixture that has grown, been lengthened and changed its weights, up to the first batch."""
    sides: dict[str, Any] = {}
    for name, tokens in (("large", 10**12), ("small", 10**9)):
        sides |= {f"{job} {name}": side for job, side in _jumps_in(folder / name, tokens).items()}
    ms = medians(sides, 5 * rounds)
    rows = {
        job: Comparison(f"{job}, 1 T tokens", "ms", ms[f"{job} large"], "1 G tokens", ms[f"{job} small"], 1.5, True)
        for job in ("seek", "resume")
    }
    return Results(rows, ["The trillion tokens are holes in files, which no disk has to read."])


def _jumps_in(folder: Path, tokens: int) -> dict[str, Any]:
    _write_holes(folder, 2 * tokens)
    data = open_dataset(folder, format="raw", dtype="uint16")
    options: Any = {"batch_size": BATCH_SIZE, "shuffle": "block", "lanes": 1024, "order": 2, "backend": "mmap"}
    options |= {"rank": 0, "world_size": 32, "max_seq_len": 8 * SEQ_LEN, "config": Config(ring_size=2**20)}
    earlier = Mixture(dict.fromkeys(_WEIGHTS, Dataset(source_of(data).first_shards(_SHARDS - 1))), _WEIGHTS)
    with Loader(earlier, seq_len=SEQ_LEN // 2, **options) as first:
        first.seek(samples=(far := tokens // SEQ_LEN))
    state, today = first.state_dict(), Mixture(dict.fromkeys(_WEIGHTS, data), dict.fromkeys(_WEIGHTS, 1))

    def timed(is_seek: bool) -> float:
        with Loader(today, seq_len=SEQ_LEN, **options) as loader:
            started = time.perf_counter()
            loader.load_state_dict(state)
            if is_seek:
                started = time.perf_counter()
                loader.seek(samples=2 * far)
                loader.skip(far // 1024)
            next(iter(loader))
            return (time.perf_counter() - started) * 1e3

    return {"seek": lambda: timed(True), "resume": lambda: timed(False)}


def fetching(folder: Path, size: int) -> Results:
    """The rank uses `size` bytes, and all ranks together half of the data."""
    for name in _WEIGHTS:
        _write_holes(folder / "site" / name, 16 * size)
    config, batch_size = Config(cache_dir=folder / "fetched"), 8
    with WebServer(folder / "site") as server, Proxy(server.server_port) as proxy:
        urls = {name: [f"{proxy.url}/{name}/{number}.bin" for number in range(_SHARDS)] for name in _WEIGHTS}
        sources = {name: open_dataset(own, format="raw", dtype="uint16", config=config) for name, own in urls.items()}
        options: Any = {"seq_len": SEQ_LEN, "batch_size": batch_size, "rank": 5, "world_size": 32, "config": config}
        with Loader(Mixture(sources, _WEIGHTS), order=2, **options) as loader:
            for _ in itertools.islice(loader, size // (2 * SEQ_LEN * batch_size)):
                pass
        fetched = sum(request.bytes for request in proxy.take())
    row = Comparison("1 rank of 32, 4 sources", "MB", fetched / 1e6, "what it uses", size / 1e6, 1.5, True)
    return Results({"one_of_32": row}, [])


def _write_holes(folder: Path, size: int) -> None:
    folder.mkdir(parents=True)
    for number in range(_SHARDS):
        with open(folder / f"{number}.bin", "wb") as file:
            file.truncate(size // _SHARDS // 2 * 2)
