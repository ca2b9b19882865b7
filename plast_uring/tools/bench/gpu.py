"""The way to the GPU: what a batch costs the caller, how much of the link is used, and what a step loses.

Each measurement runs for a fixed time and not for a number of steps, so the group ends within two minutes.
"""

import contextlib
import functools
import itertools
import os
import time
from collections.abc import Callable, Generator, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from ...config import Config
from ...deliver import cuda, find_target
from ...engine import Ring
from ...errors import DependencyError, DeviceError
from ...loader import Loader
from .job import BATCH_BYTES, BATCH_SIZE, RING_BYTES, SEQ_LEN, UNIT, shards_in, warm
from .measure import Comparison, Results, medians

MAX_BYTES = 2**30
_RUN_SECONDS = 0.5
_STEP_SECONDS = 0.005
_MATRIX_SIDE = 2048
_COPIES = 10
_LARGE_BATCH = 512
_READERS = 8
_WITH_BOUNDARIES = ["inputs", "targets", "position_ids", "cu_seqlens"]
_CALLER_LIMITS_US = {"torch": 50, "cupy": 50, "jax": 200}
_Batches = Generator[Any, None, None]


class _Windows:
    """The usual map-style dataset over a memmap."""

    def __init__(self, shard: Path) -> None:
        self._tokens = np.memmap(shard, np.uint16, "r")

    def __len__(self) -> int:
        return (len(self._tokens) - 1) // SEQ_LEN

    def __getitem__(self, i: int) -> tuple[Any, Any]:
        window = self._tokens[i * SEQ_LEN : (i + 1) * SEQ_LEN + 1].astype(np.int64)
        return window[:-1], window[1:]


def _torch_batches(folder: Path, workers: int) -> _Batches:
    from torch.utils.data import ConcatDataset, DataLoader

    dataset = ConcatDataset([_Windows(shard) for shard in shards_in(folder)])
    context = "fork" if workers else None  # any other would pickle the memmaps whole
    loader = DataLoader(
        dataset, BATCH_SIZE, shuffle=True, num_workers=workers, pin_memory=True, multiprocessing_context=context
    )
    for pair in itertools.chain.from_iterable(itertools.repeat(loader)):
        yield [tensor.cuda(non_blocking=True) for tensor in pair]


def _our_batches(
    folder: Path, framework: str = "torch", batch_size: int = BATCH_SIZE, readers: int | str = "auto", **options: Any
) -> _Batches:
    config = Config(backend="auto", direct=False, advice="auto", ring_size=RING_BYTES, queue_depth=256, readers=readers)
    options |= {"seq_len": SEQ_LEN, "batch_size": batch_size, "rank": 0, "world_size": 1, "repeat": True}
    with Loader(folder, framework=framework, device="cuda", config=config, **options) as loader:
        yield from loader


def _seconds_per_step(batches: Iterable[Any], step: Callable[[Any], object] = id) -> float:
    """Until the GPU has finished the last step. A fifth as long is run first, for the start of workers and readers."""
    synchronize, batches = cuda.load_cupy().cuda.runtime.deviceSynchronize, iter(batches)
    step(next(batches))
    for seconds in (_RUN_SECONDS / 5, _RUN_SECONDS):
        synchronize()
        steps, started = 0, time.perf_counter()
        while not steps or time.perf_counter() - started < seconds:
            step(next(batches))
            steps += 1
    synchronize()
    return (time.perf_counter() - started) / steps


def _rate(batches: _Batches, batch_size: int = BATCH_SIZE) -> float:
    with contextlib.closing(batches):
        return batch_size * SEQ_LEN / _seconds_per_step(batches) / 1e6


def _caller(folder: Path, framework: str, rounds: int) -> Comparison:
    """The caller does nothing else, so this includes any wait for the readers."""

    def microseconds() -> float:
        return BATCH_SIZE * SEQ_LEN / _rate(_our_batches(folder, framework, output=_WITH_BOUNDARIES))

    ours, limit = medians({"ours": microseconds}, rounds)["ours"], _CALLER_LIMITS_US[framework]
    return Comparison(f"GPU, a batch in {framework}", "us", ours, "the limit", limit, 1, at_most=True)


def _pairs(folder: Path, rounds: int) -> Comparison:
    counts = [count for count in (0, 2, 4, 8, 16) if count <= len(os.sched_getaffinity(0))]
    workers = max(counts, key=lambda count: _rate(_torch_batches(folder, count)))
    sides = {"ours": lambda: _rate(_our_batches(folder)), "torch": lambda: _rate(_torch_batches(folder, workers))}
    rates = medians(sides, rounds)
    return Comparison("GPU, warm pairs", UNIT, rates["ours"], f"DataLoader, {workers} workers", rates["torch"], 5)


