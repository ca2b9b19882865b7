"""Damage in mid-run, limits, and the life of the background thread."""

import dataclasses
import functools
import gc
import os
import pickle
import signal
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
from helpers import (
    id_loader,
    ids,
    pretokenize,
    raises,
    run_python,
    run_quietly,
    take,
    write_bare,
    write_documents,
    write_jsonl,
)

import plast_uring as pu
from plast_uring.deliver.host import HostBatches
from plast_uring.loader.chunks import ChunkReader
from plast_uring.loader.read_ahead import ReadAhead

PRELUDE = """
        import os, sys, resource, pathlib, numpy as np, plast_uring as pu
        from helpers import *
        folder = pathlib.Path(sys.argv[1])
"""


def environment(config):
    return {"PLAST_URING_BACKEND": config.backend, "PLAST_URING_DIRECT": str(config.direct)}


def small_ring_loader(dataset, config, **options):
    config = dataclasses.replace(config, ring_size=1)
    return pu.Loader(dataset, **{"seq_len": 100, "batch_size": 4, "output": "tokens", "config": config, **options})


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("size", [0, 200_000, 399_990])  # the last leaves only zeros in a page that is still there
@pytest.mark.pairwise
def test_a_file_that_shrinks_gives_an_error_and_no_wrong_batch(tmp_path, config, shuffle, size):
    tokens = np.arange(1, 100_001, dtype="u4")
    dataset = write_bare(tmp_path, tokens)
    expected = list(small_ring_loader(dataset, config, shuffle=shuffle))
    loader = small_ring_loader(dataset, config, shuffle=shuffle)
    loop = iter(loader)
    seen = [next(loop)]
    loader.state_dict()  # the first one samples the tokens
    os.truncate(tmp_path / "part_0.bin", size)
    with raises(OSError, "part_0.bin", "truncated"):
        for batch in loop:
            seen.append(batch)
    with raises(OSError, "part_0.bin"):  # and not the end of the epoch
        next(loop)
    tokens.tofile(tmp_path / "part_0.bin")
    resumed = small_ring_loader(pu.open_dataset(tmp_path, dtype="u4"), config, shuffle=shuffle)
    resumed.load_state_dict(loader.state_dict())
    assert np.array_equal(seen + list(resumed), expected)


@pytest.mark.parametrize(
    ("change", "builtin", "words"), [("remove", FileNotFoundError, "No such"), ("swap", OSError, "replaced")]
)
def test_a_shard_that_changes_before_its_first_read(tmp_path, config, change, builtin, words):
    dataset = write_bare(tmp_path, np.arange(2000, dtype="u2"), [1000])
    if change == "swap":
        np.zeros(1000, "u2").tofile(tmp_path / "new")
        os.utime(tmp_path / "new", (1, 1))
        os.replace(tmp_path / "new", tmp_path / "part_1.bin")
    else:
        os.remove(tmp_path / "part_1.bin")
    with raises(builtin, "part_1.bin", words):
        list(small_ring_loader(dataset, config))
    with raises(pu.PlastError, "part_1.bin", words):
        dataset.read(0, 2000)


@pytest.mark.parametrize("options", [{}, {"copy": False, "dtype": "stored"}])
@pytest.mark.parametrize("dtype", ["uint16", "uint32"])
@pytest.mark.pairwise
def test_an_id_above_the_highest_names_its_shard_and_offset(tmp_path, config, options, dtype):
    corpus = write_jsonl(tmp_path / "a.jsonl", ["x" * 3999] * 3)
    pretokenize(corpus, tmp_path / "out", shard_size=1, dtype=dtype)
    shard = np.memmap(tmp_path / "out/shard_00001.bin", dtype, "r+")
    shard[2345] = 257
    shard.flush()
    dataset = pu.open_dataset(tmp_path / "out", config=pu.Config(verify=False))
    words = ("shard_00001.bin", "id 257", "token 2345", f"byte {2345 * shard.itemsize}")
    loader = pu.Loader(dataset, seq_len=100, batch_size=4, shuffle=False, config=config, **options)
    assert len(take(loader, 15)) == 15
    for attempt in (lambda: take(loader, 1), lambda: loader.batch_at(15), lambda: dataset.document(1)):
        with raises(ValueError, *words):
            attempt()
    loader.seek(16)
    assert len(list(loader)) == 13


