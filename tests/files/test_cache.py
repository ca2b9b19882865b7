"""The bounded cache: decoded blocks, and the results of scans."""

import contextlib
import dataclasses
import errno
import fcntl
import itertools
import os
import pickle
import shutil
import subprocess
import threading
from pathlib import Path

import foreign
import numpy as np
import pytest
from helpers import python_command, raises, run_quietly, take

import plast_uring as pu
from plast_uring.dataset.blocks import feeder
from plast_uring.dataset.blocks.cached import CachedBlocks
from plast_uring.dataset.extents import ExtentMap
from plast_uring.engine import Backend, Counters, Ring
from plast_uring.files import lock
from plast_uring.files.cache import Cache, key
from plast_uring.files.remote import retrying
from plast_uring.formats.tables import token_layout, token_scan

DOCUMENTS = foreign.documents(160, length=50)  # 8,000 tokens; a row group has 800 bytes, and its entry 808


@pytest.fixture(autouse=True)
def cache_dir(monkeypatch, tmp_path):
    monkeypatch.setattr(token_scan, "BLOCK_BYTES", 100)
    monkeypatch.setenv("PLAST_URING_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def source(tmp_path):
    (tmp_path / "data").mkdir()
    foreign.parquet(tmp_path / "data", foreign.in_shards(DOCUMENTS, 4))
    return tmp_path / "data"


@pytest.fixture
def decoded(source, before_decoding):
    """The blocks of `source` that this process decodes."""
    made = []
    before_decoding(lambda blocks, n: made.append((blocks.key, n)))
    return made


@pytest.fixture
def before_decoding(source, monkeypatch):
    """Have a function called before each block of `source`, and not for what another test's threads still decode."""

    def install(function):
        make = token_layout._Decoded.make

        def watched(self, n):
            if self.table.file.path.startswith(f"{source}/"):
                function(self, n)
            return make(self, n)

        monkeypatch.setattr(token_layout._Decoded, "make", watched)

    return install


@pytest.fixture
def scanned(monkeypatch):
    """The threads in which this process scans a file."""
    threads, scan = [], token_scan.scan
    monkeypatch.setattr(token_scan, "scan", lambda *a: threads.append(threading.current_thread()) or scan(*a))
    return threads


@pytest.fixture
def no_flock(monkeypatch):
    def refuse(fd, operation):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", refuse)
    monkeypatch.setattr(fcntl, "F_OFD_SETLKW", -1)  # which the kernel refuses


def loader(data, config=None, **options):
    options = {"seq_len": 20, "batch_size": 8, "shuffle": "full", "output": ["input_ids", "sample_ids"]} | options
    return pu.Loader(data, config=config or pu.Config(backend="mmap"), **options)


def check(batches, count=50):
    batches = list(batches)
    assert len(batches) == count
    for batch in batches:
        assert np.array_equal(batch["input_ids"], batch["sample_ids"][:, None] * 20 + np.arange(20))


def used(folder):
    return sum(path.stat().st_size for path in Path(folder).rglob("*") if path.is_file())


def test_a_block_is_decoded_once_and_the_engine_reads_it(source, decoded, config):
    for _ in range(2):
        with loader(source, config) as batches:
            check(batches)
            assert batches.stats()["bytes"] >= 32_000
    assert len(decoded) == len(set(decoded)) == 40


def test_blocks_are_decoded_ahead_of_need(source, before_decoding):
    threads, begun = set(), threading.Semaphore(0)
    before_decoding(lambda *_: threads.add(threading.current_thread()) or begun.release())
    with loader(source, shuffle=False) as batches:
        next(iter(batches))
        for _ in range(40):
            begun.acquire()  # if this never returns, the suite's timeout fails the test
    assert [thread for thread in threads if thread.is_alive()] == []


@pytest.mark.parametrize("limit", [824, 5000])
def test_the_limit_holds_and_the_batches_are_right(source, cache_dir, config, monkeypatch, limit):
    data, peaks, reserve = pu.open_dataset(source), [], Cache._reserve
    (mine := Path(Cache(str(cache_dir), 1).folder, "notes.txt")).touch()
    os.utime(mine, (0, 0))

    def watched(self, fd, size):
        reserve(self, fd, size)
        with lock.held(self.path("ledger")):
            peaks.append(sum(_unless_gone(os.path.getsize, Path(self.folder).iterdir())))

    monkeypatch.setattr(Cache, "_reserve", watched)
    with loader(data, dataclasses.replace(config, cache_size=limit)) as batches:
        check(take(batches, 12), 12)
        held = list(_unless_gone(os.readlink, Path("/proc/self/fd").iterdir()))
    assert sum("(deleted)" in name and str(cache_dir) in name for name in held) <= 12
    assert len(peaks) > 40 and limit - 808 < max(peaks) <= limit and mine.exists()


def _unless_gone(look, paths):
    """The loader's threads go on closing and removing files."""
    for path in paths:
        with contextlib.suppress(FileNotFoundError):
            yield look(path)


def test_a_limit_that_is_too_small_is_refused_with_the_minimum(source):
    data = pu.open_dataset(source)
    with raises(ValueError, "cache_size", "at least 824 bytes"):
        loader(data, pu.Config(cache_size=823))
    extents = ExtentMap([data._source.layout], Cache(pu.Config().cache_dir, 5000))
    extents.require_room(6)
    with raises(ValueError, "7 lanes", "at least 5720 bytes"):
        extents.require_room(7)
    assert data._source.layout.block_tokens == 200


def test_a_block_that_is_always_evicted_before_its_read(source, cache_dir, config, monkeypatch):
    data = pu.open_dataset(source)
    monkeypatch.setattr(CachedBlocks, "ensure", lambda *arguments: None)
    with loader(data, config) as batches:
        check(batches)


def test_the_cache_may_be_cleared_during_a_run(source, cache_dir, config):
    data = pu.open_dataset(source)
    with loader(data, config, repeat=True) as batches:
        for step in (0, 500, 1000):
            batches.seek(step)
            check(take(batches, 30), 30)
            shutil.rmtree(cache_dir, ignore_errors=True)
    assert pickle.loads(pickle.dumps(data)).document(3).tolist() == DOCUMENTS[3].tolist()


@pytest.mark.parametrize(
    "damage", [lambda c: bytes(len(c)), lambda c: c[:-1], lambda c: b"", lambda c: c[:24] + b"\7" + c[25:]]
)
def test_a_damaged_entry_is_made_again(source, cache_dir, damage):
    with loader(source) as batches:
        check(batches)
    for entry in cache_dir.glob("*/*"):
        entry.write_bytes(damage(entry.read_bytes()))
    with loader(source) as batches:
        check(batches)
    assert pu.open_dataset(source).document(0).tolist() == DOCUMENTS[0].tolist()


def test_a_file_that_changes_is_not_read_from_old_entries(source):
    old = pu.open_dataset(source)
    old.read(0, 10)
    status = (source / "part-0.parquet").stat()
    foreign.parquet(source, [[doc[::-1] for doc in DOCUMENTS[:40]]])
    os.utime(source / "part-0.parquet", ns=(status.st_atime_ns, status.st_mtime_ns))
    assert pu.open_dataset(source).read(0, 2).tolist() == [49, 48]
    with raises(ValueError, "part-0.parquet"):
        old.read(1000, 1010)


def test_a_scan_runs_in_parallel_and_once(source, scanned, monkeypatch):
    both, arrivals, scan = threading.Barrier(2, timeout=60), itertools.count(), token_scan.scan

    def scan_beside_another(*arguments):
        if next(arrivals) < 2:
            both.wait()  # breaks unless two scans are under way at once
        return scan(*arguments)

    monkeypatch.setattr(token_scan, "scan", scan_beside_another)
    for _ in range(2):
        assert pu.open_dataset(source).num_documents == 160
    assert len(scanned) == 4 and len(set(scanned)) > 1


def test_blocks_do_not_push_a_scan_out(source, scanned, decoded, monkeypatch):
    monkeypatch.setenv("PLAST_URING_CACHE_SIZE", "12000")
    for _ in range(2):
        with loader(source, shuffle=False) as batches:
            check(batches)
    assert len(scanned) == 4 and len(decoded) > 60


def test_without_a_cache_shards_in_place_still_open_and_others_say_why(source, tmp_path, cache_dir, scanned):
    cache_dir.touch()
    (tmp_path / "mds").mkdir()
    foreign.mds(tmp_path / "mds", foreign.in_shards(DOCUMENTS))
    with pytest.warns(RuntimeWarning, match="cannot be cached"):
        in_place, packed = pu.open_dataset(tmp_path / "mds"), pu.open_dataset(source)
    with loader(in_place) as batches:
        check(batches)
    with raises(OSError, cache_dir, "cache_dir"), loader(packed) as batches:
        list(batches)


def test_processes_share_each_block_and_each_scan(source, tmp_path):
    code = """
        import sys, plast_uring as pu
        from plast_uring.formats.tables import token_layout, token_scan
        def logged(function):
            return lambda *arguments: print("made", flush=True) or function(*arguments)
        token_scan.BLOCK_BYTES, token_scan.scan = 100, logged(token_scan.scan)
        token_layout._Decoded.make = logged(token_layout._Decoded.make)
        sys.stdin.read()
        with pu.Loader(sys.argv[1], seq_len=20, batch_size=8, output="tokens", backend="mmap") as loader:
            assert sum(int(batch.sum()) for batch in loader) == sum(range(8000))
    """
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with contextlib.ExitStack() as stack:
        children = [stack.enter_context(subprocess.Popen(python_command(code, source), **pipes)) for _ in range(3)]
        for child in children:
            child.stdin.close()
        assert sum(child.stdout.read().count(b"made") for child in children) == 4 + 40
    assert [child.returncode for child in children] == [0, 0, 0]


@pytest.mark.parametrize("same", [True, False])
def test_a_killed_process_leaves_nothing_in_the_way(cache_dir, same):
    code = """
        import sys, time
        from plast_uring.files.cache import Cache, key
        def parts():
            yield bytes(100)
            print(flush=True)
            time.sleep(100)
        Cache(sys.argv[1], 1000).fetch(key(True) + ".block0", lambda: (892, parts()))
    """
    with subprocess.Popen(python_command(code, cache_dir), stdout=subprocess.PIPE) as child:
        child.stdout.readline()
        child.kill()
    assert used(cache_dir) == 908
    content = Cache(str(cache_dir), 1000).fetch(key(same) + ".block0", lambda: (792, [b"x" * 792]))
    assert content.tobytes() == b"x" * 792 and used(cache_dir) == 808


def test_what_was_used_longest_ago_goes_first(cache_dir):
    cache, names = Cache(str(cache_dir), 350), [f"{key(number)}.block0" for number in range(4)]
    for age, name in enumerate(names[:3]):
        cache.fetch(name, lambda: (92, [bytes(92)]))
        os.utime(cache.path(name), (age, age))
    cache.touch(names[0])
    cache.fetch(names[3], lambda: (92, [bytes(92)]))
    assert [os.path.exists(cache.path(name)) for name in names] == [True, False, True, True]


@pytest.mark.parametrize("kind", ["block0", "page", "answer", "whole"])
def test_damage_at_any_byte_of_any_kind_of_entry_is_noticed(cache_dir, kind):
    cache, name, content = Cache(str(cache_dir), 1000), f"{key()}.{kind}", bytes(range(40))
    cache.fetch(name, lambda: (40, [content[:7], content[7:]]))
    for path in Path(cache.folder).glob(f"{key()}.*"):
        stored = path.read_bytes()
        for at in range(len(stored)):
            for damaged in (stored[:at], stored[:at] + bytes([stored[at] ^ 1]) + stored[at + 1 :]):
                path.write_bytes(damaged)
                assert cache.find(name) is None
                assert cache.fetch(name, lambda: (40, [content])).tobytes() == content == cache.find(name).tobytes()


def test_entries_of_the_first_release_are_made_again_or_evicted(cache_dir):
    cache = Cache(str(cache_dir), 1000)
    os.makedirs(cache.folder)
    for name in (f"{key(0)}.whole", f"{key(1)}.whole", f"{key(2)}.block0.part"):  # none has a checksum
        Path(cache.path(name)).write_bytes(bytes(300))
    assert cache.fetch(f"{key(0)}.whole", lambda: (300, [b"x" * 300])).tobytes() == b"x" * 300
    cache.fetch(f"{key(3)}.block0", lambda: (984, [bytes(984)]))
    assert sorted(os.listdir(cache.folder)) == [f"{key(3)}.block0", "ledger", "locks"]


def test_without_locks_a_second_writer_cannot_touch_the_first_one_s_entry(cache_dir, no_flock):
    cache, name, content = Cache(str(cache_dir), 2**20), f"{key()}.block0", b"x" * 2**15

    def given_up():
        yield b"y" * 2**14
        raise KeyboardInterrupt

    def disturbed():
        yield content[: 2**14]
        with pytest.raises(KeyboardInterrupt):
            cache.fetch(name, lambda: (len(content), given_up()))
        yield content[2**14 :]

    assert cache.fetch(name, lambda: (len(content), disturbed())).tobytes() == content == cache.find(name).tobytes()


def test_without_locks_blocks_and_plans_are_right(source, config, no_flock):
    with loader(source, dataclasses.replace(config, cache_size=5000)) as batches:
        check(batches)
    with loader(source, seq_len=50, packing="best_fit", output=["input_ids", "segment_ids"]) as batches:
        assert sorted(token for batch in batches for token in batch["input_ids"].flat) == list(range(8000))


def feeder_for(layouts, config):
    extents = ExtentMap(layouts, Cache(config.cache_dir, config.cache_size))
    backend = Backend(files := extents.files(), config, prefer_mmap=False)
    return extents, feeder.Feeder(backend.open(Ring(1, 1), Counters(), in_order=False), files, extents.blocks, config)


def test_closing_does_not_wait_for_blocks_that_are_not_begun(source, before_decoding, decoded):
    before_decoding(lambda *_: retrying.cancelled.get().wait())  # each thread holds its first block until the close
    config = pu.Config(backend="mmap")
    extents, engine = feeder_for([pu.open_dataset(source)._source.layout], config)
    engine.submit(extents.extents(np.array([[0, 8000, 0]])), slot := np.zeros(32_000, np.uint8))
    engine.interrupt()
    assert not engine.wait()
    engine.close()
    assert len(decoded) <= feeder._MAX_THREADS and not slot.any()


def test_a_program_that_ends_does_not_wait_for_blocks_either(source):
    code = """
        import os, sys, plast_uring as pu
        from plast_uring.formats.tables import token_layout, token_scan
        from plast_uring.files.remote.retrying import cancelled
        token_scan.BLOCK_BYTES, make = 100, token_layout._Decoded.make
        def held(self, n):
            os.write(1, b"made")  # a thread that prints while the interpreter ends can abort it
            if n >= 2:
                cancelled.get().wait()
            return make(self, n)
        token_layout._Decoded.make = held
        loader = pu.Loader(sys.argv[1], seq_len=200, batch_size=1, shuffle=False, backend="mmap")
        next(iter(loader))
    """
    assert 1 <= run_quietly(code, source).count("made") <= 2 + feeder._MAX_THREADS


def test_any_spans_of_a_mixture_of_formats_and_widths(tmp_path, config):
    kinds = [("i4", foreign.mds, {}), ("u2", foreign.parquet, {}), ("i8", foreign.arrow, {})]
    kinds += [("i4", foreign.litdata, {"layout": "framed"}), ("u2", foreign.llmc, {})]
    layouts, streams = [], []
    for number, (dtype, write, options) in enumerate(kinds):
        (folder := tmp_path / str(number)).mkdir()
        write(folder, foreign.in_shards(docs := foreign.documents(20, dtype, number)), **options)
        layouts.append(pu.open_dataset(folder)._source.layout)
        streams.append(foreign.joined(docs))
    config = dataclasses.replace(config, cache_size=8000)
    (extents, engine), firsts = feeder_for(layouts, config), np.cumsum([0, *map(len, streams)])
    rng = np.random.default_rng(0)
    for _ in range(15):
        jobs = []
        for _ in range(rng.integers(1, 4)):
            spans, expected = [], b""
            for number in rng.integers(len(streams), size=rng.integers(0, 12)):
                start, stop = np.sort(rng.integers(len(streams[number]) + 1, size=2))
                spans.append((firsts[number] + start, stop - start, len(expected)))
                expected += streams[number][start:stop].tobytes()
            jobs.append((np.zeros(len(expected) + 1, np.uint8), expected))
            engine.submit(extents.extents(np.array(spans, np.int64).reshape(-1, 3)), jobs[-1][0])
        for slot, expected in jobs:
            assert engine.wait() and slot[:-1].tobytes() == expected
    engine.close()