def _link_bytes_per_second() -> float:
    """Large copies from pinned memory."""
    cupy = cuda.load_cupy()
    runtime, stream = cupy.cuda.runtime, cupy.cuda.Stream(non_blocking=True)
    source, target = runtime.hostAlloc(RING_BYTES, 0), runtime.malloc(RING_BYTES)
    for copies in (1, _COPIES):  # the first only warms up
        started = time.perf_counter()
        for _ in range(copies):
            runtime.memcpyAsync(target, source, RING_BYTES, runtime.memcpyHostToDevice, stream.ptr)
        stream.synchronize()
    seconds = time.perf_counter() - started
    runtime.free(target)
    runtime.freeHost(source)
    return _COPIES * RING_BYTES / seconds


def _large_batches(folder: Path, rounds: int) -> Comparison:
    sides = {
        "ours": lambda: _rate(_our_batches(folder, "torch", _LARGE_BATCH, _READERS), _LARGE_BATCH),
        "link": lambda: _link_bytes_per_second() / 2 / 1e6,
    }
    rates = medians(sides, rounds)
    return Comparison(
        f"GPU, {_LARGE_BATCH} rows, {_READERS} readers", UNIT, rates["ours"], "the link", rates["link"], 0.25
    )


def _copy_stage(gpu: int, rounds: int) -> Comparison:
    uploader = cuda.Uploader(gpu)
    _, slots = Ring(RING_BYTES, BATCH_BYTES, uploader.pin).slots(RING_BYTES)
    uploader.adopt(slots)

    def ours() -> float:
        started = time.perf_counter()
        for slot in slots * _COPIES:
            uploader.reclaim(slot)
            uploader.send(slot, len(slot))
        uploader.reclaim(slots[-1])
        return _COPIES * sum(map(len, slots)) / (time.perf_counter() - started) / 2**30

    rates = medians({"ours": ours, "link": lambda: _link_bytes_per_second() / 2**30}, rounds)
    uploader.close()
    return Comparison("GPU, ring to device", "GiB/s", rates["ours"], "the link", rates["link"], 0.8)


def _under_a_step(folder: Path, rounds: int) -> Comparison:
    import torch

    matrix = torch.rand(_MATRIX_SIDE, _MATRIX_SIDE).cuda()
    products = max(1, round(_STEP_SECONDS / _seconds_per_step(itertools.repeat(None), lambda _: matrix @ matrix)))

    def step(pair: Any) -> None:
        scaled = matrix * (pair[0] - pair[1]).sum()
        for _ in range(products):
            scaled @ matrix

    resident = list(itertools.islice(_our_batches(folder), 16))
    sides = {
        "ours": lambda: 1000 * _seconds_per_step(_our_batches(folder), step),
        "resident": lambda: 1000 * _seconds_per_step(itertools.cycle(resident), step),
    }
    times = medians(sides, rounds)
    return Comparison("GPU, a 5 ms step", "ms", times["ours"], "batches in place", times["resident"], 1.01, True)


def compare(shards: Callable[[], Path], rounds: int) -> Iterator[Results]:
    """Gives each row as it ends. The shards are written only if there is a GPU."""
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # the frameworks share the GPU
    jobs: dict[str, tuple[str, Callable[[Path, int], Comparison]]] = {  # each with the framework that it needs
        "gpu_torch": ("torch", lambda folder, rounds: _caller(folder, "torch", rounds)),
        "gpu_cupy": ("cupy", lambda folder, rounds: _caller(folder, "cupy", rounds)),
        "gpu_link": ("torch", _large_batches),
        "gpu_step": ("torch", _under_a_step),
        "gpu_copy": ("cupy", lambda _, rounds: _copy_stage(cuda.choose_gpu(None), rounds)),
        "gpu_pairs": ("torch", _pairs),
        "gpu_jax": ("jax", lambda folder, rounds: _caller(folder, "jax", rounds)),  # last: a fork after JAX may hang
    }

    @functools.cache
    def folder() -> Path:
        warm(shards_in(written := shards()))
        return written

    left_out: dict[str, list[str]] = {}
    for key, (framework, measure) in jobs.items():
        try:
            find_target(framework, "cuda")
        except (DependencyError, DeviceError) as error:
            left_out.setdefault(str(error), []).append(key)
        else:
            yield Results({key: measure(folder(), rounds)}, [])
    yield Results({}, [f"No {', '.join(keys)}: {reason}" for reason, keys in left_out.items()])