@pytest.mark.parametrize(
    ("stored", "value", "dtype"), [("u4", 2**31, "int32"), ("u2", 40_000, "int16"), ("i4", -1, None)]
)
def test_an_id_is_never_wrapped(tmp_path, stored, value, dtype):
    dataset = write_bare(tmp_path, np.array([1] * 45 + [value] + [1] * 54, stored))
    with raises(ValueError, f"id {value}", "token 45"):
        list(id_loader(dataset, batch_size=1, dtype=dtype))


def with_one_id(folder, value):
    """Documents of five tokens. Token 1234, which is `value`, lies in the middle of a chunk."""
    tokens = np.arange(1, 2001)
    tokens[1234] = value
    return write_documents(folder, tokens.reshape(-1, 5).tolist(), [100])


@pytest.mark.parametrize("ahead", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {"output": ["sample_ids"]},
        {"output": ["max_seqlen"]},
        {"output": ["inputs", "targets"], "shuffle": "full"},
        {"output": ["inputs", "targets"], "shuffle": "block", "block_samples": 5},
        {"output": ["labels", "cu_seqlens"], "max_segments": 8},
        {"output": ["labels"], "packing": "best_fit"},
        {"output": ["labels"], "packing": "pad", "batch_size": 7, "drop_last": False},
        {"output": ["inputs", "sample_ids"], "copy": False, "dtype": "stored", "rank": 0, "world_size": 2},
    ],
    ids=str,
)
def test_a_bad_id_stops_its_own_batch_however_that_is_made(tmp_path, monkeypatch, options, ahead):
    options, start = {"shuffle": False, **options}, HostBatches.__init__
    good, bad = with_one_id(tmp_path / "good", 60_000), with_one_id(tmp_path / "bad", 60_001)
    in_full = id_loader(good, **options | {"output": [*options["output"], "input_ids"]})
    step = [60_000 in batch["input_ids"] for batch in in_full].index(True)
    expected = take(id_loader(good, **options), step)

    def start_and_make_ahead(batches, *args):  # as for a slow consumer
        start(batches, *args)
        batches.make_ahead(99)

    if ahead:
        monkeypatch.setattr(HostBatches, "__init__", start_and_make_ahead)
    loader = id_loader(bad, **options)
    np.testing.assert_equal(take(loader, step), expected)
    for attempt in (lambda: take(loader, 1), lambda: take(loader, 1), lambda: loader.batch_at(step)):
        with raises(ValueError, "shard_00001.bin", "id 60001", "token 734"):
            attempt()


@pytest.mark.parametrize(("stored", "value"), [("i2", -1), ("i1", -128), ("i4", -2)])
def test_in_a_mixture_each_source_has_its_own_highest_id(tmp_path, stored, value):
    wide = write_bare(tmp_path / "wide", np.full(400, 2**32 - 1, "u4"))
    narrow = write_bare(tmp_path / "narrow", np.array([1] * 345 + [value] + [1] * 54, stored))
    mixture = pu.Mixture({"wide": wide, "narrow": narrow}, {"wide": 1, "narrow": 1})
    loader = id_loader(mixture, shuffle=False, output="tokens")
    assert np.unique(take(loader, 17)).tolist() == [1, 2**32 - 1]
    with raises(ValueError, "narrow/part_0.bin", f"id {value}", "token 345"):
        take(loader, 1)


