"""What must not grow with the dataset: the time to the first batch, and the loader's memory."""

import functools
import itertools
import multiprocessing
import os
import re
import resource
import shutil
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import xxhash

from ...engine.backend import uring_problem
from ...formats import native
from ...formats.native import manifest, megatron_index
from .job import BATCH_SIZE, RING_BYTES, SEQ_LEN, loader_for
from .measure import Comparison, Results, medians

T = TypeVar("T")
_MIB = 2**20
_MANY_SHARDS = 100_000
_QUICK_SHARDS = 2000  # still more than may be open
_QUICK_BELOW_BYTES = 2**30  # of the other rows' data
_SHARD_TOKENS = 10**7
_SHARD_DOCUMENTS = 100  # so that an index takes one block of the disk
_OPEN_FILES = 1024


def _first_batch_ms(folder: Path, backend: str, resume: bool) -> float:
    with loader_for(folder, backend) as loader:
        loader.seek(len(loader) * 9 // 10)
        state = loader.state_dict()
    started = time.perf_counter()
    with loader_for(folder, backend) as loader:
        if resume:
            loader.load_state_dict(state)
        next(iter(loader))
        return (time.perf_counter() - started) * 1000


def anonymous_bytes() -> int:
    return _status_bytes("RssAnon")


def _status_bytes(name: str) -> int:
    (kibibytes,) = re.findall(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(kibibytes) * 1024


def _in_new_process(function: Callable[..., T], *arguments: Any) -> T:
    """Its allocator has nothing to reuse."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def _memory_growth(folder: Path, backend: str) -> int:
    before = peak = anonymous_bytes()
    with loader_for(folder, backend, direct=True) as loader:
        for step, _ in enumerate(itertools.islice(loader, 10 * RING_BYTES // (2 * SEQ_LEN * BATCH_SIZE))):
            if step % 16 == 0:
                peak = max(peak, anonymous_bytes())
    return peak - before


def write_sparse(folder: Path, shards: int) -> None:
    """Our format, with holes for tokens. The shards' own checksums are not true: finding one would read 20 MB."""
    index = b"".join(megatron_index.encode(np.full(_SHARD_DOCUMENTS, _SHARD_TOKENS // _SHARD_DOCUMENTS), 2))
    folder.mkdir()
    entries, index_xxh3 = [], xxhash.xxh3_64_hexdigest(index)
    for number in range(shards):
        name = native.shard_name(number)
        with open(f"{folder}/{name}.bin", "wb", buffering=0) as tokens, open(f"{folder}/{name}.idx", "wb") as file:
            os.ftruncate(tokens.fileno(), 2 * _SHARD_TOKENS)
            file.write(index)
        entries.append(manifest.ShardEntry(name, _SHARD_TOKENS, _SHARD_DOCUMENTS, f"{number:016x}", index_xxh3))
    record = {"file": None, "vocabulary_sha256": None}
    (folder / manifest.NAME).write_bytes(manifest.Manifest("uint16", 256, None, 256, record, {}, 0, entries).encode())


def _start(folder: Path, backend: str, output: str, state: Any) -> tuple[float, float, float, Any]:
    """The seconds to the first batch; the MiB by which it grows the process, and its peak; and a later state."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(_OPEN_FILES, hard), hard))
    before, started = anonymous_bytes(), time.perf_counter()
    with loader_for(folder, backend, direct=True, output=output) as loader:
        if state is not None:
            loader.load_state_dict(state)
        next(iter(loader))
        seconds, growth = time.perf_counter() - started, anonymous_bytes() - before
        peak = _status_bytes("VmHWM")
        loader.seek(len(loader) * 9 // 10)
        return seconds, growth / _MIB, peak / _MIB, loader.state_dict()


def many_shards(folder: Path, shards: int, backend: str, rounds: int) -> dict[str, Comparison]:
    write_sparse(folder, shards)
    runs: dict[str, list[tuple[float, float, float, Any]]] = {"open": [], "resume": [], "fields": []}
    for _ in range(rounds):
        runs["open"].append(_in_new_process(_start, folder, backend, "pairs", None))
        runs["resume"].append(_in_new_process(_start, folder, backend, "pairs", runs["open"][0][3]))
        runs["fields"].append(_in_new_process(_start, folder, backend, "transformers", None))
    shutil.rmtree(folder)
    rows, label = {}, f"{shards:,} shards"
    for key, job in (("open", "first batch"), ("resume", "resume"), ("fields", "boundaries")):
        seconds = statistics.median(run[0] for run in runs[key])
        rows[f"many_{key}"] = Comparison(f"{label}, {job}", "s", seconds, "the limit", 2, 1, at_most=True)
    for key, column in (("growth", 1), ("peak", 2)):
        most = max(float(run[column]) for own in runs.values() for run in own)
        rows[f"many_{key}"] = Comparison(f"{label}, memory {key}", "MiB", most, "the limit", 300, 1, at_most=True)
    return rows


def compare(large: Path, small: Path, rounds: int) -> Results:
    """`large` has 100 times the tokens of `small`, in as many shards."""
    backends = ["mmap"] if uring_problem() else ["uring", "mmap"]
    rows = {}
    for key, job in (("open", "open, to the first batch"), ("resume", "resume, to the first batch")):
        sides = {
            name: functools.partial(_first_batch_ms, folder, backends[0], key == "resume")
            for name, folder in (("large", large), ("small", small))
        }
        times = medians(sides, 20 * rounds)
        rows[key] = Comparison(job, "ms", times["large"], "1/100 of the tokens", times["small"], 1, at_most=True)
    for backend in backends:
        growth = _in_new_process(_memory_growth, large, backend) / _MIB
        limit = RING_BYTES / _MIB + 64
        rows[f"memory_{backend}"] = Comparison(f"memory, {backend}", "MiB", growth, "ring + 64 MiB", limit, 1, True)
    is_quick = sum(path.stat().st_size for path in large.iterdir()) < _QUICK_BELOW_BYTES
    rows |= many_shards(large.with_name("many"), _QUICK_SHARDS if is_quick else _MANY_SHARDS, backends[0], rounds)
    return Results(rows, ["The many shards are sparse files, whose names and sizes the kernel has cached."])
