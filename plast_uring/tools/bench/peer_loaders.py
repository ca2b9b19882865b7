"""Other libraries' loaders, shuffled, giving int64 batches. A format's own gives one token more than a row.

As a program it takes a job, a folder and "warm" or "cold", and prints the best rate: with a worker for each core, with
none, or from a cold disk with four for each core.
"""

import functools
import importlib
import itertools
import os
import subprocess
import sys
import time
import types
from collections.abc import Callable, Iterable
from importlib import util
from pathlib import Path
from typing import Any

import numpy as np

from ...errors import WorkerError
from .job import BATCH_SIZE, SEQ_LEN, drop_cache, files_in, shards_in, warm
from .loops import mapped

Open = Callable[[int], Any]  # from a number of worker processes to a DataLoader
EOS = 256
_SECONDS = 1.0
PACKAGES = {
    "megatron": "megatron",
    "datatrove": "datatrove",
    "litdata": "litdata",
    "mds": "streaming",
    "grain": "grain",
    "datasets": "datasets",
}


def is_installed(job: str) -> bool:
    package = PACKAGES.get(job.partition("-")[0])
    return package is not None and all(util.find_spec(name) for name in (package, "torch"))


def rate_in_a_process(job: str, folder: Path, state: str = "warm") -> float:
    """Some loaders leave threads running."""
    done = subprocess.run([sys.executable, "-m", __name__, job, folder, state], capture_output=True, text=True)
    if done.returncode:
        raise WorkerError(f"the peer's job {job} failed: {done.stderr[-1000:]}")
    return float(done.stdout.split()[-1])


def rate(batches: Iterable[Any], seconds: float | None) -> float:
    """M tokens/s from the first batch on, so that no side pays for its start-up."""
    remaining = iter(batches)
    next(remaining)
    started, count = time.perf_counter(), 0
    for _ in remaining:
        count += 1
        if seconds is not None and time.perf_counter() - started > seconds:
            break
    return count * BATCH_SIZE * SEQ_LEN / (time.perf_counter() - started) / 1e6


def _batches(dataset: Any, workers: int, **options: Any) -> Any:
    from torch.utils.data import DataLoader

    return DataLoader(dataset, BATCH_SIZE, num_workers=workers, **options)


def _stack(rows: list[Any]) -> Any:
    import torch

    return torch.from_numpy(np.stack(rows, dtype=np.int64))


def _megatron(folder: Path, positions: bool = False) -> Open:
    """`GPTDataset` with every mask off. Only the inputs are collated, and the targets or the positions."""
    import torch

    gpt, indexed, utils = (
        importlib.import_module(f"megatron.core.datasets.{name}")
        for name in ("gpt_dataset", "indexed_dataset", "utils")
    )
    tokenizer = types.SimpleNamespace(vocab_size=257, eod=EOS, unique_identifiers={})
    off = dict.fromkeys(("reset_position_ids", "reset_attention_mask", "eod_mask_loss", "create_attention_mask"), False)
    off["reset_position_ids"] = positions
    config = gpt.GPTDatasetConfig(
        random_seed=0, sequence_length=SEQ_LEN, tokenizer=tokenizer, path_to_cache=str(folder / ".order"), **off
    )
    parts = []
    for prefix in (str(path.with_suffix("")) for path in sorted(folder.glob("*.idx"))):
        shard = indexed.IndexedDataset(prefix)
        parts.append(
            gpt.GPTDataset(shard, prefix, np.arange(len(shard), dtype=np.int32), None, utils.Split.train, config)
        )

    def collate(rows: list[Any]) -> Any:
        return [
            torch.stack([row[field] for row in rows]) for field in ("tokens", "position_ids" if positions else "labels")
        ]

    return functools.partial(_batches, torch.utils.data.ConcatDataset(parts), shuffle=True, collate_fn=collate)


def _datatrove(folder: Path) -> Open:
    pattern = "*.bin" if shards_in(folder) else "*.ds"
    dataset = importlib.import_module("datatrove.utils.dataset").DatatroveFolderDataset(str(folder), SEQ_LEN, pattern)
    return functools.partial(_batches, dataset, shuffle=True)


def _datatrove_positions(folder: Path) -> Open:
    """From the EOS: with its index, each step back in a file would read that again from the start."""
    kind = importlib.import_module("datatrove.utils.dataset").DatatroveFolderDataset
    dataset = kind(str(folder), SEQ_LEN, "*.bin", return_positions=True, positions_from_eos_token_id=EOS)
    return functools.partial(_batches, dataset, shuffle=True)


class _Pieces:
    """The documents of a dataset as grain takes them, from memmaps, and cut to a row where they are longer."""

    def __init__(self, folder: Path) -> None:
        self._paths, self._pieces = sorted(folder.glob("*.bin")), []
        self._maps: list[Any] = []
        for number, path in enumerate(self._paths):
            ends = (np.flatnonzero(np.fromfile(path, np.uint16) == EOS) + 1).tolist()
            for start, end in itertools.pairwise([0, *ends]):
                self._pieces += [(number, at, min(at + SEQ_LEN, end)) for at in range(start, end, SEQ_LEN)]

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_maps": []}

    def __len__(self) -> int:
        return len(self._pieces)

    def __getitem__(self, i: int) -> dict[str, Any]:
        self._maps = self._maps or [np.asarray(np.memmap(path, np.uint16, "r")) for path in self._paths]
        number, start, end = self._pieces[i]
        return {"tokens": self._maps[number][start:end].astype(np.int64)}


