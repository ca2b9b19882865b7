"""Tokenize Python's own source, stream it back through each backend, check every token, and train on it."""

import argparse
import importlib
import itertools
import json
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..dataset import Dataset
from ..deliver import cuda
from ..engine.backend import uring_problem
from ..errors import DataError
from ..loader import Loader
from ..prepare import pretokenize
from ..tools.bench import data
from ..tools.bench.job import BATCH_SIZE, SEQ_LEN

_TEXT_CHARS = 32 * 2**20
_TIMED_STEPS = 5120  # ten times the ring
_TRAINING_STEPS = 20
_VOCABULARY = 257  # the bytes, and the end of a document


def configure(parser: argparse.ArgumentParser) -> None:
    """The demo takes no arguments."""


def run(args: argparse.Namespace) -> None:
    texts = data.sample_texts(None, _TEXT_CHARS)
    expected = np.concatenate([np.append(np.frombuffer(text.encode(), np.uint8), np.uint16(256)) for text in texts])
    problem, gpu_problem = uring_problem(), cuda.gpu_problem()
    ways = {backend: {"backend": backend} for backend in (["mmap"] if problem else ["uring", "mmap"])}
    if not gpu_problem:
        ways["gpu"] = {"backend": "mmap", "framework": "cupy"}
    with tempfile.TemporaryDirectory(prefix="plast-uring-demo-") as folder:
        print(f"Tokenizing {len(texts):,} files of Python's standard library", file=sys.stderr)
        data.write_corpus(Path(folder, "corpus.jsonl"), texts)
        started = time.perf_counter()
        dataset = pretokenize(Path(folder, "corpus.jsonl"), Path(folder, "tokens"), tokenizer="bytes", progress=False)
        rates = {"pretokenize": dataset.num_tokens / (time.perf_counter() - started)}
        orders = []
        for name, options in ways.items():
            orders.append(_check(dataset, expected, **options))
            rates[name] = _rate(dataset, **options)
        losses = _train(dataset, "numpy" if gpu_problem else "cupy")
    if not all(np.array_equal(orders[0], order) for order in orders):
        raise DataError("the backends gave different orders. This is a bug in plast_uring: please report it.")
    if args.json:
        problems = {"uring_problem": problem, "gpu_problem": gpu_problem}
        print(json.dumps({"tokens": len(expected), "tokens_per_second": rates, "loss": losses, **problems}))
        return
    print(f"{len(expected):,} tokens in {len(texts):,} documents; shuffled batches of {BATCH_SIZE} x {SEQ_LEN}")
    for name, rate in rates.items():
        remark = "with start-up" if name == "pretokenize" else "from the page cache; every token matches the text"
        print(f"  {name:<12}{rate / 1e6:8,.0f} M tokens/s  {remark}")
    print(f"  {problem}." if problem else "Both backends gave identical batches.")
    place = "the CPU (`plast-uring doctor` says what a GPU needs)" if gpu_problem else "the GPU"
    print(f"A bigram model's loss fell from {losses[0]:.2f} to {losses[-1]:.2f} in {len(losses)} steps on {place}.")
    print("`plast-uring bench` measures cold reads from your disk.")


def _loader(dataset: Dataset, **options: Any) -> Loader:
    return Loader(dataset, seq_len=SEQ_LEN, batch_size=BATCH_SIZE, rank=0, world_size=1, **options)


def _check(dataset: Dataset, expected: NDArray[Any], **options: Any) -> NDArray[np.int64]:
    """Read one epoch, compare it with the text's own bytes, and return its order."""
    windows = np.lib.stride_tricks.sliding_window_view(expected, SEQ_LEN + 1)[::SEQ_LEN]
    order = []
    right = True
    with _loader(dataset, output=["inputs", "targets", "sample_ids"], drop_last=False, **options) as loader:
        for fields in loader:
            batch = {name: field if isinstance(field, np.ndarray) else field.get() for name, field in fields.items()}
            ids = batch["sample_ids"][batch["sample_ids"] >= 0]
            right &= np.array_equal(batch["inputs"][: len(ids)], windows[ids, :-1])
            right &= np.array_equal(batch["targets"][: len(ids)], windows[ids, 1:])
            order.append(ids)
    if not right or not np.array_equal(np.sort(np.concatenate(order)), np.arange(len(windows))):
        raise DataError(f"a loader with {options} gave wrong tokens. This is a bug in plast_uring: please report it.")
    return np.concatenate(order)


def _rate(dataset: Dataset, **options: Any) -> float:
    with _loader(dataset, repeat=True, **options) as loader:
        started = time.perf_counter()
        steps = sum(1 for _ in itertools.islice(loader, _TIMED_STEPS))
        return steps * BATCH_SIZE * SEQ_LEN / (time.perf_counter() - started)


def _train(dataset: Dataset, framework: str) -> list[float]:
    """Predict each token from the one before it, by counting pairs. Returns each step's loss."""
    arrays, losses = importlib.import_module(framework), []
    counts = arrays.ones((_VOCABULARY, _VOCABULARY))
    with _loader(dataset, backend="mmap", repeat=True, framework=framework) as loader:
        for inputs, targets in itertools.islice(loader, _TRAINING_STEPS):
            pairs = arrays.ravel(inputs) * _VOCABULARY + arrays.ravel(targets)
            losses.append(-arrays.log((counts / counts.sum(1, keepdims=True)).ravel()[pairs]).mean())
            counts += arrays.bincount(pairs, minlength=counts.size).reshape(counts.shape)
    return list(map(float, losses))