@pytest.mark.parametrize("options", [{}, {"copy": False, "dtype": "stored"}])
def test_a_bad_id_that_is_only_a_target_is_found(tmp_path, options):
    dataset = write_bare(tmp_path, np.array([1] * 80 + [-1], "i4"))
    loader = id_loader(dataset, shuffle=False, output="pairs", **options)
    take(loader, 1)
    with raises(ValueError, "id -1", "token 80"):
        take(loader, 1)


def test_views_of_a_file_that_has_shrunk_are_refused(tmp_path):
    dataset = write_bare(tmp_path, np.arange(100_000, dtype="u4"))
    loader = id_loader(dataset, shuffle=False, output="tokens", copy=False, dtype="stored")
    os.truncate(tmp_path / "part_0.bin", 0)
    with raises(OSError, "part_0.bin"):
        take(loader, 1)


def test_a_dtype_too_narrow_for_the_tokenizer_is_refused_at_once(tmp_path):
    with raises(ValueError, "uint8", "256"):
        id_loader(pretokenize(write_jsonl(tmp_path / "a.jsonl", ["x" * 99]), tmp_path / "out"), dtype="uint8")


def test_a_bus_error_elsewhere_still_ends_the_process(tmp_path):
    code = """
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        take(id_loader(write_bare(folder, np.arange(9000, dtype="u2"))), 1)
        mine = np.memmap(folder / "part_0.bin", "u2", "r")
        os.truncate(folder / "part_0.bin", 0)
        mine.sum()
    """
    assert run_python(PRELUDE + code, tmp_path, forked=True).returncode == -signal.SIGBUS


def test_5000_shards_with_few_files_allowed(tmp_path, config):
    code = """
        data = write_bare(folder, np.arange(50_000, dtype="u2"), range(10, 50_000, 10))
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        for taken in (0, 230):  # the second time, the program has used up most of the allowance
            held = [open(os.devnull) for _ in range(taken)]
            with pu.Loader(data, seq_len=25, batch_size=50, output="tokens") as loader:
                assert np.array_equal(np.sort(list(loader), axis=None), np.arange(50_000))
    """
    run_quietly(PRELUDE + code, tmp_path, env=environment(config), forked=True)


def test_a_shard_past_4_gib_with_more_than_2_to_the_32_samples(tmp_path, config):
    count = 2**33 + 12_345
    with open(tmp_path / "sparse.bin", "wb") as file:
        file.truncate(2 * count)
    opened = functools.partial(pu.open_dataset, tmp_path, dtype="u2")
    options = dict(
        seq_len=1, batch_size=2, output=["inputs", "sample_ids"], config=dataclasses.replace(config, ring_size=1)
    )
    for shuffle in (False, "full", "block"):
        with pu.Loader(opened(), shuffle=shuffle, **options) as loader, open(tmp_path / "sparse.bin", "r+b", 0) as file:
            step = len(loader) - 3
            samples = loader.batch_at(step)["sample_ids"]
            for value, sample in enumerate(samples, 1):
                os.pwrite(file.fileno(), bytes([value, 1]), 2 * int(sample))
        with pu.Loader(opened(), shuffle=shuffle, **options) as loader:
            loader.seek(step)
            batches = list(iter(loader))
        assert len(batches) == 3 and batches[0]["inputs"].tolist() == [[257], [258]]


@pytest.mark.parametrize("seq_len", [2, 2048])
def test_memory_is_the_ring_and_a_little(tmp_path, config, seq_len):
    code = """
        from plast_uring.tools.bench.scaling import anonymous_bytes
        with open(folder / "sparse.bin", "wb") as file:
            file.truncate(2**40)
        before = anonymous_bytes()
        loader = pu.Loader(pu.open_dataset(folder, dtype="u2"), seq_len=int(sys.argv[2]), batch_size=32)
        grown = [anonymous_bytes() - before for _ in itertools.islice(loader, 1500)]
        tables = int(pathlib.Path("/proc/self/status").read_text().split("VmPTE:")[1].split()[0]) * 1024
        assert max(grown) + tables < (64 + 64) * 2**20, (max(grown), tables)
    """
    run_quietly(PRELUDE + code, tmp_path, seq_len, env=environment(config), forked=True)


