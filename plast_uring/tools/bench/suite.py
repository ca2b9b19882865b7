"""All comparisons, on data that is written into a temporary folder and removed afterwards."""

import functools
import shutil
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from ...errors import StorageError, trying_to
from . import (
    auto_backend,
    beyond_memory,
    cached,
    chat,
    checking,
    data,
    formats,
    frameworks,
    gpu,
    masks,
    packing,
    peers,
    reading,
    remote,
    runs,
    scaling,
    streaming_text,
    tokenizing,
)
from .measure import Results

MIN_DATA_BYTES = 32 * 2**20  # a hundredth of it must hold a batch
_MAX_UNIQUE_CHARS = 2**30


@dataclass(frozen=True)
class Settings:
    folder: str = "."
    corpus: str | None = None
    tokenizer: str = "openai-community/gpt2"
    data_bytes: int = 6 * 2**30  # ten rings of random samples then cache less than a quarter of it
    text_bytes: int = 2**30
    rounds: int = 5


QUICK = Settings(data_bytes=64 * 2**20, text_bytes=4 * 2**20, rounds=1)


class _Bench:
    """What a group measures with. `folder` is emptied after each group, and `large` is kept for the next."""

    def __init__(self, settings: Settings, scratch: Path) -> None:
        self.settings = settings
        self.rounds = settings.rounds
        self.folder = scratch / "own"
        self.large_folder = scratch / "large"
        self.texts = data.sample_texts(settings.corpus, min(settings.text_bytes, _MAX_UNIQUE_CHARS))
        self.few_texts = self.texts[:10_000]

    @functools.cached_property
    def large(self) -> Path:
        data.write_shards(self.large_folder, self.few_texts, self.settings.data_bytes)
        return self.large_folder

    def shards(self, size: int) -> Path:
        data.write_shards(self.folder / "shards", self.few_texts, size)
        return self.folder / "shards"


class _Group(NamedTuple):
    subject: str
    size: Callable[[Settings], int]  # of its data
    copies: float  # the room that it needs, in multiples of that
    compare: Callable[[_Bench, int], Results | Iterator[Results]]  # all its rows, or each as it ends


def _all(settings: Settings) -> int:
    return settings.data_bytes


def _text(settings: Settings) -> int:
    return settings.text_bytes


def _part(limit: int) -> Callable[[Settings], int]:
    return lambda settings: min(settings.data_bytes // 4, limit)


_ON_LARGE = {
    "reading": _Group("cold reads", _all, 1, lambda b, _: reading.compare(b.large, b.rounds)),
    "scaling": _Group(
        "opening, resuming and memory", _all, 1.1, lambda b, n: scaling.compare(b.large, b.shards(n // 100), b.rounds)
    ),
    "checksums": _Group(
        "the cost of checksums",
        _all,
        1.3,
        lambda b, n: checking.compare(b.large, b.shards(min(n // 4, checking.MAX_WARM_BYTES)), b.rounds),
    ),
    "beyond-memory": _Group("data beyond memory", _all, 1, lambda b, _: beyond_memory.compare(b.large)),
    "frameworks": _Group("torch and the wait", _all, 1, lambda b, _: frameworks.compare(b.large, b.rounds)),
}
_GROUPS = _ON_LARGE | {
    "gpu": _Group(
        "the way to the GPU", _part(gpu.MAX_BYTES), 1, lambda b, n: gpu.compare(lambda: b.shards(n), b.rounds)
    ),
    "warm": _Group("warm reads", _part(cached.MAX_BYTES), 1, lambda b, n: cached.compare(b.shards(n), b.rounds)),
    "auto": _Group(
        "the choice of backend",
        _part(auto_backend.MAX_BYTES),
        1,
        lambda b, n: auto_backend.compare(b.shards(n), b.rounds),
    ),
    "peers": _Group(
        "every loader that is installed",
        lambda settings: min(settings.data_bytes * 2 // 3, peers.COLD_BYTES),
        3.1,
        lambda b, n: peers.compare(b.folder, b.few_texts, n, b.rounds),
    ),
    "masks": _Group("loss masks", _part(masks.MAX_BYTES), 1.1, lambda b, n: masks.compare(b.folder, n, b.rounds)),
    "packing": _Group(
        "boundaries, packing and mixtures",
        _part(packing.MAX_BYTES),
        1,
        lambda b, n: packing.compare(b.folder, b.texts[:100_000], n, b.rounds),
    ),
    "runs": _Group(
        "runs that change", _part(runs.MAX_BYTES), 3, lambda b, n: runs.compare(b.folder, b.few_texts, n, b.rounds)
    ),
    "formats": _Group(
        "other tools' shards",
        _part(formats.MAX_BYTES),
        4,
        lambda b, n: formats.compare(b.folder, b.few_texts, n, b.rounds),
    ),
    "remote": _Group(
        "remote shards", _part(remote.MAX_BYTES), 3, lambda b, n: remote.compare(b.folder, b.few_texts, n, b.rounds)
    ),
    "pretokenize": _Group(
        "pretokenize", _text, 4, lambda b, n: tokenizing.compare(b.folder, b.texts, n, b.settings.tokenizer, b.rounds)
    ),
    "chat": _Group(
        "preparing conversations",
        lambda settings: min(settings.text_bytes, chat.MAX_BYTES),
        12,
        lambda b, n: chat.compare(b.folder, b.texts, n, b.settings.tokenizer, b.rounds),
    ),
    "text": _Group(
        "text on the fly",
        _text,
        1,
        lambda b, n: streaming_text.compare(b.folder, b.texts, n, b.settings.tokenizer, b.rounds),
    ),
}
GROUPS = tuple(_GROUPS)


def run(settings: Settings, names: tuple[str, ...], announce: Callable[[str], None]) -> Iterator[Results]:
    """The results in parts, as they are measured."""
    groups = {name: group for name, group in _GROUPS.items() if name in names}
    needed = max(group.size(settings) * group.copies for group in groups.values())
    with trying_to(f"write to {settings.folder}"):
        if shutil.disk_usage(settings.folder).free < needed:
            raise StorageError(
                f"the benchmark needs {needed / 2**30:.1f} GiB free in {settings.folder}. "
                "Pass another --dir, or --quick."
            )
        scratch = tempfile.TemporaryDirectory(prefix=".plast-uring-bench-", dir=settings.folder)
    with scratch as folder:
        bench = _Bench(settings, Path(folder).absolute())
        for name, group in groups.items():
            announce(f"Measuring {group.subject}")
            if name not in _ON_LARGE:
                shutil.rmtree(bench.large_folder, ignore_errors=True)
            bench.folder.mkdir()
            parts = group.compare(bench, group.size(settings))
            yield from [parts] if isinstance(parts, Results) else parts
            shutil.rmtree(bench.folder)