def _grain(folder: Path, best_fit: bool) -> Open:
    """Both packers give positions and segment ids. Threads for reading only slow it, so it has none."""
    grain = importlib.import_module("grain")
    pieces = grain.MapDataset.source(_Pieces(folder)).shuffle(0).to_iter_dataset(grain.ReadOptions(0, 0))
    if best_fit:
        rows = grain.experimental.BestFitPackIterDataset(
            pieces, length_struct={"tokens": SEQ_LEN}, num_packing_bins=128
        )
    else:
        rows = grain.experimental.ConcatThenSplitIterDataset(pieces, length_struct={"tokens": SEQ_LEN})
    return lambda workers: rows.batch(BATCH_SIZE).mp_prefetch(grain.MultiprocessingOptions(workers))


class _Windows:
    """The samples of equal shards as grain takes them, from memmaps."""

    def __init__(self, folder: Path) -> None:
        self._paths = shards_in(folder)
        self._each = len(mapped(self._paths[0], SEQ_LEN))
        self._maps: list[Any] = []

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_maps": []}

    def __len__(self) -> int:
        return self._each * len(self._paths)

    def __getitem__(self, i: int) -> Any:
        self._maps = self._maps or [mapped(path, SEQ_LEN) for path in self._paths]
        return self._maps[i // self._each][i % self._each]


def _grain_windows(folder: Path) -> Open:
    grain = importlib.import_module("grain")
    batches = grain.MapDataset.source(_Windows(folder)).shuffle(0).batch(BATCH_SIZE, drop_remainder=True)
    wide = batches.map(lambda batch: batch.astype(np.int64)).to_iter_dataset(grain.ReadOptions(0, 0))
    return lambda workers: wide.mp_prefetch(grain.MultiprocessingOptions(workers))


def _datasets(folder: Path) -> Open:
    """The fastest form that we found: a batch is one look-up, and stays in Arrow until it is widened."""
    import torch

    datasets = importlib.import_module("datasets")
    parts = [datasets.Dataset.from_file(str(path)) for path in sorted(folder.glob("*.arrow"))]
    rows = datasets.concatenate_datasets(parts).with_format("arrow")
    order = np.random.default_rng(0).permutation(len(rows) // BATCH_SIZE * BATCH_SIZE).reshape(-1, BATCH_SIZE).tolist()

    def widen(table: Any) -> Any:
        tokens = table.column(0).combine_chunks().flatten().to_numpy()
        return torch.from_numpy(tokens.reshape(BATCH_SIZE, -1).astype(np.int64))

    return lambda workers: torch.utils.data.DataLoader(rows, None, sampler=order, num_workers=workers, collate_fn=widen)


def _litdata(folder: Path) -> Open:
    litdata = importlib.import_module("litdata")

    def batches(workers: int) -> Any:
        dataset = litdata.StreamingDataset(str(folder), item_loader=litdata.TokensLoader(SEQ_LEN + 1), shuffle=True)
        return litdata.StreamingDataLoader(dataset, batch_size=BATCH_SIZE, num_workers=workers, collate_fn=_stack)

    return batches


def _mds(folder: Path) -> Open:
    # The package's own start-up imports torchvision and transformers, which its reader does not use.
    if (spec := util.find_spec("streaming")) and spec.origin:
        for name, below in (("streaming", ""), ("streaming.base", "base")):
            sys.modules[name] = types.ModuleType(name)
            sys.modules[name].__path__ = [os.path.join(os.path.dirname(spec.origin), below)]
    kind = importlib.import_module("streaming.base.dataset").StreamingDataset
    dataset = kind(local=str(folder), shuffle=True, batch_size=BATCH_SIZE)
    return functools.partial(_batches, dataset, collate_fn=lambda rows: _stack([row["tokens"] for row in rows]))


if __name__ == "__main__":
    os.environ.update(LITDATA_DISABLE_VERSION_CHECK="1", HF_HUB_DISABLE_TELEMETRY="1", AWS_EC2_METADATA_DISABLED="true")
    os.environ["OMP_NUM_THREADS"] = "1"  # as under torchrun: more threads only slow the stacking of a batch
    loaders: dict[str, Callable[[Path], Open]] = {
        "megatron": _megatron,
        "datatrove": _datatrove,
        "litdata": _litdata,
        "mds": _mds,
        "grain": _grain_windows,
        "datasets": _datasets,
        "megatron-positions": functools.partial(_megatron, positions=True),
        "datatrove-positions": _datatrove_positions,
        "grain-positions": functools.partial(_grain, best_fit=False),
        "grain-best-fit": functools.partial(_grain, best_fit=True),
    }
    with_workers = loaders[sys.argv[1]](Path(sys.argv[2]))
    rates, cores = [], len(os.sched_getaffinity(0))
    for workers in (4 * cores, cores, 0) if sys.argv[3] == "cold" else (cores, 0):
        loader = with_workers(workers)
        {"warm": warm, "cold": drop_cache}[sys.argv[3]](files_in(Path(sys.argv[2])))
        rates.append(rate(loader, _SECONDS))
    print(max(rates), flush=True)
    os._exit(0)  # Mosaic's threads would go on to the end of the epoch