def test_a_forked_child_reads_on_its_own_and_the_parent_is_unharmed(tmp_path, config):
    code = """
        import gc, warnings
        warnings.simplefilter("ignore", DeprecationWarning)
        data = write_bare(folder, np.arange(2_000_000, dtype="u4"))
        make = lambda: pu.Loader(data, seq_len=500, batch_size=4, output="tokens", config=pu.Config(ring_size="1MiB"))
        expected, loader = list(make()), make()
        for step, action in enumerate(["read", "close", "drop", "exit"] * 3):
            assert np.array_equal(next(iter(loader)), expected[step])
            if (pid := os.fork()) == 0:
                if action == "read":
                    assert np.array_equal(list(loader), expected[step + 1:])
                elif action == "close":
                    loader.close()
                elif action == "drop":
                    del loader
                    gc.collect()
                sys.exit(0)
            assert os.waitpid(pid, 0)[1] == 0
        assert np.array_equal(list(loader), expected[12:])
    """
    run_quietly(PRELUDE + code, tmp_path, env=environment(config), forked=True)


def test_a_pickled_loader_goes_on_from_the_same_place(counting, config):
    loader = small_ring_loader(counting, config)
    take(loader, 3)
    assert np.array_equal(list(pickle.loads(pickle.dumps(loader))), list(loader))


def test_exit_in_mid_read_is_quiet_and_imports_stay_light(tmp_path, config):
    code = """
        loop = iter(pu.Loader(write_bare(folder, np.arange(2_000_000, dtype="u4")), seq_len=50, batch_size=4))
        next(loop)
        assert not {"torch", "jax", "cupy", "pyarrow", "tokenizers", "huggingface_hub"} & set(sys.modules)
    """
    run_quietly(PRELUDE + code, tmp_path, env=environment(config))


@pytest.mark.parametrize("ending", ["close", "drop"])
def test_loaders_leave_no_thread_file_or_mapping(counting, config, ending):
    def resources():
        gc.collect()
        with open("/proc/self/maps") as maps:
            mapped = [line for line in maps if "part_" in line or "io_uring" in line]
        return threading.active_count(), len(os.listdir("/proc/self/fd")), len(mapped)

    before, closed = resources(), []
    for steps in range(30):
        loader = small_ring_loader(counting, config)
        take(loader, steps % 4)
        loader.batch_at(1)
        if ending == "close":
            loader.close()
            closed.append(loader)
    del loader
    assert np.less_equal(resources(), before).all()  # what an earlier test started may have ended meanwhile


def test_a_loader_that_met_a_bad_id_is_freed_when_dropped(tmp_path):
    loader = id_loader(write_bare(tmp_path, np.full(100, -1, "i4")))
    with raises(ValueError, "id -1"):
        take(loader, 1)
    loader = weakref.ref(loader)
    gc.collect()
    assert loader() is None


def test_a_closed_loader_says_so_and_keeps_its_state(counting):
    with id_loader(counting) as loader:
        loop = iter(loader)
        next(loop)
    loader.close()
    assert loader.state_dict()["position"] == 4
    for attempt in (lambda: next(loop), lambda: iter(loader), lambda: loader.batch_at(0)):
        with raises(ValueError, "closed"):
            attempt()


def test_threads_that_wait_at_the_end_of_an_epoch_do_not_begin_the_next(counting):
    loader, arrived = id_loader(counting), threading.Semaphore(0)
    loader.seek(len(loader) - 1)
    loop, locked = iter(loader), loader._locked
    with ThreadPoolExecutor(3) as pool:
        with locked():
            loader._locked = lambda: arrived.release() or locked()
            results = [pool.submit(next, loop, None) for _ in range(3)]
            for _ in results:
                arrived.acquire()
        assert sum(result.result() is not None for result in results) == 1
    loader.close()


