"""Many loaders, one after another and side by side, and programs that end without closing theirs."""

import dataclasses
import json
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import foreign
import numpy as np
import oracle
import pytest
from effort import EFFORT, IN_FULL
from helpers import SUPPORT, URING_PROBLEM, run_quietly, take, write_bare

import plast_uring as pu


@pytest.mark.timeout(600 * EFFORT)
def test_thousands_of_loaders_leave_nothing_behind(tmp_path):
    """In a process of its own, where malloc counts every byte, Python's too."""
    rounds, loaders = (10 * EFFORT, 1000) if IN_FULL else (8, 200)
    command = [sys.executable, SUPPORT / "churn.py", tmp_path, str(rounds), str(loaders)]
    environment = os.environ | {"PYTHONMALLOC": "malloc", "MALLOC_ARENA_MAX": "1"}
    done = subprocess.run(command, capture_output=True, text=True, env=environment)
    print(done.stdout)
    assert (done.returncode, done.stderr) == (0, "")
    held = json.loads(done.stdout)
    assert set(held["backends"]) == {"mmap", "mmap" if URING_PROBLEM else "uring"}
    for name in ("descriptors", "threads", "mapped files"):
        assert held[name][-1] <= held[name][0], name
    # A table grows now and then, and the heap swings by some 30 kB. Only a leak grows over any four rounds.
    growth = {name: np.subtract(held[name][4:], held[name][:-4]).min() for name in held if "bytes" in name}
    assert growth["heap bytes"] < 64_000  # 80 for each loader, and at full size 16: half of the smallest allocation
    assert growth["mapped bytes"] / (4 * loaders) < 400  # a page for every tenth


EXIT = """
    import atexit, sys, threading
    atexit.register(lambda: at_the_very_end())  # after the loaders' own handler, which is registered later
    import plast_uring as pu

    def make():
        data, config = pu.open_dataset(sys.argv[1], dtype="i4"), pu.Config(direct=True, ring_size="1MiB")
        loader = pu.Loader(data, seq_len=50, batch_size=4, repeat=True, backend=sys.argv[2], config=config)
        next(iter(loader))
        return loader

    def start(work, daemon=False):
        (thread := threading.Thread(target=work, daemon=daemon)).start()
        return thread

    def at_the_very_end():
        for thread in daemons:
            thread.join()
        print(kept[0].state_dict()["position"])
        kept[0].close()

    kept, cycle, daemons = [make()], make(), []
    cycle.itself = cycle
    del cycle
    start(lambda: kept.append(make())).join()
    start(lambda: threading.main_thread().join() or next(iter(kept[0])))
"""


def exit_quietly(folder, way, code=""):
    if way == "uring" and URING_PROBLEM:
        pytest.skip(URING_PROBLEM)
    tokens = np.arange(400_000, dtype="i4")
    if way == "decoded":
        foreign.parquet(folder, [np.split(part, 10) for part in np.split(tokens, 8)])
    else:
        write_bare(folder, tokens)
    assert run_quietly(EXIT + code, folder, way.replace("decoded", "mmap"), env={"PYTHONDEVMODE": "1"}) == "8\n"


@pytest.mark.parametrize("way", ["uring", "mmap", "decoded"])
def test_exit_without_close_is_quiet(tmp_path, way):
    """With loaders in a cycle, left by a thread, and used by a thread that outlives the main one."""
    exit_quietly(tmp_path, way)


@pytest.mark.parametrize("way", ["uring", "decoded"])
def test_exit_quietly_ends_daemon_threads_that_take_batches(tmp_path, way):
    code = """
    def train(loader):
        reading.wait()
        for _ in loader:
            pass

    reading, shared = threading.Barrier(4), make()
    daemons += [start(lambda loader=loader: train(loader), daemon=True) for loader in (shared, shared, make())]
    reading.wait()
    """
    exit_quietly(tmp_path, way, code)


def test_loaders_work_side_by_side_and_move_between_threads(tmp_path, config):
    """They share a dataset and a cache of decoded blocks, and at each turn another thread takes over each."""
    tokens, workers = np.arange(60_000, dtype="i4"), 4
    (tmp_path / "decoded").mkdir()
    foreign.parquet(tmp_path / "decoded", [np.split(part, 10) for part in np.split(tokens, 3)])
    datasets = [write_bare(tmp_path / "bare", tokens, [7, 20_000]), pu.open_dataset(tmp_path / "decoded")]
    options = {"seq_len": 100, "batch_size": 4, "output": "tokens", "shuffle": "full", "repeat": True}
    config = dataclasses.replace(config, ring_size=1)
    loaders = [pu.Loader(datasets[seed % 2], seed=seed, config=config, **options) for seed in range(2 * workers)]
    seen, turn = [[] for _ in loaders], threading.Barrier(workers, timeout=60)

    def work(worker):
        for number in range(10):
            turn.wait()
            for seed in np.roll(np.arange(len(loaders)), number)[worker::workers]:
                seen[seed] += take(loaders[seed], 20)
                if number % 3 == 0:  # which starts a new reading thread
                    loaders[seed].load_state_dict(loaders[seed].state_dict())

    with ThreadPoolExecutor(workers) as pool:
        list(pool.map(work, range(workers)))
    for seed, batches in enumerate(seen):
        order = oracle.Order(600, repeat=True, drop_last=True, shuffle="full", seed=seed, block_samples=1, lanes=1)
        samples = [sample for _, sample in order.step(800)]
        assert np.array_equal(np.concatenate(batches), tokens.reshape(600, 100)[samples])
