"""The job that the loading benchmarks share, and how it is timed."""

import itertools
import os
import resource
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from ...config import Config
from ...formats.native.manifest import CHECKSUMS
from ...loader import Loader

SEQ_LEN = 2048
BATCH_SIZE = 32
SAMPLE_BYTES = 2 * SEQ_LEN
BATCH_BYTES = BATCH_SIZE * SAMPLE_BYTES
RING_BYTES = 64 * 2**20
UNIT = "M tokens/s"


class Run(NamedTuple):
    rate: float  # M tokens/s
    cpu: float  # seconds of all threads for each GiB of stored tokens


def loader_for(
    folder: Path,
    backend: str,
    *,
    shuffle: bool | str = True,
    verify: bool | str = "auto",
    direct: bool | str = False,
    readers: int | str = "auto",
    **options: Any,
) -> Loader:
    """The usual job. Every setting is given, so that the environment cannot change what is measured."""
    sizes: Any = {"ring_size": RING_BYTES, "queue_depth": 256, "readers": readers}
    config = Config(backend=backend, direct=direct, verify=verify, advice="auto", **sizes)
    return Loader(
        folder, seq_len=SEQ_LEN, batch_size=BATCH_SIZE, shuffle=shuffle, rank=0, world_size=1, config=config, **options
    )


def shards_in(folder: Path) -> list[Path]:
    return sorted(folder.glob("*.bin"))


def files_in(folder: Path) -> list[Path]:
    return [path for path in folder.iterdir() if path.is_file()]


def token_bytes(folder: Path) -> int:
    return sum(shard.stat().st_size for shard in shards_in(folder))


def _with_checksums(files: Iterable[Path]) -> list[Path]:
    """A shard is only as cold, or as warm, as its sidecar."""
    both = dict.fromkeys(own for path in files for own in (path, path.with_suffix(CHECKSUMS)))
    return [path for path in both if path.exists()]


def drop_cache(files: Iterable[Path]) -> None:
    for path in _with_checksums(files):
        with open(path, "rb") as file:
            os.fdatasync(file.fileno())  # unwritten pages cannot be dropped
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def warm(files: list[Path]) -> None:
    """All in the same way, since the size of the page cache's folios depends on how they came in."""
    drop_cache(files)
    for path in _with_checksums(files):
        with open(path, "rb") as file:
            while file.read(2**20):
                pass


def bytes_from_disk() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_inblock * 512


def timed(batches: Iterable[Any], size: int, cache_limit: int | None = None) -> Run:
    """Take `size` bytes of samples, or stop once `cache_limit` bytes have entered the page cache."""
    before, count = bytes_from_disk(), 0
    started, cpu_started = time.perf_counter(), time.process_time()
    for _ in itertools.islice(batches, max(1, size // BATCH_BYTES)):
        count += 1
        if cache_limit is not None and bytes_from_disk() - before >= cache_limit:
            break
    seconds, cpu_seconds = time.perf_counter() - started, time.process_time() - cpu_started
    return Run(count * BATCH_SIZE * SEQ_LEN / seconds / 1e6, cpu_seconds / (count * BATCH_BYTES / 2**30))
