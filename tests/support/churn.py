"""churn.py FOLDER ROUNDS LOADERS: opens and drops loaders, and prints what the process holds after each round."""

import collections
import contextlib
import ctypes
import gc
import json
import os
import random
import sys
import threading
import time
from pathlib import Path

import foreign
import numpy as np
from helpers import URING_PROBLEM, counting_documents, take, write_bare, write_documents

import plast_uring as pu


class Mallinfo(ctypes.Structure):
    _fields_ = [("numbers", ctypes.c_int * 10)]


def holdings():
    gc.collect()
    mallinfo = ctypes.CDLL(None).mallinfo
    mallinfo.restype = Mallinfo
    heap, maps = mallinfo(), [line.split() for line in Path("/proc/self/maps").read_text().splitlines()]
    return {
        "descriptors": len(os.listdir("/proc/self/fd")),
        "threads": len(os.listdir("/proc/self/task")),
        "mapped files": sum(inode != "0" for _, _, _, _, inode, *_ in maps),
        "mapped bytes": int(Path("/proc/self/statm").read_text().split()[0]) * os.sysconf("SC_PAGE_SIZE"),
        "heap bytes": heap.numbers[4] + heap.numbers[7],  # hblkhd and uordblks
    }


def at_rest(threads):
    """A loader that the collector ends from its own thread is not waited for, and the kernel lists a thread late."""
    deadline = time.monotonic() + 30
    while time.monotonic() < deadline and (holdings()["threads"] > threads or threading.active_count() > 1):
        time.sleep(0.01)
    return holdings()


def kinds(folder):
    """Data with a loader's options, each with how often it is taken."""
    tokens = np.arange(40_000, dtype="i4")
    bare = write_bare(folder / "bare", tokens, [100, 20_000])
    indexed = write_documents(folder / "indexed", counting_documents([5, 70, 30] * 100), [150])
    (folder / "decoded").mkdir()
    foreign.parquet(folder / "decoded", [np.split(part, 10) for part in np.split(tokens, 2)])
    return [
        (bare, {}, 16),
        (bare, {"shuffle": False, "copy": False, "dtype": "stored"}, 6),
        (write_bare(folder / "damaged", -tokens), {}, 3),
        (indexed, {"output": "transformers"}, 1),
        (indexed, {"packing": "best_fit"}, 1),
        (pu.Mixture({"a": bare, "b": indexed}, {"a": 1, "b": 1}), {}, 1),
        (pu.open_dataset(folder / "decoded"), {}, 1),
    ]


def use_one(rng, data, options, config):
    """After its first few batches a loader is in the middle of reading ahead."""
    loader = pu.Loader(data, seq_len=64, batch_size=2, config=config, **options)
    with contextlib.suppress(pu.PlastError):
        take(loader, rng.choice([0, 1, 1, 3]))
        if rng.random() < 0.1:
            loader.batch_at(1)
        if rng.random() < 0.1:
            loader.seek(9)
            take(loader, 1)
    ending = rng.choice(["close", "drop", "drop", "cycle"])
    if ending == "close":
        loader.close()
    elif ending == "cycle":  # the collector may then end it from any thread, its own too
        loader.itself = loader
    return loader.backend


def main(folder, rounds, loaders):
    rng, choices = random.Random(0), [kind[:2] for kind in kinds(folder) for _ in range(kind[2])]
    ways = [("mmap", False)] * 4 + ([] if URING_PROBLEM else [("uring", False)] * 4 + [("uring", True)])
    configs = [pu.Config(backend=backend, direct=direct, ring_size=1) for backend, direct in ways]
    for choice in choices:  # libraries are loaded, and start their own threads
        for config in configs:
            use_one(rng, *choice, config)
    held, backends = [at_rest(float("inf"))], collections.Counter()
    for _ in range(rounds):
        backends.update(use_one(rng, *rng.choice(choices), rng.choice(configs)) for _ in range(loaders))
        held.append(at_rest(held[0]["threads"]))
    print(json.dumps({"backends": backends} | {name: [one[name] for one in held] for name in held[0]}))


if __name__ == "__main__":
    main(Path(sys.argv[1]), *map(int, sys.argv[2:]))