def test_ctrl_c_at_any_moment_inside_next_loses_no_batch_and_no_end_of_an_epoch(counting):
    code = """
        import itertools, os, signal, sys, plast_uring as pu
        from effort import cases
        from helpers import id_loader, ids
        def interrupt(number, frame):
            if frame.f_code.co_filename.startswith(os.path.dirname(pu.__file__)) and armed:
                armed.clear()
                raise KeyboardInterrupt
        data, armed, caught = pu.open_dataset(sys.argv[1], dtype="u2", format="raw"), [], 0
        loader, undisturbed = id_loader(data), id_loader(data)
        signal.signal(signal.SIGALRM, interrupt)
        signal.setitimer(signal.ITIMER_REAL, 1e-4, 1e-4)
        while caught < cases(400, quick=150):
            loop, batches = iter(loader), []
            while True:
                try:
                    for batch in loop:
                        batches.append(batch)
                        armed[:] = [True] * (len(batches) % 25 in (0, 23, 24))
                    break
                except KeyboardInterrupt:
                    caught += 1
            armed.clear()
            assert ids(batches) == ids(undisturbed)
        signal.setitimer(signal.ITIMER_REAL, 0)
    """
    run_quietly(code, os.path.dirname(counting._source.layout.shards[0].path), forked=True)


def test_threads_that_share_a_loader_get_each_batch_once(counting):
    loader = id_loader(counting, repeat=True)
    with ThreadPoolExecutor(4) as pool:
        parts = list(pool.map(lambda _: ids(take(loader, 300)), range(4)))
    assert sorted(batch for part in parts for batch in part) == sorted(
        ids(take(id_loader(counting, repeat=True), 1200))
    )


@pytest.fixture
def stalled_disk(monkeypatch):
    """No chunk finishes until `released` is set. `awaited` says that a consumer has come for one."""
    disk = SimpleNamespace(released=threading.Event(), awaited=threading.Event())
    finish, take_step = ChunkReader.finish, ReadAhead.take
    monkeypatch.setattr(ChunkReader, "finish", lambda *args: disk.released.wait() and finish(*args))
    monkeypatch.setattr(ReadAhead, "take", lambda self: disk.awaited.set() or take_step(self))
    yield disk
    disk.released.set()


def test_ctrl_c_gets_through_a_stalled_read_and_loses_no_batch(counting, stalled_disk):
    loop, interrupted, consumer = iter(id_loader(counting)), threading.Event(), threading.get_ident()

    def press():  # again and again, since a signal that comes just before a wait begins does not end it
        stalled_disk.awaited.wait()
        while not interrupted.wait(0.02):
            signal.pthread_kill(consumer, signal.SIGINT)

    def interrupt_once(number, frame):
        if frame.f_code.co_name == "take" and not interrupted.is_set():
            interrupted.set()
            raise KeyboardInterrupt

    previous, user = signal.signal(signal.SIGINT, interrupt_once), threading.Thread(target=press, daemon=True)
    user.start()
    try:
        with pytest.raises(KeyboardInterrupt):
            next(loop)
    finally:
        interrupted.set()
        stalled_disk.awaited.set()
        user.join()
        signal.signal(signal.SIGINT, previous)
    stalled_disk.released.set()
    assert ids(loop) == ids(id_loader(counting))


def test_close_wakes_a_thread_that_waits(counting, stalled_disk):
    loader = id_loader(counting)
    with ThreadPoolExecutor(2) as pool:
        waiting = pool.submit(take, loader, 1)
        stalled_disk.awaited.wait()
        pool.submit(loader.close)
        with raises(ValueError, "closed while this thread waited for a batch"):
            waiting.result()
        stalled_disk.released.set()
